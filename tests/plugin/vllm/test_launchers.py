"""Workers whose environment is not the launcher's, and ranks that are launched separately."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import pytest
import torch

from echodraft.flags import Flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.vllm.wire import is_ours
from tests.rigs.server import engine_environment, free_port
from tests.rigs.tiny_language import STORY, encode
from tests.rigs.vllm import RIG_ENV
from tests.rigs.vllm_worker import Worker, make_config


def launched_with(monkeypatch, flags):
    """The config as a worker gets it that has none of the launcher's environment."""
    with monkeypatch.context() as launcher:
        for name, value in flags.items():
            launcher.setenv(name, value)
        return pickle.loads(pickle.dumps(make_config()))


def test_a_worker_follows_the_launchers_flags_and_not_its_own(monkeypatch):
    config = launched_with(monkeypatch, {"ECHODRAFT_TRIM": "0", "ECHODRAFT_MEMORY_MB": "3"})
    monkeypatch.setenv("ECHODRAFT_MEMORY_MB", "5")
    worker = Worker(monkeypatch, config)
    assert "at full length (ECHODRAFT_TRIM=0)" in worker.trimmer.mode
    assert "3 MiB of memory" in worker.speculator.description[0]


def test_a_worker_runs_the_stock_speculator_if_the_launcher_switched_us_off(monkeypatch):
    config = launched_with(monkeypatch, {"ECHODRAFT": "0"})
    assert not is_ours(config)
    speculator = config.speculative_config.speculator_config.speculator_class
    assert speculator.endswith(".NgramGPUSpeculator")


def groups(size):
    store = torch.distributed.HashStore()
    shared = {"world_size": size, "ranks": [*range(4, 4 + size)]}
    cpu_group = SimpleNamespace(get_group_store=lambda: store)
    return [SimpleNamespace(rank_in_group=i, cpu_group=cpu_group, **shared) for i in range(size)]


def meet(members, *flags):
    """Each rank's error, or `None`."""
    with ThreadPoolExecutor(len(flags)) as pool:
        pairs = zip(flags, members, strict=True)
        calls = [pool.submit(Ranks(group).require_same_flags, own) for own, group in pairs]
    return [call.exception() for call in calls]


def test_ranks_that_were_launched_with_different_flags_are_refused():
    members, same = groups(3), Flags(live_flags=Path("/a"))
    elsewhere = Flags(live_flags=Path("/b"), memory_file=Path("/c"), check_version=False)
    assert meet(members, same, elsewhere, same) == [None] * 3

    first, second, third = meet(members, same, same, Flags(memory_mb=0))
    assert second is None
    for error in first, third:
        assert isinstance(error, StartupError)
        assert "different values of ECHODRAFT_MEMORY_MB, ECHODRAFT_LIVE_FLAGS." in str(error)


def test_a_rank_that_does_not_run_echodraft_is_named():
    with pytest.raises(StartupError, match="has not heard from rank 5"):
        Ranks(groups(2)[0]).require_same_flags(Flags(), timedelta(milliseconds=50))


def test_one_broadcast_overwrites_tensors_of_any_types():
    def drafts(value):
        kinds = torch.bool, torch.int64, torch.float32, torch.int32
        return [torch.full((8, 3), value).to(kind)[:5] for kind in kinds]

    sent, first, second = Queue(), drafts(7), drafts(0)
    sender = SimpleNamespace(broadcast=lambda packed, src: sent.put(packed.clone()))
    receiver = SimpleNamespace(broadcast=lambda packed, src: packed.copy_(sent.get_nowait()))
    for rank, (tensors, group) in enumerate([(first, sender), (second, receiver)]):
        group.world_size, group.rank_in_group = 2, rank
        Ranks(group).overwrite(tensors)
    assert sent.empty()
    assert all(map(torch.equal, first + second, drafts(7) * 2))


SCRIPT = """
import json, sys
from vllm import LLM, SamplingParams
from tests.rigs.tiny_language import STORY, encode

llm = LLM(
    sys.argv[1], distributed_executor_backend="external_launcher", tensor_parallel_size=2,
    speculative_config={"method": "echodraft"}, dtype="float32", enforce_eager=True, seed=0,
    max_model_len=256, max_num_seqs=2, kv_cache_memory_bytes=8 << 20,
)
greedy = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
[output] = llm.generate({"prompt_token_ids": encode(2 * STORY)}, greedy)
print("TOKENS", json.dumps(list(output.outputs[0].token_ids)))
"""


@pytest.mark.slow
def test_under_an_external_launcher_all_ranks_pause_when_the_first_does(
    tiny_model, tiny_plain, tmp_path
):
    """Each rank has a scheduler. Here the second has not yet seen the file change."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    processes = []
    for rank, text in enumerate(["ECHODRAFT_MAX_DRAFT=0", "#"]):
        (file := tmp_path / f"flags-{rank}").write_text(text)
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "ECHODRAFT_LIVE_FLAGS": str(file)}
        rig = RIG_ENV | {"RIG_STEPS": str(tmp_path), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        command, env = [sys.executable, "-c", SCRIPT, tiny_model], rig | meeting | own
        processes.append(
            subprocess.Popen(
                command, env=engine_environment(env), stdout=subprocess.PIPE, text=True
            )
        )
    try:
        printed = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    [expected] = tiny_plain.generate(encode(2 * STORY), 24)
    for rank, text in enumerate(printed):
        assert f"TOKENS {json.dumps(expected)}" in text
        steps = map(json.loads, (tmp_path / f"{rank}.jsonl").read_text().splitlines())
        assert not any(draft for step in steps for draft in step["drafts"])
