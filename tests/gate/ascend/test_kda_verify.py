"""Each variant of the KDA kernel compiles for Ascend, and its lowered code is right."""

from dataclasses import replace

import pytest

from echodraft.kernels.kda_verify import kda_target_verify
from tests.rigs import kda, kda_sample

# Parallel gates take the most UB, so they get the largest tile and width, and each edge.
QUICK = [*kda_sample.each_mode(0), *(case for case in kda.EDGES if case.gates == "parallel")]
QUICK.append(kda.Case("per-token", steps=17))


@pytest.mark.parametrize("case", kda_sample.all_cases(QUICK))
def test_it_fits_and_computes_the_reference_inside_its_tensors(device, gate, case):
    row = f"{case.gates} tile={case.tile}" if case in kda.GRID else str(case)
    kda.check(case)
    gate(row, device.launched[0])
    # The chips part ways after the lowering, so one run of the lowered code speaks for both.
    device.chip, device.runs = "910B", False
    kda_target_verify(**kda.make_call(case), **case.options)
    for_910c, for_910b = device.launched
    gate(row, for_910b)
    assert for_910b.lowered == for_910c.lowered


@pytest.mark.parametrize(("gates", "binaries"), [("preactivated", 1), ("parallel", 3)])
def test_draft_widths_share_binaries(device, gates, binaries):
    for steps in 1, 2, 4, 5, 9, 16:
        kda.check(kda.Case(gates, steps=steps))
    assert len(set(device.launched)) == binaries


@pytest.mark.parametrize("mode", kda.MODES[1:], ids=str)
def test_parallel_gates_are_finished_before_the_state_is_loaded(device, mode):
    """The compiler may move a computation down to where a slice of it is taken."""
    kda.check(replace(mode, steps=16))
    [binary] = device.launched
    _, from_state_on = binary.lowered.split("memref.alloc() : memref<64x128xf32>")
    assert ("math.exp" in from_state_on) == (mode.gates == "per-token")
    if mode.gates == "parallel":
        assert from_state_on.count("arith.divf") == 2  # the norms of q and k
