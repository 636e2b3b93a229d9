"""Joint drafting on SGLang's real NPU backends, for the target and for the head."""

import functools

import pytest

from tests.plugin.sglang import joint
from tests.plugin.sglang.joint import JOINT, OWN_WIDTH, serve_twice, start, traffic
from tests.rigs import parity
from tests.rigs.models import save_tiny_model
from tests.rigs.responses import ask_all
from tests.rigs.sglang import SGLangOnAscend
from tests.rigs.sglang_heads import as_arguments, head_options
from tests.rigs.sglang_scheduler import forked

ASCEND = {"device": "npu", "attention_backend": None}
FEATURES = ("npu_seeds",)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def head(model, tmp_path_factory):
    return functools.cache(lambda kind: head_options(kind, model, tmp_path_factory.mktemp(kind)))


def decode_plainly(model):
    return traffic(start({"model_path": model}, **ASCEND))[0]


@pytest.mark.parametrize("kind", ["EAGLE", pytest.param("NEXTN", marks=pytest.mark.slow)])
def test_a_copy_outruns_the_head_with_its_kv_intact(model, head, kind):
    served = forked(serve_twice, head(kind), env=JOINT, features=FEATURES, **ASCEND)
    assert served.outputs == [forked(decode_plainly, model, features=FEATURES)] * 2
    joint.assert_a_copy_outruns_the_head(served)
    joint.assert_the_heads_kv_is_stocks(served, forked(serve_twice, head(kind), {}, **ASCEND))
    [line] = [line for line in served.log if " is active: " in line]
    assert "on ascend, verify widths 1/4/8/16" in line
    assert "the host drafter" in line
    assert (16, False) in served.shapes


def start_without_lengths_on_the_host(options):
    """As with the mxfp8 attention kernel, which the rig does not model."""
    from sglang.srt.hardware_backend.npu.attention.ascend_backend import AscendAttnBackend

    AscendAttnBackend.needs_cpu_seq_lens = property(lambda _: False, lambda *_: None)
    start(options, **ASCEND)


def test_without_lengths_on_the_host_no_other_width_is_safe(head):
    with pytest.raises(
        AssertionError, match=r"own width is safe \(without the lengths on the host"
    ):
        forked(start_without_lengths_on_the_host, head("EAGLE"), env=JOINT)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["EAGLE", "NEXTN"])
def test_parity(model, head, kind):
    # SGLang drops the logprobs of a streamed chat event with no text, so they depend on the cuts.
    bodies = [b for b in parity.requests() if not {"messages", "stream", "logprobs"} <= b.keys()]
    with SGLangOnAscend("--sleep-on-idle", model=model) as plain:
        expected = ask_all(plain, bodies, clients=1)
    with SGLangOnAscend(*as_arguments(head(kind)), env=JOINT, features=("recorder",)) as server:
        parity.assert_parity(server, bodies, expected)
        assert max(step["width"] for step in server.records("verify")) > OWN_WIDTH
