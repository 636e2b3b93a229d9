from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from echodraft.plugin import releases
from echodraft.plugin.hooks import StartupError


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
    monkeypatch.setattr(releases.metadata, "version", lambda _: version)
    monkeypatch.setitem(releases.SUPPORTED, "sglang", SpecifierSet(">=1.0.1,<1.1", True))
    if supported:
        assert releases.check_engine_version("sglang") is None
    else:
        with pytest.raises(StartupError, match=r"this is sglang .* ECHODRAFT=0"):
            releases.check_engine_version("sglang")


@pytest.mark.parametrize(
    ("version", "alone"),
    [("0.34.9", False), ("0.36.1", False), ("0.37.0rc1", True), ("1.0", True), ("junk", False)],
)
def test_the_core_runs_alone_only_on_a_newer_vllm(monkeypatch, version, alone):
    monkeypatch.setattr(releases.metadata, "version", lambda _: version)
    for engine in "vllm", "sglang":
        monkeypatch.setitem(releases.SUPPORTED, engine, SpecifierSet(">=0.35.0,<0.37", True))
    assert releases.core_runs_alone("vllm") == alone
    assert not releases.core_runs_alone("vllm", enforce=False)
    assert not releases.core_runs_alone("sglang")


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_patches_are_for_the_tested_release(engine):
    supported, release = releases.SUPPORTED[engine], Path("patches", engine, "RELEASE").read_text()
    assert release.strip() in supported
    assert f"TESTED_{engine.upper()} := {engine}=={release}" in Path("Makefile").read_text()
    assert supported.prereleases
