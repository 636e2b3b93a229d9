"""With no engine. The engines' suites run it on the real ones."""

import json

import pytest

from echodraft.plugin import doctor as diagnosis
from echodraft.plugin.releases import SUPPORTED

[FIRST_SGLANG] = (bound.version for bound in SUPPORTED["sglang"] if bound.operator == ">=")


@pytest.fixture
def doctor(invoke, monkeypatch):
    def doctor(*options, **environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            result = invoke("doctor", "--json", *options)
        report = json.loads(result.stdout)
        assert result.exit_code == bool(report["problems"])
        return report

    return doctor


@pytest.fixture
def pretend_installed(tmp_path, monkeypatch):
    def install(engine, version):
        folder = tmp_path / f"{engine}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.fixture
def sound_engine(pretend_installed, monkeypatch):
    """With it, any problem is the one that a test has caused."""
    pretend_installed("sglang", FIRST_SGLANG)
    monkeypatch.setattr(diagnosis, "_probe", lambda engine: {"device": "cpu", "backend": "host"})


def only_problem(report):
    [problem] = report["problems"]
    return problem


def test_no_engine_is_a_problem(invoke):
    result = invoke("doctor")
    assert result.exit_code == 1
    assert result.stdout.count("Problem:") == 1
    assert "Problem: No engine is installed" in result.stdout
    assert "ECHODRAFT_TOKEN_COST" in result.stdout


@pytest.mark.usefixtures("sound_engine")
def test_a_warning_is_no_problem(doctor):
    assert (doctor()["problems"], doctor()["warnings"]) == ([], [])
    report = doctor(ECHODRAFT_TRIMM="0")
    assert not report["problems"]
    assert "Did you mean ECHODRAFT_TRIM?" in report["warnings"][0]


@pytest.mark.usefixtures("sound_engine")
def test_every_flag_has_its_value_and_source_and_every_bad_one_is_named(doctor):
    report = doctor(ECHODRAFT_TRIM="maybe", ECHODRAFT_BACKEND="gpu")
    flags = {flag["name"]: (flag["value"], flag["source"]) for flag in report["flags"]}
    assert flags["ECHODRAFT_TRIM"] == ("maybe", "environment")
    assert flags["ECHODRAFT_NPU"] == ("1", "default")
    assert flags["ECHODRAFT_TOKEN_COST"] == ("auto", "default")
    names = [problem.split("=")[0] for problem in report["problems"]]
    assert names == ["ECHODRAFT_TRIM", "ECHODRAFT_BACKEND"]


@pytest.mark.usefixtures("sound_engine")
def test_the_memory_file_is_checked(doctor, tokenizer):
    file = {"ECHODRAFT_MEMORY_FILE": "tests/fixtures/memory-v1.safetensors"}
    assert not doctor(**file)["problems"]
    assert "not a memory file" in only_problem(doctor(ECHODRAFT_MEMORY_FILE=tokenizer))
    assert "built for another tokenizer" in only_problem(doctor("--tokenizer", tokenizer, **file))
    assert "no room to load into" in only_problem(doctor(ECHODRAFT_MEMORY_MB=0, **file))


@pytest.mark.usefixtures("sound_engine")
def test_the_live_flags_file_is_checked(doctor, tmp_path):
    path = tmp_path / "flags"
    assert "No such file" in only_problem(doctor(ECHODRAFT_LIVE_FLAGS=path))
    path.write_text("ECHODRAFT_MAX_DRAFT=none")
    assert "an integer from 0 to 255" in only_problem(doctor(ECHODRAFT_LIVE_FLAGS=path))
    path.write_text("ECHODRAFT_MAX_DRAFT=0")
    assert not doctor(ECHODRAFT_LIVE_FLAGS=path)["problems"]


def test_a_nightly_build_may_be_tried_and_its_hooks_are_still_checked(doctor, pretend_installed):
    pretend_installed("vllm", "9.1.dev7")
    report = doctor(ECHODRAFT_CHECK_VERSION=0)
    assert "this is vllm 9.1.dev7" in report["warnings"][0]
    assert "No module named 'vllm'" in only_problem(report)


def test_a_newer_vllm_is_a_warning_and_a_newer_sglang_a_problem(
    doctor, pretend_installed, monkeypatch
):
    monkeypatch.setattr(diagnosis, "_probe", lambda engine: {"device": "cpu", "backend": "host"})
    pretend_installed("vllm", "9.1.dev7")
    report = doctor()
    [warning], [engine] = report["warnings"], report["engines"]
    assert (report["problems"], engine["supported"]) == ([], False)
    assert "without its hooks" in warning
    assert "ECHODRAFT_CHECK_VERSION=0" in warning
    pretend_installed("sglang", "9.1")
    assert "this is sglang 9.1" in only_problem(doctor())


def test_an_unsupported_release(doctor, pretend_installed):
    pretend_installed("vllm", "0.20.0")
    report = doctor()
    assert [(e["version"], e["supported"]) for e in report["engines"]] == [("0.20.0", False)]
    assert "Install a supported release" in only_problem(report)


@pytest.mark.usefixtures("sound_engine")
def test_a_list_of_plugins_that_leaves_ours_out(doctor):
    assert not doctor(SGLANG_PLUGINS="other,echodraft")["problems"]
    assert "Add echodraft to it" in only_problem(doctor(SGLANG_PLUGINS="other"))


def test_an_engine_that_does_not_import(doctor, pretend_installed):
    pretend_installed("sglang", FIRST_SGLANG)
    report = doctor()
    assert "No module named 'sglang'" in only_problem(report)
    assert {hook["state"] for hook in report["engines"][0]["hooks"]} <= {"not reached", "off"}
