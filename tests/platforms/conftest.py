"""This process runs on the pretend Ascend too, so these tests need a pytest run of their own."""

import os
import sys

import pytest

from tests.rigs.server import LOOPBACK
from tests.rigs.sglang import ASCEND_ENV, SGLangOnAscend

assert "torch" not in sys.modules, "run tests/platforms apart from the other tests"
os.environ.update(LOOPBACK | ASCEND_ENV)
sys.path.insert(0, ASCEND_ENV["PYTHONPATH"])


@pytest.fixture(scope="session")
def plain():
    with SGLangOnAscend("--sleep-on-idle") as server:
        yield server
