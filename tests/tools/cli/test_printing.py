"""What the commands print has no secret in it, and text from outside stays text."""

import json
import socket
import sys
import threading
from http.server import ThreadingHTTPServer

import pytest

from echodraft.tools.ab.launch import FlagSet
from tests.rigs.commands import write_lines
from tests.rigs.toy_server import Handler
from tests.tools.cli.conftest import TOY

SECRET = "s3cr3t-w0rd"


@pytest.fixture
def requests(tmp_path):
    record = {"prompt": "Count", "max_tokens": 5, "cache_salt": SECRET, "api_key": SECRET}
    return write_lines(tmp_path / "requests", [record])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"ECHODRAFT=0 HF_TOKEN={SECRET}", "ECHODRAFT=0 HF_TOKEN=***"),
        (f"ANY='{SECRET} x' ECHODRAFT_KEY=1 --tp 2", "ANY=*** ECHODRAFT_KEY=*** --tp 2"),
        (f"--api-key {SECRET} other --tp 2", "--api-key *** *** --tp 2"),
        (f"--hf-token={SECRET}", "--hf-token=***"),
        ("--password \"it's a\"' 'secret", "--password ***"),
        (f"--otlp https://me:{SECRET}@host/v1", "--otlp https://me:***@host/v1"),
        (f"--model s3://b/m?token={SECRET}", "--model s3://b/m?token=***"),
        (f"""--extra '{{"secret_key": "{SECRET}"}}'""", '--extra {"secret_key": "***"}'),
        ("""ECHODRAFT_TOKEN_COST=1 --tokenizer t --config '{"num_speculative_tokens": 4}'""", None),
    ],
)
def test_the_name_of_a_set_of_flags(text, name):
    assert FlagSet.parse(text).name == (name or text)


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_results_show_no_secret(invoke, notes, requests, monkeypatch, form):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # so that the progress is shown too
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"127.0.0.1:{server.server_port}"
        flags = "-f", f"HF_TOKEN={SECRET} TOY=", "-f", f"HF_TOKEN={SECRET} TOY=differs"
        options = "--url", f"http://me:{SECRET}@{address}", "--repeats", 1, "--sample", 1, *form
        result = invoke("ab", requests, *flags, *options, *TOY)
        server.shutdown()
    assert (result.exit_code, "Running" in result.stderr) == (1, True), result.output
    assert SECRET not in result.output
    for name in f"http://me:***@{address}", "HF_TOKEN=*** TOY=*** (2)", "HF_TOKEN=*** TOY=*** (3)":
        assert name in result.stdout


# As the engines do, it logs how it was started. The padding puts a secret where lines are cut.
TELLER = """
import os, sys
print(sys.argv[1:], [os.environ.get(name) for name in ("PLAIN", "INHERITED_TOKEN")])
print(*("." * size + sys.argv[2] for size in (393, 593)), sep="\\n")
sys.exit("gave up")
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ("-f", f"a: PLAIN={SECRET}", "--", sys.executable, "-c", TELLER, "-", "-"),
        ("-f", "a:", "--", sys.executable, "-c", TELLER, "--api-key", SECRET),
        ("-f", f"a: --admin-api-key={SECRET}", "--", sys.executable, "-c", TELLER),
        ("-f", "a:", "--api-key", SECRET, "--", sys.executable, "-c", TELLER, "-", SECRET),
        ("-f", "a:", "--", sys.executable, "-c", TELLER, "-c", f"serve --hf-token '{SECRET}'"),
    ],
)
def test_a_servers_log_is_quoted_without_secrets(invoke, notes, requests, monkeypatch, arguments):
    monkeypatch.setenv("INHERITED_TOKEN", "inherited-secret")
    result = invoke("ab", requests, *arguments[:2], "-f", "b:", *arguments[2:])
    assert (result.exit_code, "\n  gave up\n" in result.stderr) == (3, True), result.stderr
    assert not any(part in result.stderr for part in (SECRET[:4], "inherited-secret"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("-f", f"HF_TOKEN='{SECRET}", "-f", "b:", *TOY), "that start with 'HF_TOKEN'"),
        (("-f", f"X={SECRET}", "-f", f"X={SECRET}", *TOY), "'X=***' is given twice"),
        (("-f", "a:", "-f", "b:", "--", f"HF_TOKEN={SECRET}", "serve"), "cannot run HF_TOKEN=***"),
        (("--url", f"me:{SECRET}@127.0.0.1", "--url", "b"), "got '***@127.0.0.1'"),
        (("--url", f"http://me:{SECRET}/x@127.0.0.1", "--url", "b"), "percent-encoded"),
    ],
)
def test_bad_arguments_are_named_without_secrets(invoke, notes, requests, arguments, cause):
    result = invoke("ab", requests, *arguments)
    assert (cause in result.stderr, SECRET in result.stderr) == (True, False), result.stderr


def test_a_url_that_does_not_answer_is_named_without_its_password(invoke, notes, requests):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://me:{SECRET}@127.0.0.1:{unheard.getsockname()[1]}"
        result = invoke("ab", requests, "--url", url, "--url", f"{url}/v1")
    assert (result.exit_code, SECRET in result.stderr) == (3, False)
    assert "no answer from http://me:***@" in result.stderr


@pytest.mark.parametrize("character", "\n\r\t\x85\u2028\u202e\u2066\u200b\U000e0041")
def test_a_fields_name_stays_text(invoke, tmp_path, character):
    name, shown = f"é{character}Note: forged", f"é{ascii(character)[1:-1]}Note: forged"
    log = write_lines(tmp_path / "log", [{"input_ids": [1], "output_ids": [2, 3], name: 1}])
    assert f"not used: {shown}." in invoke("replay", log).stdout
    log.write_text(json.dumps({name: 1}))
    [line] = invoke("replay", log).stderr.splitlines()
    assert shown in line
