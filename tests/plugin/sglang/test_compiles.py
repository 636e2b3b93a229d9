"""Once the server has started, speculation makes neither Triton nor numba compile anything."""

import random
import sys
from unittest import mock

import pytest

from tests.plugin.sglang.checking import NGRAM
from tests.plugin.sglang.drafting import FLASH
from tests.plugin.sglang.test_self_check import GRAPHS, JOINT, ON_DEVICE, RAGGED, RECURRENT, run
from tests.rigs.models import save_tiny_model
from tests.rigs.sglang_scheduler import Engine
from tests.rigs.tiny_language import prompt_ids

slow = pytest.mark.slow
SAMPLED = {"temperature": 0.8}
PARAMETERS = (
    {},
    {"repetition_penalty": 1.1},
    SAMPLED,
    SAMPLED | {"top_p": 0.9},
    SAMPLED | {"top_k": 5, "sampling_seed": 2},
    SAMPLED | {"min_p": 0.1, "presence_penalty": 0.1},
)


def serve_varied_traffic(engine):
    """Each kind of request by itself, and then batches that fill up and drain."""
    rng, most = random.Random(0), engine.scheduler.max_running_requests

    def request(parameters):
        prompt = prompt_ids(rng.choice([1, 5, 16, 30]), rng.randrange(3))
        return engine.request(prompt, rng.randrange(4, 24), parameters)

    for parameters in PARAMETERS:
        engine.serve([request(parameters) for _ in range(2)])
    for kinds in PARAMETERS[:1], PARAMETERS:
        requests = [request(rng.choice(kinds)) for _ in range(most + 3)]
        engine.serve(requests[3:], {2 + 3 * index: late for index, late in enumerate(requests[:3])})


def numba_signatures():
    from numba.core.dispatcher import Dispatcher

    modules = [module for name, module in sys.modules.items() if name.startswith("echodraft")]
    functions = {f for each in modules for f in vars(each).values() if isinstance(f, Dispatcher)}
    return {f"{each.__name__}{types}" for each in functions for types in each.signatures}


def leave_the_drafters_kernels_unrun():
    """Interpreted, they take a second a request. No launch depends on what they compute."""
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def launch_others(kernel, *args, **kwargs):
        if not kernel.fn.__module__.startswith("echodraft.kernels.drafter"):
            launch(kernel, *args, **kwargs)

    InterpretedFunction.run = launch_others


def compiles_in_service(model_path, warms=True, **fields):
    """Triton's and numba's. Until the warm-up, the engine is told that it is on an accelerator."""
    from echodraft.plugin.sglang.check import start
    from tests.rigs.vllm_cpu.vllm_cpu_rig.compiles import recorded

    leave_the_drafters_kernels_unrun()
    with recorded() as compiles:
        with mock.patch.object(start, "compiles_kernels", return_value=warms):
            engine = Engine(model_path, **fields)
        at_start, signatures = len(compiles), numba_signatures()
        serve_varied_traffic(engine)
        return compiles[at_start:], numba_signatures() - signatures


def new_compiles(model_path, server, **fields):
    """Those in service, but for the ones that plain decoding has too."""
    features = *server["features"], "gpu_launchers"
    options = {"max_running_requests": 5} | server | {"features": features} | fields
    triton, numba = run(compiles_in_service, model_path, **NGRAM | options)
    if triton:
        plain = {name: value for name, value in options.items() if "speculative" not in name}
        plain["env"] = plain.get("env", {}) | {"ECHODRAFT_JOINT": "0"}
        also_plain, _ = run(compiles_in_service, model_path, **plain)
        triton = [each for each in triton if each not in also_plain]
    return [*triton, *numba]


MANY = {"max_running_requests": 18, "cuda_graph_bs_decode": [1, 4, 18], "max_total_tokens": 4096}
SAMPLES = {"features": (*GRAPHS["features"], "sampling_kernel")}
CASES = {
    "trees": (GRAPHS, {}),
    "trees, many requests": (RAGGED, MANY),
    "on the device": (ON_DEVICE, MANY),
    "the drafter's kernels": (ON_DEVICE | {"features": (*GRAPHS["features"], *FLASH)}, MANY),
    "pages": (GRAPHS, MANY | {"page_size": 16}),
    "our sampler": (RAGGED | {"features": (*RAGGED["features"], "draw_kernel")}, {}),
    "SGLang's sampler": (GRAPHS | SAMPLES, {}),
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=() if name == "trees" else slow) for name in CASES]
)
def test_nothing_compiles_while_serving(tiny_model, case):
    server, fields = CASES[case]
    assert new_compiles(tiny_model, server, **fields) == []


@slow
def test_nothing_compiles_beside_a_head(head):
    options = head("EAGLE").copy()
    assert new_compiles(options.pop("model_path"), JOINT, **options, **MANY) == []


@slow
def test_nothing_compiles_for_a_recurrent_model(tmp_path):
    assert new_compiles(save_tiny_model(tmp_path, "short-conv"), RECURRENT, **MANY) == []


@slow
def test_without_the_warm_up_the_kv_move_would_compile(tiny_model):
    kernels = {each.kernel for each in new_compiles(tiny_model, GRAPHS, warms=False, **MANY)}
    assert any(name.endswith("assign_extend_cache_locs") for name in kernels)
