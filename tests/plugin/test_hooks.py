import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from echodraft.plugin import patches, versions
from echodraft.plugin.hooks import OUTCOMES, Hook, StartupError, install
from echodraft.plugin.patches import Patch

HOOK = Hook(
    target="json.JSONDecoder.decode",
    replacement="json:dumps",
    reason="it is a test",
    flag="ECHODRAFT_DRAFTER",
    retired_by="nothing",
)


def test_a_hook_that_took(monkeypatch):
    install([HOOK], monkeypatch.setattr)()
    assert json.JSONDecoder.decode is json.dumps


@pytest.mark.parametrize(
    ("marker", "state"),
    [("json:loads", "retired"), ("json:absent", "active"), ("absent:loads", "active")],
)
def test_an_engine_that_has_the_patch_is_left_alone(monkeypatch, marker, state):
    hook = replace(HOOK, patch=Patch("json/0001", marker))
    install([hook], monkeypatch.setattr)()
    assert OUTCOMES[hook] == state
    assert (json.JSONDecoder.decode is json.dumps) == (state == "active")


@pytest.mark.parametrize(
    "name", [name for name, value in vars(patches).items() if isinstance(value, Patch)]
)
def test_a_module_that_was_rewritten_is_not_taken_for_patched(monkeypatch, tmp_path, name):
    patch = getattr(patches, name)
    _module, colon, attribute = patch.marker.partition(":")
    (tmp_path / "rewritten.py").write_text("SAME_FAULT_IN_OTHER_WORDS = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert not patch._replace(marker=f"rewritten{colon}{attribute}").is_applied()
    finally:
        del sys.modules["rewritten"]


def test_a_patch_is_known_by_the_text_that_it_adds():
    assert Patch("json/0001", "json", adds="def loads(").is_applied()


def test_a_hook_that_the_engine_dropped():
    check = install([HOOK], lambda target, replacement: None)
    with pytest.raises(StartupError, match=r"JSONDecoder.decode.*not apply.*ECHODRAFT_DRAFTER=0"):
        check()


def test_an_override_is_checked_and_not_applied():
    hook = replace(HOOK, check_only=True)
    install([hook], pytest.fail)()
    assert OUTCOMES[hook] == "active"


@pytest.mark.parametrize("check_only", [False, True])
@pytest.mark.parametrize("target", ["json.JSONDecoder.gone", "no_such_module.function"])
def test_a_target_that_is_gone(monkeypatch, target, check_only):
    with pytest.raises(StartupError, match=f"{target}.*ECHODRAFT_DRAFTER=0"):
        install([replace(HOOK, target=target, check_only=check_only)], monkeypatch.setattr)


@pytest.mark.parametrize(
    ("version", "supported"),
    [
        ("1.0.1", True),
        ("1.0.2.dev3+g12", True),
        ("1.0.0", False),
        ("1.1.0", False),
        ("junk", False),
    ],
)
def test_engine_versions(monkeypatch, version, supported):
    monkeypatch.setattr(versions.metadata, "version", lambda _: version)
    monkeypatch.setitem(versions.SUPPORTED, "sglang", SpecifierSet(">=1.0.1,<1.1", True))
    if supported:
        assert versions.check_engine_version("sglang") is None
    else:
        with pytest.raises(StartupError, match=r"this is sglang .* ECHODRAFT=0"):
            versions.check_engine_version("sglang")


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_patches_are_for_the_tested_release(engine):
    supported, release = versions.SUPPORTED[engine], Path("patches", engine, "RELEASE").read_text()
    assert release.strip() in supported
    assert f"TESTED_{engine.upper()} := {engine}=={release}" in Path("Makefile").read_text()
    assert supported.prereleases
