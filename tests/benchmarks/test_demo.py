"""`make demo` keeps `ab`'s result, here from a server with no model."""

import sys

import pytest

from benchmarks import results
from tests.rigs import demo, toy_server


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(fault, *arguments, unmet=list):
        bodies = [{"prompt": "Count", "group": "prose", "max_tokens": 6}]
        flags = "no speculation:", f"echodraft: TOY={fault}"
        launch = [sys.executable, toy_server.__file__], {"TOY_NOTES": str(tmp_path)}
        toy = demo.Demo(bodies, flags, ["--together"], *launch, unmet)
        monkeypatch.setitem(demo.DEMOS, "vllm", lambda: toy)
        monkeypatch.setattr(results, "DATA", tmp_path)
        return demo.main(["vllm", *arguments])

    return run


def test_a_saved_run_has_its_figures_and_its_divergences(run, capsys):
    assert run("differs", "--save") == 1
    assert "TPOT" in capsys.readouterr().out
    record = results.load("demo_vllm")
    assert record["command"] == "make demo ENGINE=vllm SAVE=1"
    assert record["results"]["groups"]["prose"]["echodraft"]["repeats"] == 3
    assert [each["token"] for each in record["results"]["divergences"]] == [3]


@pytest.mark.parametrize(("arguments", "code"), [(["none"], 0), (["exits", "--save"], 3)])
def test_a_run_that_fails_or_is_not_saved_leaves_the_data_alone(run, arguments, code):
    assert run(*arguments) == code
    assert not results.path_of("demo_vllm").exists()


def test_a_server_that_did_not_run_as_promised_fails_the_demo(run, capsys):
    assert run("none", "--save", unmet=lambda: ["draft with Triton"]) == 1
    assert "did not draft with Triton" in capsys.readouterr().err
    assert not results.path_of("demo_vllm").exists()
