"""A rename in SGLang must not leave one of our worker's overrides unused in silence."""

import pytest
from sglang.srt.speculative.ngram_worker import NGRAMWorker

from echodraft.plugin.hooks import StartupError, install
from echodraft.plugin.sglang.worker import EchodraftWorker
from echodraft.plugin.sglang.worker_hooks import WORKER_OVERRIDES


def test_every_override_is_a_checked_hook():
    inherited = {name for name in dir(NGRAMWorker) if callable(getattr(NGRAMWorker, name))}
    overrides = (vars(EchodraftWorker).keys() & inherited) - {"__init__"}
    assert overrides == {hook.target.rpartition(".")[2] for hook in WORKER_OVERRIDES}


def test_a_renamed_method_stops_start_up(monkeypatch):
    monkeypatch.delattr(NGRAMWorker, "_update_ngram_corpus")
    with pytest.raises(StartupError, match=r"_update_ngram_corpus.*ECHODRAFT_DRAFTER=0"):
        install(WORKER_OVERRIDES, pytest.fail)


def test_a_renamed_attribute_stops_start_up(monkeypatch):
    def stock_init(worker):
        worker.draft_token_num = worker.speculative_num_draft_tokens = 12

    monkeypatch.setattr(NGRAMWorker, "__init__", stock_init)
    with pytest.raises(StartupError, match="sets staged_tree_parts on"):
        EchodraftWorker()
