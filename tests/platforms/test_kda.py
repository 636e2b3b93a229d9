"""The KDA flags, through the plugin's entry point and the real backend's `forward_extend`."""

import pytest
import torch

from echodraft.platforms.ascend.kda import verify_with_parallel_gates
from tests.rigs.sglang_scheduler import fork

GATES, TILE = (f"SGLANG_NPU_KDA_VERIFY_{name}" for name in ("PARALLEL_GATES", "VALUE_BLOCK_SIZE"))
SETTINGS = {
    "off": {},
    "tile": {TILE: "32"},
    "gates": {GATES: "1"},
    "both": {GATES: "true", TILE: "128"},
}
OURS = ["tile", "gates", "both"]
VERIFY_STEPS = ["verify", "bounded verify", "ragged verify"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    results, path = {}, tmp_path_factory.mktemp("kda") / "results.pt"
    log = path.with_name("log")
    for name, flags in SETTINGS.items():
        run = fork("tests.rigs.kda_backend", [path], {GATES: "", TILE: "", **flags}, log)
        run.wait()
        assert run.poll() == 0, log.read_text()
        results[name] = torch.load(path)
    return results


def test_the_flags_choose_the_kernel_and_its_tile(runs):
    tiles = {name: run["tiles"] for name, run in runs.items()}
    assert tiles == {"off": [], "tile": [32], "gates": [64], "both": [128]}


@pytest.mark.parametrize("step", VERIFY_STEPS)
@pytest.mark.parametrize("setting", OURS)
def test_a_verify_step_gives_the_vendors_results(runs, setting, step):
    (ours, _), (stock, _) = runs[setting][step], runs["off"][step]
    assert type(ours["out"]) is torch.Tensor
    assert stock["snapshots"][:2].all()
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("step", VERIFY_STEPS)
def test_parallel_gates_save_three_launches_and_nothing_waits_for_the_device(runs, step):
    _, stock = runs["off"][step]
    start = stock.index("fused_kda_gate")
    before, (*activation, vendors), after = stock[:start], stock[start:][:4], stock[start + 4 :]
    assert (activation[-1], vendors) == ("sigmoid", "kda_target_verify")
    assert runs["tile"][step][1] == [*before, *activation, "kda_verify_kernel", *after]
    for setting in "gates", "both":
        assert runs[setting][step][1] == [*before, "kda_verify_kernel", *after]


@pytest.mark.parametrize("setting", OURS)
def test_prefill_is_unchanged(runs, setting):
    (ours, _), (stock, _) = runs[setting]["prefill"], runs["off"]["prefill"]
    assert stock["out"][0, :8].isfinite().all()
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def test_only_parallel_gates_limit_the_width(runs):
    torch.testing.assert_close(runs["tile"]["wide verify"][0], runs["off"]["wide verify"][0])
    assert "at most 16 positions" in runs["gates"]["wide verify"]
    assert f"Set {GATES}=0" in runs["gates"]["wide verify"]


def test_a_gate_that_the_engine_has_activated_is_not_activated_again():
    with pytest.raises(RuntimeError, match=f"activated a KDA gate.*{GATES}=0"):
        verify_with_parallel_gates(None, a=torch.ones(1), b=torch.ones(1))
