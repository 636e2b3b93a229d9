"""On the release before the supported range, the plugin refuses and says why."""

import pytest

from tests.release.serving import sglang_server, vllm_server
from tests.rigs.environment import Environment
from tests.rigs.server import StartupError

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("engine", "version", "server", "also_imports"),
    [
        ("sglang", "0.5.23", sglang_server, ("ipython==9.19.1", "orjson==3.13.0")),
        ("vllm", "0.34.0", vllm_server, ()),
    ],
    ids=["sglang", "vllm"],
)
def test_the_previous_release_is_refused(engine, version, server, also_imports, tmp_path):
    message = rf"echodraft supports {engine}\S+, but this is {engine} {version}\. .*ECHODRAFT=0"
    with Environment(engine, tmp_path / "env", echodraft=True) as environment:
        environment.pip("install", "--no-deps", f"{engine}=={version}")
        if also_imports:
            environment.pip("install", *also_imports)
        with pytest.raises(StartupError, match=message), server(environment):
            pass
