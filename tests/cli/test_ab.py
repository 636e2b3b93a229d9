"""What `ab` does about servers that misbehave. The engines' suites run it on the real ones."""

import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from echodraft.ab.client import Answer, Run, Work
from echodraft.ab.launch import FlagSet
from echodraft.ab.summary import summarise
from echodraft.ab.workload import Group, Request, read_groups
from tests.rigs.commands import ECHODRAFT, write_lines
from tests.texts import CHAT

TOY = ("--", sys.executable, Path(__file__).parents[1] / "rigs" / "toy_server.py")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """What the toy servers wrote down. None of their processes may outlive the test."""
    monkeypatch.setenv("TOY_NOTES", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("echodraft.ab.launch._STOP_SECONDS", 2)

    def notes(name):
        path = tmp_path / name
        return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []

    yield notes
    for pid in notes("processes"):
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


@pytest.fixture
def requests(tmp_path):
    records = [{"prompt": "Count"}, {"prompt": "Roll a die", "temperature": 1}]
    return write_lines(tmp_path / "requests.jsonl", records)


def test_equal_servers(invoke, notes, requests):
    result = invoke("ab", requests, "-f", "a:", "-f", "b:", "--max-tokens", 6, "--json", *TOY)
    summary = json.loads(result.stdout)
    assert (result.exit_code, summary["divergences"], summary["greedy_requests"]) == (0, [], 1)
    assert [results["repeats"] for results in summary["groups"]["requests"].values()] == [3, 3]
    assert summary["groups"]["requests"]["b"]["tokens_per_step"] is None  # it does not tell
    assert len(notes("processes")) == 4
    salts = [body["cache_salt"] for body in notes("requests") if body["prompt"] == "Count"]
    assert len(set(salts)) == len(salts) == 6


def test_the_first_divergence_of_a_greedy_output(invoke, notes, requests):
    result = invoke("ab", requests, "-f", "", "-f", "TOY=differs", "--max-tokens", 6, *TOY)
    assert result.exit_code == 1
    [line] = [line for line in result.stdout.splitlines() if "diverges" in line]
    assert "TOY=differs diverges on the request of line 1, repeat 1, at token 3" in line


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ("exits", ["exited with 1 before it was ready", "out of memory"]),
        ("refuses", ["refused the request of line 1: HTTP 400, the prompt is too long"]),
        ("dies", ["broke off its answer to the request of line 1"]),
        ("hangs", ["no answer from"]),
    ],
)
def test_a_server_that_fails_is_named_and_stopped(invoke, notes, requests, fault, causes):
    timeout = 5 if fault == "hangs" else 60
    flags = "-f", f"bad: TOY={fault}", "-f", "good:"
    result = invoke("ab", requests, *flags, "--timeout", timeout, *TOY)
    assert (result.exit_code, result.stdout) == (3, "")
    assert result.stderr.startswith("error: bad: ")
    for cause in causes:
        assert cause in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_stops_all_that_was_started(notes, requests, number):
    flags = "-f", "", "-f", "TOY=hangs", "--together"
    with subprocess.Popen(
        [*ECHODRAFT, "ab", requests, *flags, *TOY],
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job ignores some
    ) as ab:
        while len(notes("requests")) < 2 and ab.poll() is None:
            time.sleep(0.05)
        ab.send_signal(number)
        assert ab.wait(60) == 130
    assert len(notes("processes")) == 4


def test_a_port_that_another_program_holds_is_not_measured(invoke, notes, requests):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        result = invoke("ab", requests, "-f", "a:", "-f", "b:", *TOY, f"--port={port}")
    assert (result.exit_code, notes("processes")) == (3, [])
    assert f"cannot use port {port}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-f", "a:", *TOY), "two or more"),
        (("-f", "a:", "-f", "b:"), "go together"),
        (("-f", "X=1", "-f", "X=1", *TOY), "given twice"),
        (("-f", "'open", "-f", "b:", *TOY), "cannot read the flags"),
        (("--url", "first", "--url", "second"), "must start with http"),
    ],
)
def test_bad_arguments(invoke, requests, arguments, cause):
    result = invoke("ab", requests, *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_set_of_flags():
    parsed = FlagSet.parse("""my way: A=1 B='x y' --config '{"a": 1}' C=2""")
    assert parsed == ("my way", {"A": "1", "B": "x y"}, ["--config", '{"a": 1}', "C=2"])


def test_a_request_file_may_be_a_log(tmp_path):
    pair = {"request": {"prompt": [1, 2], "max_tokens": 3}, "response": {}, "group": "ids"}
    path = write_lines(tmp_path / "log", [CHAT, pair | {"repeats": 1}])
    chats, ids = read_groups(path, max_tokens=9, repeats=5)
    body = {"temperature": 0, "max_tokens": 9, "messages": CHAT["messages"][:1]}
    assert chats == Group("requests", [Request(1, body)], 5)
    assert ids == Group("ids", [Request(2, {"temperature": 0, **pair["request"]})], 1)
    with pytest.raises(ValueError, match='line 1: "n" must be 1'):
        read_groups(write_lines(path, [CHAT | {"n": 2}]), 9, 5)


def test_figures_by_hand():
    def run(seconds, steps):
        answer = Answer(sent=1, first=1.5, last=1.5 + seconds, tokens=11, text="same")
        return Run([answer], 0.5 + seconds, Work(steps, 20, 10 - steps))

    runs = {"g": {"plain": [run(2, 10)] * 3, "ours": [run(1, 5), run(0.5, 5), run(1.5, 5)]}}
    group = Group("g", [Request(1, {"temperature": 0})], 3)
    ours = summarise([group], runs, token_cost=0.25)["groups"]["g"]["ours"]
    ratio = {"median": 0.5, "min": 0.25, "max": 0.75}
    assert ours["token_ms"] == {"median": 100, "min": 50, "max": 150, "ratio": ratio}
    assert ours["first_token_ms"]["median"] == 500
    assert ours["tokens_per_second"]["max"] == 11
    assert ours["tokens_per_step"]["ratio"]["median"] == 2
    assert ours["work"] == {"steps": 5, "verified": 20, "accepted": 5, "modelled_speedup": 1}
