"""This process runs on the pretend Ascend too, so these tests need a pytest run of their own."""

import gc
import os
import sys

import pytest

from tests.rigs.server import LOOPBACK
from tests.rigs.sglang import ASCEND_ENV, SGLangOnAscend

assert "torch" not in sys.modules, "run tests/platforms apart from the other tests"
os.environ.update(LOOPBACK | ASCEND_ENV)
sys.path.insert(0, ASCEND_ENV["PYTHONPATH"])
gc.set_threshold(100_000)  # importing SGLang makes many objects and little garbage


@pytest.fixture(scope="session")
def plain():
    with SGLangOnAscend("--sleep-on-idle", warm=True) as server:
        yield server
