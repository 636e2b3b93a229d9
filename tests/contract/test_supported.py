"""The check of the supported releases, on made-up ones."""

import json
import re

import pytest
from packaging.version import Version

from contract import __main__ as command
from echodraft.plugin.releases import SUPPORTED

ENGINE = """
    class Base:
        def step(self, batch, dummy=False, *, steps=1):
            self._rows = 0

        def _pad(self): ...

    class Runner(Base):
        _LIMIT = 8

    class FlashBuilder: ...

    def _helper(): ...

    def serve(runner):
        runner.step(None, dummy=True)
        runner._late = 1

        class LocalBuilder: ...
"""
HOOK = '@hook("vllm.core.Runner.step", retired_by="")\ndef step(original, {}): ...'
SUBCLASS = "from vllm import Runner\nclass Ours(Runner):\n    "


@pytest.fixture(autouse=True)
def engine(project):
    project.release("0.35.0", core=ENGINE, __init__="from .core import Runner")


def faults(project, code, names=None):
    project.adapter(names, code=code)
    return project.findings("--save")


def saved(project):
    return json.loads((project.folder / "records/vllm-0.35.0.json").read_text())


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import vllm.gone", "vllm.gone"),
        ("from vllm.core import LocalBuilder", "vllm.core.LocalBuilder"),
        ("def lazily():\n    from vllm.core import gone", "vllm.core.gone"),
        ("from vllm import core as module\nmodule.Runner.gone", "vllm.core.Runner.gone"),
        ('@hook("vllm.Runner.gone", retired_by="")\ndef ours(original): ...', "vllm.Runner.gone"),
        (f"{SUBCLASS}@override\n    def gone(self): ...", "vllm.core.Runner.gone"),
        ('CORE = "vllm.core"\nTABLE = [f"{CORE}.GoneBuilder"]', "vllm.core.GoneBuilder"),
    ],
)
def test_a_name_that_the_release_lacks_fails_and_is_not_saved(project, code, name):
    [fault] = faults(project, code)
    assert re.match(rf"NOT FOUND {name} .*plugin/vllm/code.py:\d", fault)
    assert not (project.folder / "records").exists()


def test_a_declared_name_that_the_release_lacks_fails(project):
    assert faults(project, "", {"vllm.core.Runner": ("gone",)}) == [
        "NOT FOUND vllm.core.Runner.gone declared in plugin/vllm/compat.py"
    ]


def test_the_record_has_each_assumption_and_no_body(project):
    code = f"""
from vllm import Runner
class Mixin:
    def _pad(self): ...
class Ours(Mixin, Runner): ...
TABLE = {{"FlashBuilder": "vllm.logger_name", "NoSuchClass": Patch("a", "vllm.core:Added")}}
LOCAL = "vllm.core.LocalBuilder"
{HOOK.format("runner, *args, **kwargs")}
"""
    assert faults(project, code) == []
    record = saved(project)
    assert {name: sorted(entry) for name, entry in record.items()} == {
        "FlashBuilder": ["signature"],
        "vllm.Runner": ["signature"],
        "vllm.core.LocalBuilder": ["signature"],
        "vllm.core.Runner": ["methods", "signature"],
        "vllm.core.Runner._pad": ["body", "signature"],
        "vllm.core.Runner.step": ["body", "calls", "signature"],
    }
    assert record["vllm.core.Runner"]["methods"] == ["_pad", "step"]
    assert record["vllm.core.Runner.step"]["calls"] == {"vllm.core:serve": "dummy"}
    assert "_rows" not in str(record)


def test_a_record_must_be_there_and_up_to_date(project):
    project.adapter(code="from vllm.core import serve")
    assert "vllm-0.35.0.json is missing" in project.findings()[0]
    assert project.findings("--save") == project.findings() == []
    project.adapter(code="from vllm.core import Base")
    assert re.search("out of date.* vllm.core.Base vllm.core.serve$", project.findings()[0])


