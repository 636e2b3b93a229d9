"""Each variant of the KDA kernel compiles for NVIDIA and keeps its values in registers."""

from functools import cache, partial
from unittest import mock

import pytest
import triton

from echodraft.kernels.kda_verify import kda_target_verify
from echodraft.kernels.kda_verify.kernel import kda_verify_kernel
from tests.rigs import kda, kda_sample
from tests.rigs.triton_compile import TARGETS, resources

# The shift gives each GPU other tiles and widths for each mode.
SHIFTS = {"sm_80": 0, "sm_90": 2, "sm_100": 4}


@pytest.fixture(scope="module")
def spilled(request):
    """Gives the bytes that a case's binary spills on one GPU."""
    driver = mock.Mock()
    driver.get_current_target.return_value = TARGETS[request.param]
    driver.get_current_device.return_value = request.param
    triton.runtime.driver.set_active(driver)
    run, binaries = partial(kda_verify_kernel.run, warmup=True), []

    measured = cache(resources)

    def spilled_by(case):
        kda_target_verify(**kda.make_call(case), **case.options)
        return measured(binaries.pop())["spilled"]

    def compile_only(*args, warmup, **kwargs):
        binaries.append(run(*args, **kwargs))

    with mock.patch.object(kda_verify_kernel, "run", compile_only):
        yield spilled_by


@pytest.mark.parametrize(
    ("spilled", "case"),
    [
        pytest.param(gpu, *each.values, marks=each.marks, id=f"{gpu}-{each.id}")
        for gpu, shift in SHIFTS.items()
        for each in kda_sample.all_cases(kda_sample.each_mode(shift))
    ],
    indirect=["spilled"],
)
def test_nothing_spills(spilled, case):
    assert spilled(case) == 0
