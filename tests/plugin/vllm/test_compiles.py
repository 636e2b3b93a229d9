"""Once the server has started, speculation makes Triton compile nothing."""

import functools
import itertools
import json
import random

import pytest
from vllm.sampling_params import StructuredOutputsParams
from vllm_cpu_rig.clock import Prices

from tests.rigs import vllm_compiles, vllm_engine
from tests.rigs.tiny_language import prompt_ids

WARM_UP = {"RIG_WARM_UP": "1", "RIG_CLOCK": json.dumps(Prices(step=0.006, row=0.0002, head=0.002))}
# In bfloat16 the model's logits and the sampler's float32 copy of them need different kernels.
SIZES = {
    "dtype": "bfloat16",
    "max_num_seqs": 17,
    "max_model_len": 96,
    "max_num_batched_tokens": 160,
}
SAMPLED = {"temperature": 0.8, "logprobs": None}
PARAMETERS = (
    {"logprobs": None},
    {"logprobs": 3},
    {"logprobs": None, "repetition_penalty": 1.1},
    SAMPLED,
    SAMPLED | {"temperature": 1.0},
    SAMPLED | {"temperature": 1.0, "seed": 1},
    SAMPLED | {"top_p": 0.9, "logprobs": 1},
    SAMPLED | {"top_k": 5, "seed": 2, "logprobs": 0},
    SAMPLED | {"min_p": 0.1, "logit_bias": {5: 1.0}, "presence_penalty": 0.1},
    {"logprobs": None, "structured_outputs": StructuredOutputsParams(regex="[a-z ,.]{60}")},
)
slow = pytest.mark.slow


def serve_varied_traffic(engine):
    """Each kind of request by itself, and then all kinds in a batch that fills up and drains."""
    rng, names = random.Random(0), map(str, itertools.count())

    def add(parameters):
        prompt = prompt_ids(rng.choice([1, 5, 16, 30]), rng.randrange(4))
        engine.add(next(names), prompt, rng.randrange(4, 12), **parameters)

    for parameters in PARAMETERS:
        for _ in range(2):
            add(parameters)
        engine.finish()
    for parameters in PARAMETERS * 2:
        add(parameters)
        if rng.random() < 0.2:
            engine.step()
    engine.finish()


def compiles_in_service(model, speculative, env, **arguments):
    with (
        vllm_compiles.recorded() as compiles,
        vllm_engine.started(model, speculative, WARM_UP | env, **SIZES | arguments) as engine,
    ):
        at_start = len(compiles)
        serve_varied_traffic(engine)
        return compiles[at_start:], compiles[:at_start], engine.take_steps()


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    def save(kind):
        shape = ONE_MAMBA_HEAD if kind == "mamba2" else {}
        return save_tiny_model(tmp_path_factory.mktemp(kind), kind, **shape)

    return functools.cache(save)


@functools.cache
def plain_decoding_compiles(model):
    """vLLM's own warm-up leaves some kernels out, such as that for each number of logprobs."""
    late, _, _ = compiles_in_service(model, False, {"RIG_CLOCK": ""}, **GRAPHS)
    return set(late)


def compiled_for_speculation(model, speculative, env=None, **arguments):
    late, _, steps = compiles_in_service(model, speculative, env or {}, **GRAPHS | arguments)
    verified = [sum(map(len, step["drafts"])) + len(step["drafts"]) for step in steps]
    assert any(rows % 16 == 0 and any(step["drafts"]) for rows, step in zip(verified, steps))
    return [each for each in late if each not in plain_decoding_compiles(model)]
