"""Rollouts on `sglang.Engine`, and the memory through weight updates."""

import inspect
import re
import subprocess
import sys

import pytest
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from tests.plugin.sglang.drafting import COMPILED, accepted, on_rig, start
from tests.rigs.server import START_SECONDS, engine_environment, free_port
from tests.rigs.sglang import COMMAND, NGRAM, SGLang
from tests.rigs.sglang_heads import as_arguments
from tests.rigs.tiny_language import encode


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["NGRAM", "EAGLE"])
def test_the_example_drafts_each_epoch_from_the_last(tiny_model, head, kind):
    method = NGRAM if kind == "NGRAM" else as_arguments(head(kind))
    command, rig = SGLang.launch(*method, features=("heads", "sleep"), model=tiny_model)
    options = "--epochs", 2, "--temperature", 0, "--new-tokens", 24
    address = "--host", "127.0.0.1", "--port", free_port()
    arguments = map(str, (*command[len(COMMAND) :], *options, *address))
    flags = {"ECHODRAFT_TOKEN_COST": "0.03", "ECHODRAFT_JOINT": str(int(kind != "NGRAM"))}
    done = subprocess.run(
        [sys.executable, "-m", "examples.rollouts_sglang", *arguments],
        env=engine_environment(rig | flags),
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    cold, warm, flushed, predicted = map(float, re.findall(r": (\S+) tokens a step", done.stdout))
    assert flushed == pytest.approx(cold, rel=0.15)  # a flush leaves the planner as it is
    assert min(warm, predicted) > 1.4 * cold


def update_by_each_route(model):
    """Returns, after each event, the drafts accepted of a text that only the memory has."""
    import torch
    from sglang.srt.managers import io_struct as io
    from sglang.srt.utils import MultiprocessingSerializer

    engine = start(model)
    norm = [("model.norm.weight", torch.ones(64))]
    tensors = [MultiprocessingSerializer.serialize(norm)]
    events = {
        "disk": [io.UpdateWeightFromDiskReqInput(model_path=model, load_format="auto")],
        "tensor": [
            io.BeginWeightUpdateReqInput(),
            io.UpdateWeightsFromTensorReqInput(serialized_named_tensors=tensors),
            io.EndWeightUpdateReqInput(),
        ],
        "sleep": [io.ReleaseMemoryOccupationReqInput(), io.ResumeMemoryOccupationReqInput()],
        "flush": [io.FlushCacheReqInput()],
    }

    def drafts():
        request = engine.request(encode(" one cat"), 12, cache_salt="trainer")
        engine.serve([request])
        return accepted(request), request.cached_tokens

    found = {"cold": drafts()}
    for name, calls in events.items():
        for call in calls:
            answer = engine.scheduler._request_dispatcher(call)
            assert getattr(answer, "success", True), answer
        found[name] = drafts()
    return found


@pytest.mark.parametrize(("drafter", "keeps"), [("triton", False), ("host", True)])
def test_only_the_users_own_flush_clears_the_memory(tiny_model, drafter, keeps):
    env = {"ECHODRAFT_KEEP_MEMORY": str(int(keeps))}
    found = on_rig(
        update_by_each_route, tiny_model, drafter=drafter, features=(*COMPILED, "sleep"), env=env
    )
    remembered = {name for name, (drafts, _) in found.items() if drafts > 6}
    assert remembered == {"disk", "tensor", "sleep", *["flush"] * keeps}
    assert not any(cached for _, cached in found.values())  # the KV cache goes every time


def test_no_route_that_updates_weights_flushes_but_through_the_updaters_own_function():
    source = inspect.getsource(SchedulerWeightUpdaterManager)
    assert set(re.findall(r"([\w.]+)\.flush_cache\(", source)) == {"self"}
