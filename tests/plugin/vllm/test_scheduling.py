"""Our hooks on the real engine core and scheduler, stepped by hand in this process."""

import pytest
from vllm import SamplingParams, TokensPrompt
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine

from tests.rigs.models import save_tiny_model
from tests.rigs.tiny_language import prompt_ids

BUDGET = 72


def prefill_chunks(model):
    """The chunks in which a long prompt is scheduled beside six decodes of width 9."""
    engine = LLMEngine.from_engine_args(
        EngineArgs(
            model=model,
            dtype="float32",
            enforce_eager=True,
            max_model_len=256,
            max_num_seqs=8,
            max_num_batched_tokens=BUDGET,
            kv_cache_memory_bytes=8 << 20,
            speculative_config={"method": "echodraft"},
        )
    )
    scheduler = engine.engine_core.engine_core.scheduler
    schedule, chunks = scheduler.schedule, []

    def record(*args, **kwargs):
        scheduled = schedule(*args, **kwargs)
        chunks.extend(n for r, n in scheduled.num_scheduled_tokens.items() if r.startswith("long"))
        return scheduled

    scheduler.schedule = record
    sampling = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    for seed in range(6):
        engine.add_request(str(seed), TokensPrompt(prompt_token_ids=prompt_ids(4, seed)), sampling)
    engine.step()
    engine.add_request("long", TokensPrompt(prompt_token_ids=prompt_ids(200, 9)), sampling)
    while len(chunks) < 3:
        engine.step()
    engine.engine_core.shutdown()
    return chunks[:3]


@pytest.mark.parametrize(("attention", "chunks"), [("any", [18, 60, 60]), ("unknown", [18] * 3)])
def test_drafts_give_way_to_a_prefill_where_the_backend_allows(
    monkeypatch, tmp_path, attention, chunks
):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("RIG_ATTENTION", attention)
    assert prefill_chunks(save_tiny_model(tmp_path)) == chunks
