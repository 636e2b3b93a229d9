"""Every form of log gives the same result, in `replay`, `memory build` and `ab` alike."""

import csv
import functools
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from echodraft.drafting.memory_file import read_memory_file
from echodraft.tokenizer import TokenizerSource
from tests.rigs.commands import write_lines
from tests.rigs.server import model_path
from tests.tools.cli.conftest import TOY
from tests.tools.logs.samples import (
    ANSWER,
    LANGFUSE,
    LOGS,
    PAIR,
    REQUEST,
    RESPONSE,
    SYSTEM,
    THOUGHT,
)

# The test model's own template shows neither tools nor the ids of calls.
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }} {{ m.tool_call_id }}>{{ m.content }}"
    "{% endfor %}{{ '<assistant >' if add_generation_prompt }}"
)
QUESTIONS = [{"prompt": f"Buoy {n}?", "completion": f' "Red",\nat {n}; é'} for n in range(3)]
_load_once = functools.cache(TokenizerSource.load)


@pytest.fixture
def run(invoke, tmp_path_factory, monkeypatch):
    """`run.build` and `run.replay` give the JSON. `run.read` gives the requests as text."""
    monkeypatch.setattr(TokenizerSource, "load", lambda source: _load_once(source))
    folder = tmp_path_factory.mktemp("out")
    (folder / "template").write_text(TEMPLATE)

    def run(command, *arguments):
        options = "--tokenizer", model_path(), "--chat-template", folder / "template"
        output = ("-o", run.file) if command == "memory build" else ()
        return invoke(*command.split(), *options, *output, *arguments)

    def report(command, *arguments):
        result = run(command, *arguments, "--json", "--sample", 9)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    run.file = folder / "memory.safetensors"
    run.build, run.replay = (functools.partial(report, c) for c in ("memory build", "replay"))
    run.read = lambda *arguments: run.build(*arguments)["log"]["sample"]
    return run


def test_the_sample_shows_what_counted(run, tmp_path):
    log = write_lines(tmp_path / "log", [PAIR])
    [request] = run.read(log)
    assert f"<system >{SYSTEM}" in request["prompt"]
    assert request["prompt"].endswith("<tool c1>lamp: on<assistant >")
    assert request["output"].startswith(f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}<tool_call>")
    for command in "memory build", "replay":
        text = run(command, log, "--sample", 1).stdout
        assert "Records read from 1 file: 1 as OpenAI Chat." in text
        assert f"output: {request['output']!r}" in text


@pytest.mark.parametrize("name", LOGS)
def test_memory_build_reads_every_form(run, tmp_path, name):
    records, form = LOGS[name]
    expected = run.read(write_lines(tmp_path / "log", [PAIR])), read_memory_file(run.file).checksum
    log = run.build(write_lines(tmp_path / "log", records))["log"]
    assert (log["sample"], read_memory_file(run.file).checksum) == expected
    assert log["forms"] == {form: 1}


@pytest.fixture
def every_form(tmp_path):
    (tmp_path / "logs").mkdir()
    for number, (records, _) in enumerate(LOGS.values()):
        text = "\n".join(map(json.dumps, records))
        # The ids of observations and spans, or one file's would count as copies of another's.
        for field in '"id": "o', '"spanId": "':
            text = text.replace(field, f"{field}{number}-")
        (tmp_path / "logs" / f"{number}").write_text(text)
    return tmp_path / "logs"


def test_replay_reads_every_form(run, tmp_path, every_form):
    result = run.replay(every_form)
    expected = run.replay(write_lines(tmp_path / "log", [PAIR] * len(LOGS)))
    assert (result["results"], result["stock"]) == (expected["results"], expected["stock"])
    assert result["log"]["forms"].keys() == {form for _, form in LOGS.values()}


def test_ab_sends_the_logged_request_from_every_form(invoke, notes, every_form):
    result = invoke("ab", every_form, "-f", "a:", "-f", "b:", "--repeats", 1, *TOY)
    assert result.exit_code == 0, result.output
    ours = {"cache_salt", "stream", "stream_options", "return_token_ids"}
    sent = [{k: v for k, v in body.items() if k not in ours} for body in notes("requests")]
    expected = [REQUEST | {"model": "toy"}] * 2 * len(LOGS)
    assert [body for body in sent if "messages" in body] == expected


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_compressions_are_told_by_content(run, tmp_path, suffix):
    plain = write_lines(tmp_path / f"plain.{suffix}", QUESTIONS)
    with xopen(tmp_path / "packed", "wb", format=suffix, threads=0) as file:
        file.write(plain.read_bytes())
    assert len(run.read(plain)) == 3
    assert run.read(tmp_path / "packed") == run.read(plain)


def write_csv(path, rows, encoding="utf-8", **options):
    with xopen(path, "wt", encoding=encoding, newline="", threads=0) as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {}),
        ("a.CSV", {"delimiter": ";", "encoding": "utf-8-sig"}),
        ("a.tsv", {"delimiter": "\t", "encoding": "utf-16"}),
        ("a.csv.gz", {"quoting": csv.QUOTE_ALL}),
    ],
)
def test_csv(run, tmp_path, name, options):
    rows = [{f" {key.title()}": cell for key, cell in row.items()} for row in QUESTIONS]
    expected = [{"prompt": row["prompt"], "output": row["completion"]} for row in QUESTIONS]
    assert run.read(write_csv(tmp_path / name, rows, **options)) == expected


