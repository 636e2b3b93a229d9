"""The kernels run in Triton's interpreter, unless TRITON_INTERPRET=0 asks for the GPU."""

import os

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")

from vllm_cpu_rig import interpreter

interpreter.speed_up()


@pytest.fixture(autouse=True)
def launches():
    """Programs run in shuffled order and may touch only their launch's tensors."""
    with interpreter.strict() as launched:
        yield launched
