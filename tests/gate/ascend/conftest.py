"""These tests run with triton-ascend as their Triton, on the pretend Ascend."""

import os
import sys
from collections import defaultdict

import pytest

from tests.rigs.server import LOOPBACK
from tests.rigs.sglang import ASCEND_ENV

assert "torch" not in sys.modules, "run tests/gate/ascend apart from the other tests"
os.environ.update(LOOPBACK | ASCEND_ENV, TRITON_INTERPRET="0")
sys.path.insert(0, ASCEND_ENV["PYTHONPATH"])

from tests.rigs.ascend_compiler.device import CHIPS, UB_BITS, activate  # noqa: E402

MAX_COMPILE_SECONDS = 10
_TABLE = defaultdict(lambda: defaultdict(list))


@pytest.fixture(scope="session")
def _device(tmp_path_factory):
    with activate(tmp_path_factory.mktemp("triton")) as device:
        yield device


@pytest.fixture
def device(_device):
    """A 910C, unless the test sets another `chip`."""
    _device.chip, _device.runs, _device.launched = "910C", True, []
    return _device


@pytest.fixture
def gate(device):
    """Judges a binary, and enters it under a row of the table that ends the run."""

    def admit(row, binary):
        _TABLE[row][device.chip].append(binary)
        assert 0 < binary.ub_bits <= UB_BITS
        assert binary.cpu_seconds < MAX_COMPILE_SECONDS

    return admit


def pytest_terminal_summary(terminalreporter):
    if not _TABLE:
        return
    terminalreporter.section(f"most UB bits, of {UB_BITS:,}, and longest compile in CPU seconds")
    terminalreporter.line("".join(f"{chip:>18}" for chip in CHIPS))
    for row, chips in _TABLE.items():
        cells = (
            f"{max((binary.ub_bits for binary in chips[chip]), default=0):12,}"
            f"{max((binary.cpu_seconds for binary in chips[chip]), default=0):6.1f}"
            for chip in CHIPS
        )
        terminalreporter.line(f"{''.join(cells)}  {row}")
