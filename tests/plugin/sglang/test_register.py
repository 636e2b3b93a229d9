"""SGLang logs a plugin's exception and serves without it, so none may leave `register`."""

from unittest import mock

import pytest

from echodraft.plugin import sglang as plugin


def test_any_failure_to_extend_sglang_stops_a_server_that_asks_for_ngram(monkeypatch):
    monkeypatch.setattr("sys.argv", ["sglang", "--speculative-algorithm", "NGRAM"])
    monkeypatch.setattr(plugin, "install", mock.Mock(side_effect=TypeError("a new argument")))
    with pytest.raises(SystemExit, match=r"a new argument.*ECHODRAFT=0"):
        plugin.register()
