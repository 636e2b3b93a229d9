"""With no engine. The engines' suites run it on the real ones."""

import json

import pytest


@pytest.fixture
def doctor(invoke, monkeypatch):
    def doctor(*options, **environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        result = invoke("doctor", "--json", *options)
        assert result.exit_code == 1
        return json.loads(result.stdout)

    return doctor


@pytest.fixture
def pretend_installed(tmp_path, monkeypatch):
    def install(engine, version):
        folder = tmp_path / f"{engine}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_no_engine_is_a_problem(invoke):
    result = invoke("doctor")
    assert result.exit_code == 1
    assert "Problem: No engine is installed" in result.stdout
    assert "ECHODRAFT_TOKEN_COST" in result.stdout


def test_every_flag_has_its_value_and_source_and_every_bad_one_is_named(doctor):
    report = doctor(ECHODRAFT_TRIM="maybe", ECHODRAFT_BACKEND="gpu", ECHODRAFT_TRIMM="0")
    flags = {flag["name"]: (flag["value"], flag["source"]) for flag in report["flags"]}
    assert flags["ECHODRAFT_TRIM"] == ("maybe", "environment")
    assert flags["ECHODRAFT_NPU"] == ("1", "default")
    assert flags["ECHODRAFT_TOKEN_COST"] == ("auto", "default")
    assert [problem.split("=")[0] for problem in report["problems"][:2]] == [
        "ECHODRAFT_TRIM",
        "ECHODRAFT_BACKEND",
    ]
    assert "Did you mean ECHODRAFT_TRIM?" in report["warnings"][0]


def test_the_memory_file_is_checked(doctor, tokenizer):
    assert "not a memory file" in doctor(ECHODRAFT_MEMORY_FILE=tokenizer)["problems"][0]
    file = "tests/fixtures/memory-v1.safetensors"
    report = doctor("--tokenizer", tokenizer, ECHODRAFT_MEMORY_FILE=file)
    assert "built for another tokenizer" in report["problems"][0]
    assert "no room to load into" in doctor(ECHODRAFT_MEMORY_MB=0)["problems"][0]


def test_an_unsupported_release(doctor, pretend_installed):
    pretend_installed("vllm", "0.20.0")
    report = doctor()
    assert [(e["version"], e["supported"]) for e in report["engines"]] == [("0.20.0", False)]
    assert "Install a supported release" in report["problems"][0]


def test_a_list_of_plugins_that_leaves_ours_out(doctor, pretend_installed):
    pretend_installed("sglang", "1.0.1")
    assert "Add echodraft to it" in doctor(SGLANG_PLUGINS="other")["problems"][0]


def test_an_engine_that_does_not_import(doctor, pretend_installed):
    pretend_installed("sglang", "1.0.1")
    report = doctor()
    assert "No module named 'sglang'" in report["problems"][0]
    assert {hook["state"] for hook in report["engines"][0]["hooks"]} <= {"not reached", "off"}
