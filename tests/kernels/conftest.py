"""The kernels run in Triton's interpreter, unless TRITON_INTERPRET=0 asks for the GPU."""

import gc
import os

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")

from vllm_cpu_rig import interpreter

from tests.rigs.races import refusing_races

interpreter.speed_up()
# The interpreter and numba make millions of small objects. Frequent collections slow them.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def launches():
    """Programs run in shuffled order, may touch only their launch's tensors, and may not race."""
    with interpreter.strict() as launched, refusing_races():
        yield launched
