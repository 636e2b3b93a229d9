"""`echodraft demo` from end to end on a real engine and a tiny model, for the engines' suites."""

import subprocess
from types import SimpleNamespace

from benchmarks.tables import demo_sglang, demo_vllm
from tests.rigs import demo
from tests.rigs.models import save_tiny_model

CONTEXT = 2048  # its tokenizer takes most text byte by byte
LEAST_WORK = "--clients", "2", "--max-tokens", "12"


def save_model(folder):
    return save_tiny_model(folder, max_position_embeddings=CONTEXT)


def save_the_imports(monkeypatch, engine, forks):
    """Start the servers as forks, and skip `doctor`'s probe, which imports the engine once more."""
    forks._fork_server()  # now, or it would pass the demo's environment on to other tests

    def start(words, env, stdout, **_):
        module, *arguments = words[words.index("-m") + 1 :]
        return forks.fork(module, arguments, env, stdout.name)

    forking = SimpleNamespace(**vars(subprocess) | {"Popen": start})
    monkeypatch.setattr("echodraft.tools.ab.launch.subprocess", forking)
    found = {"name": engine, "version": "1", "device": "cpu", "backend": "host"}
    diagnosis = {"engines": [found], "problems": [], "warnings": []}
    monkeypatch.setattr("echodraft.tools.demo.engines.diagnose", lambda _: diagnosis)


def check_demo(rig, model, servers, *options):
    # With a fixed token cost, the drafts do not depend on how busy the machine is.
    rig = rig._replace(env=rig.env | {"ECHODRAFT_TOKEN_COST": "0.1"})
    code, report = demo.run(rig, model, *LEAST_WORK, *options)
    assert code == 0
    check_report(report, servers)
    assert model not in str(report)
    return report


def check_report(report, servers):
    outputs = report["outputs"]
    same = {name: each["same"] for name, each in outputs["servers"].items()}
    assert same == dict.fromkeys(["plain", *servers, "echodraft"], outputs["requests"])
    assert outputs["with_margins"] == outputs["requests"]
    plain, *others = report["total_work"].values()
    assert plain["verified"] == 0
    assert all(work["verified"] for work in others)
    assert any("requests with no cache_salt" in line for line in report["start_up"])
    assert "| Prose, 2 clients |" in demo_sglang.table(report)
    assert "| plain |" in demo_vllm.table(report)
