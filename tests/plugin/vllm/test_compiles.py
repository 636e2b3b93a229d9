"""Once the server has started, speculation makes Triton compile nothing."""

import itertools
import json
import random

import pytest
from vllm.sampling_params import StructuredOutputsParams
from vllm_cpu_rig.clock import Prices

from tests.rigs import vllm_compiles, vllm_engine
from tests.rigs.models import save_tiny_model
from tests.rigs.tiny_language import prompt_ids
from tests.rigs.vllm import ONE_MAMBA_HEAD
from tests.rigs.vllm_engine import GRAPHS, LAGGED

WARM_UP = {"RIG_WARM_UP": "1", "RIG_CLOCK": json.dumps(Prices(step=0.006, row=0.0002, head=0.002))}
SIZES = {"max_num_seqs": 17, "max_model_len": 96, "max_num_batched_tokens": 160}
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
        engine.add(next(names), prompt, rng.randrange(8, 24), **parameters)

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
