"""Our hooks on the real engine core and scheduler, stepped by hand in this process."""

import contextlib

import pytest
from vllm import SamplingParams, TokensPrompt
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine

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


def logprobs_at_the_end(engine):
    totals = {}
    while engine.has_unfinished_requests():
        totals |= {out.request_id: out.outputs[0].cumulative_logprob for out in engine.step()}
    return totals


@pytest.mark.parametrize(
    ("length", "token_cost"),
    [(1, "0"), (4, "2")],
    ids=["one token beside a draft", "the full width beside no draft"],
)
def test_a_prompt_that_looks_like_a_decode_leaves_recurrent_states_alone(
    monkeypatch, tmp_path, length, token_cost
):
    monkeypatch.setenv("ECHODRAFT_TOKEN_COST", token_cost)
    with started(save_tiny_model(tmp_path, "mamba2", **ONE_MAMBA_HEAD)) as engine:
        add(engine, "running", 40, 24)
        alone = logprobs_at_the_end(engine)
        add(engine, "joining", length, 6)
        alone |= logprobs_at_the_end(engine)

        add(engine, "running", 40, 24)
        for _ in range(3):
            engine.step()
        add(engine, "joining", length, 6)
        assert logprobs_at_the_end(engine) == pytest.approx(alone, abs=1e-4)