@pytest.mark.parametrize(
    ("code", "owner", "name"),
    [
        ("def f(runner):\n    runner._rows = 1", "Runner", "_rows"),
        ("def f(runner):\n    getattr(runner, '_LIMIT')", "Runner", "_LIMIT"),
        (f"{SUBCLASS}def f(self):\n        self._rows = 1", "Runner", "_rows"),
        ("class Mixin:\n    def f(self):\n        self._pad()", "Base", "_pad"),
        ("def f(runner):\n    runner._late", "Runner", "_late"),
        ("from vllm.core import _helper", "", "_helper"),
    ],
)
def test_a_private_name_is_declared_for_as_long_as_it_is_used(project, code, owner, name):
    [fault] = faults(project, code)
    assert re.fullmatch(rf"plugin/vllm/code.py:\d uses {name}, which compat.NAMES lacks", fault)
    owner = f"vllm.core.{owner}".rstrip(".")
    assert faults(project, code, {owner: (name,)}) == []
    assert faults(project, "", {owner: (name,)}) == [
        f"compat.NAMES declares {owner}.{name}, which we no longer use"
    ]


@pytest.mark.parametrize(
    "code",
    [
        "class Own:\n    def f(self, other):\n        self._rows = other._rows",
        "import torch\ntorch._helper()",
        "def f(tensor):\n    tensor._version",
        f"{SUBCLASS}@override\n    def _pad(self):\n        super()._pad()",
    ],
    ids=["ours", "a library's", "not in the engine", "overridden"],
)
def test_other_private_names_need_no_declaration(project, code):
    assert faults(project, code) == []


def test_an_override_must_be_marked(project):
    assert faults(project, f"{SUBCLASS}def step(self): ...") == [
        "Ours.step (plugin/vllm/code.py:3) overrides vllm.core.Runner.step, and lacks @override"
    ]
    assert faults(project, f"{SUBCLASS}@override\n    def step(self): ...") == []


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ("runner, rows, dummy=False, *, steps=1", None),
        ("runner, *args, **kwargs", None),
        ("runner, batch, **kwargs", None),
        ("runner, batch, steps=1, dummy=False", None),
        ("runner, **kwargs", "it does not take batch"),
        ("runner, *args, steps=1", "it does not take dummy by keyword"),
        ("runner, batch, dummy=False", "it does not take steps by keyword"),
        ("runner, batch, idle=False, *, steps=1", "it does not take dummy by keyword"),
        ("runner, dummy, *args, **kwargs", "it takes dummy where the target takes batch"),
        ("runner, batch, dummy, more, **kwargs", "it needs more, which the engine does not pass"),
    ],
)
def test_a_hook_must_take_what_its_target_takes(project, parameters, cause):
    found = faults(project, HOOK.format(parameters))
    assert [each.partition("vllm.core.Runner.step: ")[2] for each in found] == [cause] * bool(cause)


def test_a_parameter_that_is_passed_both_ways_keeps_its_name(project):
    project.release("0.35.0", other="runner.step(batch=None)")
    [fault] = faults(project, HOOK.format("runner, rows, **kwargs"))
    assert fault.endswith("it takes rows where the target takes batch")


def test_a_name_may_be_absent_from_a_release_only_if_that_is_listed(project):
    project.release("0.36.0", core=ENGINE.replace("_LIMIT = 8", "def refill(self): ..."))
    project.adapter(code=f"{SUBCLASS}def refill(self): ...")
    absent = '"vllm.core.Runner.refill" = "nothing calls it"'

    def output(old="", new=""):
        project.support(f'[vllm."0.35.0"]\n{old}\n[vllm."0.36.0"]\n{new}')
        status, text = project.run("--save")
        return text if status else None

    assert "NOT FOUND vllm.core.Runner.refill" in output()
    assert output(absent) is None
    assert saved(project)["vllm.core.Runner.refill"] is None
    assert "lists vllm.core.Runner.refill as absent, but it is there" in output(absent, absent)
    assert "no supported release has vllm.core.Runner.refill" in output(absent, absent)


def test_a_listed_release_must_be_in_the_range(project):
    project.release("0.1.0")
    project.support('[vllm."0.1.0"]')
    assert "but pyproject.toml has vllm" in faults(project, "")[0]


def test_an_adapter_must_have_its_table(project):
    project.adapter(compat="")
    with pytest.raises(SystemExit, match="2"):
        project.run()
    assert "compat.py must define" in project.capsys.readouterr().err


@pytest.mark.parametrize("name", SUPPORTED)
def test_the_list_has_both_ends_of_each_range_and_each_record(name, monkeypatch):
    monkeypatch.undo()
    versions = sorted(command.listed(name), key=Version)
    assert f">={versions[0]}" in map(str, SUPPORTED[name])
    assert f" := {name}=={versions[-1]}\n" in (command.FOLDER.parent / "Makefile").read_text()
    records = (command.FOLDER / "records").glob(f"{name}-*.json")
    assert {path.stem.removeprefix(f"{name}-") for path in records} <= set(versions)
