"""vLLM also loads in this process, on the rig's platform."""

import functools
import logging
import os

import pytest

from tests.rigs.server import LOOPBACK
from tests.rigs.vllm import CHECKED, GRAPHS, RIG_ENV, VLLM, speculate
from tests.rigs.vllm_traffic import ROOMY

os.environ.update(LOOPBACK | RIG_ENV)

import vllm_cpu_rig.worker  # noqa: F401 - puts in the stand-ins for streams and events
from vllm.plugins import load_general_plugins

from echodraft.flags import Flags
from echodraft.plugin.vllm import hooking, processes
from tests.rigs.models import save_tiny_model
from tests.rigs.vllm_heads import save_with_head

VLLM.warm = True
load_general_plugins()
hooking.install(processes.JOINT_ARGUMENTS, Flags(joint=True))  # single tests set that flag


@pytest.fixture(autouse=True)
def _default_flags(monkeypatch):
    for name in os.environ:
        if name.startswith("ECHODRAFT"):
            monkeypatch.delenv(name)


@pytest.fixture
def caplog_vllm(monkeypatch, caplog):
    logger = logging.getLogger("vllm.echodraft")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog


@pytest.fixture(scope="session")
def plain():
    """The same engine with no speculation."""
    with VLLM() as server:
        yield server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_plain(tiny_model):
    with VLLM(*ROOMY, model=tiny_model) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server(tiny_model, tmp_path_factory):
    """As on a GPU: under graphs and async scheduling, with no waiting."""
    file = tmp_path_factory.mktemp("live") / "flags"
    file.write_text("#")
    flags = {"ECHODRAFT_TOKEN_COST": "0.1", "ECHODRAFT_LIVE_FLAGS": str(file)}
    lagged = speculate(speculator_options={"async_trim": "lagged"})
    env = flags | CHECKED | {"VLLM_SERVER_DEV_MODE": "1", "RIG_CLOCK": "[0.006, 0.00002]"}
    with VLLM(
        *ROOMY, *GRAPHS, *lagged, "--enable-log-requests", model=tiny_model, env=env
    ) as server:
        server.live_flags = file
        yield server


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    """For a method, a tiny model and the speculative config that names its head."""
    return functools.cache(lambda method: save_with_head(tmp_path_factory.mktemp(method), method))
