"""The extensible KV cache, and a context that vLLM fits to the memory."""

import pytest

from tests.rigs import vllm_engine, vllm_extensible
from tests.rigs.tiny_language import STORY, encode
from tests.rigs.vllm_engine import EAGER, GRAPHS, LAGGED

FULL_CONTEXT, REQUESTS = 1 << 16, 2
ROW_BYTES = 4 * REQUESTS  # of the token history, for each token of context
TRITON = {"ECHODRAFT_BACKEND": "triton", "ECHODRAFT_MEMORY_MB": "1"}
AUTO_FIT = {
    "max_model_len": -1,
    "hf_overrides": {"max_position_embeddings": FULL_CONTEXT},
    "kv_cache_memory_bytes": 1 << 20,
    "max_num_seqs": REQUESTS,
    "max_num_batched_tokens": 64,
    "worker_cls": vllm_extensible.WORKER,
}


def generate(engine):
    """The tokens, and the steps that they took."""
    engine.add("copy", encode(STORY * 2), 12)
    steps = 1
    while not (outputs := engine.step()):
        steps += 1
    return outputs["copy"].token_ids, steps


@pytest.fixture(scope="module")
def plain_run(tiny_model):
    with vllm_engine.started(tiny_model, False, max_num_batched_tokens=64, **EAGER) as engine:
        return generate(engine)


def drafter_bytes(engine):
    """In the profile, and in service."""
    worker = engine.engine.model_executor.driver_worker.worker
    return worker.profiled_drafter_bytes, engine.runner.speculator.drafter.device_bytes


def test_the_extensible_kv_cache_is_measured_with_a_history_of_the_fitted_context(
    monkeypatch, tiny_model, plain_run
):
    vllm_extensible.install(monkeypatch)
    env = TRITON | {"RIG_CLOCK": "[0.006, 0.00002]"}
    with vllm_engine.started(tiny_model, LAGGED, env, **AUTO_FIT, **GRAPHS) as engine:
        cache, context = engine.runner.extensible_kv_cache, engine.runner.max_model_len
        assert 1 < cache.num_committed_blocks < cache.capacity_blocks
        assert engine.runner.trimmer.device_lengths is not None
        profiled, serving = drafter_bytes(engine)
        # vLLM fits the context once to the profile, and again to half of it after the warm-up.
        assert context * ROW_BYTES < serving - profiled < 3 * context * ROW_BYTES
        tokens, steps = generate(engine)
        assert tokens == plain_run[0]
        assert steps < plain_run[1]


@pytest.mark.parametrize("disabled", ["from the start", "by the workers"])
def test_a_profile_that_sizes_the_kv_cache_sees_the_whole_history(
    monkeypatch, tiny_model, disabled
):
    if disabled == "by the workers":
        vllm_extensible.install(monkeypatch, driver_lacks="no virtual memory")
    env = TRITON | {"ECHODRAFT_TOKEN_COST": "0.1"}
    with vllm_engine.started(tiny_model, None, env, **AUTO_FIT, **EAGER) as engine:
        profiled, serving = drafter_bytes(engine)
        assert profiled - serving == (FULL_CONTEXT - engine.runner.max_model_len) * ROW_BYTES > 0
