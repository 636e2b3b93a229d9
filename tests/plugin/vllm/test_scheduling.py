"""Our hooks on the real engine core and scheduler, stepped by hand in this process."""

import contextlib
import itertools

import pytest
from vllm import SamplingParams, TokensPrompt
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine

from echodraft.plugin.vllm.lengths import DraftLengths
from tests.rigs.models import save_tiny_model
from tests.rigs.tiny_language import prompt_ids
from tests.rigs.vllm import ONE_MAMBA_HEAD


@pytest.fixture(autouse=True)
def _in_process(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


@contextlib.contextmanager
def started(model):
    arguments = EngineArgs(
        model=model,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        max_model_len=256,
        max_num_seqs=8,
        max_num_batched_tokens=72,
        kv_cache_memory_bytes=8 << 20,
        speculative_config={"method": "echodraft"},
    )
    engine = LLMEngine.from_engine_args(arguments)
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()


def add(engine, name, prompt_length, max_tokens, seed=0):
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0)
    prompt = TokensPrompt(prompt_token_ids=prompt_ids(prompt_length, seed))
    engine.add_request(name, prompt, sampling)


@pytest.mark.parametrize(("attention", "chunks"), [("any", [18, 60, 60]), ("unknown", [18] * 3)])
def test_drafts_give_way_to_a_prefill_where_the_backend_allows(
    monkeypatch, tmp_path, attention, chunks
):
    """Six decodes of width 9 take 54 of the 72 tokens."""
    monkeypatch.setenv("RIG_ATTENTION", attention)
    with started(save_tiny_model(tmp_path)) as engine:
        scheduler = engine.engine_core.engine_core.scheduler
        schedule, scheduled = scheduler.schedule, []

        def record(*args, **kwargs):
            step = schedule(*args, **kwargs)
            scheduled.extend(n for r, n in step.num_scheduled_tokens.items() if "long" in r)
            return step

        scheduler.schedule = record
        for seed in range(6):
            add(engine, str(seed), 4, 100, seed)
        engine.step()
        add(engine, "long", 200, 1)
        while len(scheduled) < 3:
            engine.step()
    assert scheduled[:3] == chunks


def logprobs_at_the_end(engine, joining=()):
    """Each of `joining` is added before a step of its own."""
    totals, joining = {}, list(joining)
    while joining or engine.has_unfinished_requests():
        if joining:
            add(engine, *joining.pop(0))
        totals |= {out.request_id: out.outputs[0].cumulative_logprob for out in engine.step()}
    return totals


@pytest.mark.parametrize("length", [1, 4], ids=["one token", "the full width"])
def test_a_prompt_that_looks_like_a_decode_leaves_recurrent_states_alone(
    monkeypatch, tmp_path, length
):
    # So that a step with no draft follows one that accepted some.
    lengths = itertools.cycle([3, 0])
    monkeypatch.setattr(DraftLengths, "plan", lambda _, ids, **__: [next(lengths)] * len(ids))
    requests = [("running", 40, 24), *((str(seed), length, 2, seed) for seed in range(6))]
    with started(save_tiny_model(tmp_path, "mamba2", **ONE_MAMBA_HEAD)) as engine:
        alone = {}
        for request in requests:
            alone |= logprobs_at_the_end(engine, [request])
        assert logprobs_at_the_end(engine, requests) == pytest.approx(alone, abs=1e-4)