def test_tables_may_hold_any_form(run, tmp_path):
    expected = run.read(write_lines(tmp_path / "log", [PAIR]))
    as_strings = {key: json.dumps(value) for key, value in PAIR.items()}
    for row in as_strings, LANGFUSE:
        assert run.read(write_csv(tmp_path / "a.csv", [row])) == expected
    for row in as_strings, LANGFUSE, PAIR, REQUEST | {"response": json.dumps(RESPONSE).encode()}:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "table")
        assert run.read(tmp_path / "table") == expected


def test_parquet_without_its_library(run, tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(QUESTIONS), tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    result = run("memory build", tmp_path / "a.parquet")
    assert (result.exit_code, "pip install pyarrow" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "names",
    [
        ("gw.log.10.gz", "gw.log.2", "gw.log"),
        ("a_0.log.2025-01-01_09", "a_0.log.2025-01-01_10", "a_0.log"),
        ("part-2.jsonl", "part-10.jsonl", "week/1.jsonl"),
    ],
)
def test_a_folder_is_read_oldest_first(run, tmp_path, names):
    (tmp_path / "week").mkdir()
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1")
    paths = [write_lines(tmp_path / n, [row]) for n, row in zip(names, QUESTIONS, strict=True)]
    expected = [row["prompt"] for row in QUESTIONS]
    assert [request["prompt"] for request in run.read(tmp_path)] == expected
    if ".log" in names[0]:  # as a shell expands gw.log*
        assert [request["prompt"] for request in run.read(*sorted(paths))] == expected
    assert len(run.read(tmp_path, paths[0])) == 3  # and not that file twice


def test_options_name_the_fields_of_any_other_wrapper(run, tmp_path):
    expected = run.read(write_lines(tmp_path / "log", [PAIR]))
    record = {"http.in": json.dumps({"json": REQUEST}), "tries": [{"out": RESPONSE}]}
    log = write_lines(tmp_path / "log", [record])
    fields = "--request-field", "http.in.json", "--response-field", "tries.0.out"
    assert "--request-field" in run("memory build", log).stderr
    assert run.read(log, *fields) == run.replay(log, *fields)["log"]["sample"] == expected
    assert run.read(write_lines(log, [REQUEST | record]), *fields[2:]) == expected
    result = run("memory build", log, "--response-field", "tries.0.body")
    assert 'there is no "body" for the field "tries.0.body"; found out' in result.stderr
    table = write_csv(tmp_path / "a.csv", [{"Question": "Lit?", "Reply": " Yes"}])
    fields = "--request-field", "Question", "--response-field", "Reply"
    assert run.read(table, *fields) == [{"prompt": "Lit?", "output": " Yes"}]


def test_a_prefill_is_prompt_and_is_sent(run, invoke, notes, tmp_path):
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One,"}]
    response = {"type": "message", "content": " two", "stop_reason": "end_turn"}
    record = {"request": {"messages": messages, "max_tokens": 2}, "response": response}
    log = write_lines(tmp_path / "log", [record])
    [request] = run.read(log)
    assert (request["prompt"].endswith("<assistant >One,"), request["output"]) == (True, " two")
    invoke("ab", log, "-f", "a:", "-f", "b:", "--repeats", 1, *TOY)
    sent = notes("requests")[-1]
    assert (sent["messages"], sent["continue_final_message"]) == (messages, True)


def test_one_answer_throughout_gets_a_warning(run, tmp_path):
    def warns(rows):
        notes = run.replay(write_lines(tmp_path / "log", rows))["notes"]
        return any("answers are the same text" in note for note in notes)

    assert warns([row | {"completion": "(not kept)"} for row in QUESTIONS])
    assert not warns(QUESTIONS)


def test_a_memory_that_was_built_from_the_log_gets_a_warning(run, tmp_path):
    def warns(rows):
        notes = run.replay(write_lines(tmp_path / "today", rows), "--memory", run.file)["notes"]
        return any("memory file already holds 2 of these" in note for note in notes)

    run.build(write_lines(tmp_path / "log", QUESTIONS[:2]))
    assert warns(QUESTIONS)
    assert not warns([row | {"prompt": "Which buoy?"} for row in QUESTIONS])


@pytest.mark.parametrize("command", ["replay", "memory build", "ab"])
@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("log", "{}", ("--max-record-mb", "inf"), "must be a finite number"),
        ("log", "{}", ("--max-record-mb", "1e308"), "line 1: expected"),
        ("x" * 300, None, (), "File name too long"),
        ("\x1b[2J", None, (), r"\x1b[2J does not exist"),
        ("log", json.dumps(REQUEST | {"tools": "[" * 10**5}), (), "nested too deeply"),
        ("log", "[2025-01-01 INFO] started", ("--skip-bad",), "Bad records skipped: 1."),
        ("log", "PAR1 and no more", (), "cannot read"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d', (), "line 2: the row is not valid CSV"),
        ("a.csv", "prompt,completion\na,b,c", (), "line 2: the row has 3 cells"),
        ("a.csv", "prompt,Prompt\na,b", (), "two columns the same name"),
        ("a.csv", "prompt,completion\na," + "b" * 999, ("--max-record-mb", 0.0001), "is over"),
    ],
    ids=lambda value: str(value)[:20].encode("unicode_escape").decode(),
)
def test_bad_input_is_named(run, invoke, tmp_path, command, name, content, options, cause):
    if content:
        (tmp_path / name).write_text(content)
    if command == "ab":
        result = invoke("ab", tmp_path / name, *options, "-f", "a:", "-f", "b:", *TOY)
    else:
        result = run(command, tmp_path / name, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
