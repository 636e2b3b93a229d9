"""The plugin on an engine that has the whole series."""

import pytest

from patches.series import Series
from tests.release.patched import PatchedEngine
from tests.release.serving import assert_lossless, echodraft_is_active, sglang_server, vllm_server
from tests.rigs.environment import Environment

pytestmark = pytest.mark.slow


@pytest.fixture(params=["sglang", "vllm"])
def patched(request, tmp_path):
    with Environment(request.param, tmp_path / "env", echodraft=True) as environment:
        PatchedEngine(Series(request.param), environment).apply()
        yield environment


def test_the_plugin_serves_on_a_patched_engine(patched, reference):
    is_sglang = patched.engine == "sglang"
    with sglang_server(patched, ascend=True) if is_sglang else vllm_server(patched) as server:
        assert echodraft_is_active(server)
        assert_lossless(server, reference)
