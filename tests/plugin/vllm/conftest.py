"""vLLM also loads in this process, on the rig's platform."""

import os

import pytest

from tests.rigs.server import LOOPBACK
from tests.rigs.vllm import RIG_ENV, VLLM

os.environ.update(LOOPBACK | RIG_ENV)

import vllm_cpu_rig.worker  # noqa: F401 - puts in the stand-ins for streams and events
from vllm.plugins import load_general_plugins

load_general_plugins()


@pytest.fixture(autouse=True)
def _default_flags(monkeypatch):
    for name in os.environ:
        if name.startswith("ECHODRAFT"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def plain():
    """The same engine with no speculation."""
    with VLLM() as server:
        yield server
