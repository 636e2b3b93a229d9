"""The gate can fail: each kernel here has a fault that has reached Ascend hardware before.

Each also has a mended form that passes, so the fault is what the gate objects to.
"""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError, MLIRCompilationError
from triton.language.extra import libdevice

from tests.rigs.ascend_compiler.device import CHIPS
from tests.rigs.ascend_compiler.guarded import StrayAccessError


@triton.jit
def scalar_reshape_kernel(x, broken: tl.constexpr):
    one = tl.load(x + tl.arange(0, 1))
    if broken:  # noqa: SIM108 (Triton compiles both arms of an expression)
        scalar = one.reshape(())
    else:
        scalar = tl.sum(one, 0)
    tl.store(x + 1, scalar)


@triton.jit
def large_tile_kernel(x, broken: tl.constexpr):
    size: tl.constexpr = 1 << 16 if broken else 1 << 10
    at = x + tl.arange(0, size)
    values = tl.load(at)
    tl.store(at, values / tl.sum(values, 0))


@triton.jit
def generic_libdevice_kernel(x, broken: tl.constexpr):
    at = x + tl.arange(0, 8)
    if broken:  # noqa: SIM108
        y = libdevice.exp(tl.load(at))
    else:
        y = tl.exp(tl.load(at))
    tl.store(at, 1.0 + y)


@triton.jit
def masked_load_kernel(x, index, out, broken: tl.constexpr):
    at = tl.load(index)
    inside = (at >= 0) & (at < 4)
    if not broken:
        at = tl.where(inside, at, 0)
    tl.store(out, tl.load(x + at, inside, other=0.0))


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (scalar_reshape_kernel, CompilationError, "0d block_type"),
        (large_tile_kernel, MLIRCompilationError, "ub overflow"),
        (generic_libdevice_kernel, CompilationError, "NoneType"),
    ],
    ids=["zero-dimensional reshape", "UB overflow", "libdevice returns None"],
)
@pytest.mark.parametrize("chip", CHIPS)
def test_it_does_not_compile(device, chip, kernel, error, message):
    device.chip = chip
    x = torch.ones(1 << 16)
    kernel[(1,)](x, broken=False)
    with pytest.raises(error, match=message):
        kernel[(1,)](x, broken=True)


@pytest.mark.parametrize("index", [-1, 4], ids=["before", "after"])
def test_a_masked_load_outside_the_tensor_hits_a_guard(device, index):
    arguments = torch.ones(4), torch.tensor([index]), torch.ones(1)
    masked_load_kernel[(1,)](*arguments, broken=False)
    assert not arguments[-1].any()
    with pytest.raises(StrayAccessError, match="masked_load_kernel"):
        masked_load_kernel[(1,)](*arguments, broken=True)
