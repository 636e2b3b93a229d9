"""The benchmark's NPU path, with lowered kernels, recorded graphs and a clock that counts."""

import itertools
import json

import pytest
import torch
from torch_npu.operations import OPERATIONS

from benchmarks import kda_verify as benchmark
from tests.rigs import recording
from tests.rigs.ascend_compiler.device import CHIPS

SMALL = "--batches 1 --steps 3 --tiles 64 --heads 2 --layers 2 --warmup 1 --samples 2"


@pytest.fixture
def graphs(device, monkeypatch):
    """The graphs that get captured. The n-th timing takes n milliseconds."""
    captured, clock = [], itertools.count(1)

    def capture(graph):
        captured.append(graph)
        return recording.capture(graph)

    monkeypatch.setattr(torch.npu, "NPUGraph", recording.Graph)
    monkeypatch.setattr(torch.npu, "graph", capture, raising=False)
    monkeypatch.setattr(torch.npu.Event, "elapsed_time", lambda *_: next(clock))
    for name in "fused_kda_gate", "kda_target_verify":
        monkeypatch.setitem(OPERATIONS, name, recording.as_one_launch(OPERATIONS[name]))
    return captured


def run(path, *arguments):
    benchmark.main(["--device", "npu", "--output", str(path), *SMALL.split(), *arguments])
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("chip", "bound"),
    [
        pytest.param(chip, bound, marks=() if row == column else pytest.mark.slow)
        for row, chip in enumerate(CHIPS)
        for column, bound in enumerate([[], ["--lower-bound", "-5"]])
    ],
    ids=str,
)
def test_it_times_each_way_with_its_gate_preparation(device, gate, graphs, tmp_path, chip, bound):
    device.chip = chip
    written = run(tmp_path / "kda.json", "--vendor", *bound)
    assert [graph.names for graph in graphs] == [
        ["fused_kda_gate", "_to_copy", "sigmoid", "kda_target_verify"] * 2,
        ["gate_kernel", "_to_copy", "sigmoid", "kda_verify_kernel"] * 2,
        ["kda_verify_kernel"] * 2,
        ["kda_verify_kernel"] * 2,
    ]
    assert [(row["gates"], row["samples_us"], row["speed_up"]) for row in written["results"]] == [
        ("vendor", [2500, 4500], 8 / 7),
        ("separate", [3000, 5000], 1),
        ("per-token", [3500, 5500], 8 / 9),
        ("parallel", [4000, 6000], 8 / 10),
    ]
    assert written["versions"]["triton-ascend"] == "3.2.0"
    assert len(set(device.launched)) == 4
    gate("the benchmark's gate_kernel", device.launched[0])


def test_a_graph_that_replays_nothing_is_caught(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr(recording.Graph, "replay", lambda _: None)
    with pytest.raises(SystemExit, match=r"after replay.*separate"):
        run(tmp_path / "kda.json")
    assert not (tmp_path / "kda.json").exists()


def test_a_wrong_result_is_caught_before_any_timing(graphs, tmp_path, monkeypatch):
    right = benchmark.fused
    monkeypatch.setattr(benchmark, "fused", lambda *args, **kwargs: right(*args, **kwargs) * 1.1)
    with pytest.raises(SystemExit, match=r"before capture.*per-token"):
        run(tmp_path / "kda.json")
    assert not graphs
