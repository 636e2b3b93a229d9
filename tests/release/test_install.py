"""The built package, installed beside each engine and away from the checkout."""

import json
import os
import shutil
import tarfile
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from patches.series import FOLDER, UV, git, run
from tests.release.serving import (
    STEADY,
    assert_lossless,
    echodraft_is_active,
    sglang_server,
    vllm_server,
)
from tests.rigs import demo, tiny_demo
from tests.rigs.environment import VENVS, Environment
from tests.rigs.server import MODEL

pytestmark = pytest.mark.slow

CHECKOUT = FOLDER.parent
SERVERS = {"sglang": sglang_server, "vllm": vllm_server}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the checkout's files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT)
    for name in filter(None, listed.split("\0")):
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    git(folder, "init", "-q")
    git(folder, "add", "--all")
    git(folder, "commit", "-qm", "Snapshot")
    return folder


@pytest.fixture(scope="module")
def built(clone):
    """The source distribution, and the wheel that is built from it."""
    run(UV, "build", clone)
    [sdist], [wheel] = clone.glob("dist/*.tar.gz"), clone.glob("dist/*.whl")
    return sdist, wheel


def test_the_wheel_holds_the_package_and_no_rig(clone, built):
    with zipfile.ZipFile(built[1]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == set(git(clone / "src", "ls-files").split())
    assert {name.partition("/")[0] for name in names} == {"echodraft"}


def test_the_source_distribution_holds_the_whole_project(clone, built):
    with tarfile.open(built[0]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {name for name in git(clone, "ls-files").split() if name[0] != "."} <= names


def requirements(environment, name):
    [distribution] = metadata.distributions(name=name, path=[str(environment.packages)])
    listed = map(Requirement, distribution.requires)
    needed = (each for each in listed if not each.marker or each.marker.evaluate({"extra": ""}))
    return {canonicalize_name(each.name): each.specifier for each in needed}


def assert_keeps_the_engines_pins(environment, before):
    after = environment.versions()
    assert before.items() <= after.items()
    # The rig's lock could hide a conflict, so these must be versions that the engine asks for.
    pins = requirements(environment, environment.engine)
    shared = pins.keys() & requirements(environment, "echodraft").keys()
    assert shared
    assert [name for name in shared if after[name] not in pins[name]] == []


def assert_replays(environment, log):
    turns = ("user", "Repeat: red, green, blue."), ("assistant", "Red, green, blue.")
    log.write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}) + "\n")
    command = environment.bin / "echodraft", "replay", log, "--tokenizer", MODEL, "--json"
    assert json.loads(run(*command, cwd=log.parent))


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("engine", SERVERS)
def test_an_installed_copy_replays_and_serves(clone, built, reference, engine, source, tmp_path):
    with Environment(engine, tmp_path / "env") as environment:
        before = environment.versions()
        assert "echodraft" not in before
        environment.pip("install", built[1] if source == "wheel" else f"git+{clone.as_uri()}")
        assert_keeps_the_engines_pins(environment, before)
        found = environment.run("python", "-c", "import echodraft; print(echodraft.__file__)")
        assert found.stdout.startswith(str(environment.packages))

        assert_replays(environment, tmp_path / "chats.jsonl")
        with SERVERS[engine](environment) as server:
            assert echodraft_is_active(server)
            assert_lossless(server, reference)


SAVE_MODEL = "import sys; from tests.rigs.tiny_demo import save_model; save_model(sys.argv[1])"


def test_the_installed_demo_runs_in_any_folder(built, tmp_path):
    """With the built-in stock settings, and beside a folder that has the engine's name."""
    model, folder, rig = tmp_path / "model", tmp_path / "elsewhere", demo.on_sglang(["fork"])
    run(VENVS / "sglang/bin/python", "-c", SAVE_MODEL, model, cwd=CHECKOUT)
    (folder / "sglang").mkdir(parents=True)
    (folder / "sglang/__init__.py").write_text("raise ImportError")
    with Environment("sglang", tmp_path / "env") as environment:
        environment.pip("install", built[1])
        options = *demo.LESS_WORK, *tiny_demo.LEAST_WORK, "--report", "report.json"
        env = rig.env | STEADY | {"PYTHONSAFEPATH": "", "PATH": os.environ["PATH"]}
        words = "demo", model, *options, "--", *rig.arguments
        done = environment.run("echodraft", *words, env=env, cwd=folder)
    assert done.returncode == 0, done.stdout
    report = json.loads((folder / "report.json").read_text())
    tiny_demo.check_report(report, ["NGRAM 12", "NGRAM 32"])
