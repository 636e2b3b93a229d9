"""The start-up comparison of the Triton drafter with the host's."""

import pytest

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.device.backend import TritonBackend
from echodraft.plugin.self_check.drafters import compare_drafters

CONFIG = ServerConfig(max_draft_tokens=3, memory_mb=0.05, vocab_size=30)


@pytest.mark.parametrize("joint", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_drafters_agree_on_drafts_that_are_not_empty(monkeypatch, joint):
    propose, lengths = TritonBackend.propose, []

    def record(*arguments):
        drafts = propose(*arguments)
        lengths.extend(drafts.lengths.tolist())
        return drafts

    monkeypatch.setattr(TritonBackend, "propose", record)
    assert compare_drafters(CONFIG, "cpu", joint) is None
    assert lengths.count(3) > len(lengths) / 2


def test_a_kernel_that_does_not_run_is_found(monkeypatch):
    monkeypatch.setattr(TritonBackend, "_launch_learning", lambda *_: None)
    assert "differ from the host drafter's" in compare_drafters(CONFIG, "cpu", joint=False)
