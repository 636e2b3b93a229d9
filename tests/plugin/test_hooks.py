import json
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from echodraft.flags import Flags, by_name
from echodraft.plugin import declarations, hooks
from echodraft.plugin.declarations import declared_hooks, declared_patches, hooks_in
from echodraft.plugin.hooks import OUTCOMES, Patch, StartupError, install

ENGINES = "sglang", "vllm"
SOURCE = """
import json
from typing_extensions import override
from echodraft.plugin.hooks import Patch, hook

PATCH = Patch("json/0001", {marker!r})

@hook({target!r}, flag="ECHODRAFT_DRAFTER", retired_by="nothing", patch=PATCH)
def decode(original):
    '''It is
    a test.

    No part of the reason.
    '''
{more}
"""
NUMBERS = count()


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module with one hook, and returns its name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(declarations, "_PACKAGE", tmp_path / "package")

    def write(target="json.JSONDecoder.decode", marker="json:absent", more=""):
        name = f"hooked_{next(NUMBERS)}"
        source = SOURCE.format(target=target, marker=marker, more=more)
        (tmp_path / f"{name}.py").write_text(source)
        return name

    return write


def only_hook(name):
    [found] = hooks._DECLARED[name]
    return found


def test_a_hook_is_applied_once(module, monkeypatch):
    name = module()
    install([name], Flags(), monkeypatch.setattr)()
    install([name], Flags(), pytest.fail)()
    assert json.JSONDecoder.decode is sys.modules[name].decode
    assert only_hook(name).reason == "It is a test."


def test_the_source_gives_the_same_record_as_the_decorator(module, monkeypatch, tmp_path):
    name = module()
    install([name], Flags(), monkeypatch.setattr)()
    assert [*hooks_in(tmp_path / f"{name}.py")] == [only_hook(name)]


def test_a_hook_whose_flag_is_off_is_left_out(module):
    name = module(target="json.gone")
    install([name], replace(Flags(), drafter=False), pytest.fail)()
    assert only_hook(name) not in OUTCOMES


@pytest.mark.parametrize(
    ("marker", "state"),
    [("json:loads", "retired"), ("json:absent", "active"), ("absent:loads", "active")],
)
def test_an_engine_that_has_the_patch_is_left_alone(module, monkeypatch, marker, state):
    name = module(marker=marker)
    install([name], Flags(), monkeypatch.setattr)()
    assert OUTCOMES[only_hook(name)] == state
    assert (json.JSONDecoder.decode is sys.modules[name].decode) == (state == "active")


def test_a_module_that_was_rewritten_is_not_taken_for_patched(monkeypatch, tmp_path):
    patches = [patch for engine in ENGINES for patch in declared_patches(engine)]
    (tmp_path / "rewritten.py").write_text("SAME_FAULT_IN_OTHER_WORDS = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert patches
    try:
        for patch in patches:
            _module, colon, attribute = patch.marker.partition(":")
            assert not patch._replace(marker=f"rewritten{colon}{attribute}").is_applied()
    finally:
        del sys.modules["rewritten"]


def test_a_patch_is_known_by_the_text_that_it_adds():
    assert Patch("json/0001", "json", adds="def loads(").is_applied()


def test_a_hook_that_the_engine_dropped(module):
    check = install([module()], Flags(), lambda target, replacement: None)
    with pytest.raises(StartupError, match=r"JSONDecoder.decode.*not apply.*ECHODRAFT_DRAFTER=0"):
        check()


@pytest.mark.parametrize("target", ["json.JSONDecoder.gone", "no_such_module.function"])
def test_a_target_that_is_gone(module, monkeypatch, target):
    with pytest.raises(StartupError, match=f"{target}.*It is a test.*ECHODRAFT_DRAFTER=0"):
        install([module(target)], Flags(), monkeypatch.setattr)


@pytest.mark.parametrize("kind", ["", "@property", "@classmethod"])
def test_an_override_must_have_a_method_to_override(module, monkeypatch, kind):
    subclass = "class Ours(json.JSONEncoder):\n    {}\n    @override\n    def {}(self): ..."
    install([module(more=subclass.format(kind, "encode"))], Flags(), monkeypatch.setattr)()
    with pytest.raises(StartupError, match=r"Ours\.gone overrides is gone.*ECHODRAFT=0"):
        install([module(more=subclass.format(kind, "gone"))], Flags(), monkeypatch.setattr)


def test_an_import_that_is_gone(module):
    with pytest.raises(StartupError, match=r"cannot import name 'gone'.*ECHODRAFT=0"):
        install([module(more="from json import gone")], Flags(), pytest.fail)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_hook_has_a_reason_a_flag_and_a_process_that_applies_it(engine):
    processes = __import__(f"echodraft.plugin.{engine}.processes", fromlist=["*"])
    lists = (value for value in vars(processes).values() if isinstance(value, tuple))
    listed = {name for names in lists for name in names}
    for each in declared_hooks(engine):
        assert each.reason.endswith("."), each.code
        assert each.flag in by_name(Flags()), each.code
        assert each.code.partition(":")[0] in listed
        assert each.patch is None or Path("patches", each.patch.name).is_dir()
