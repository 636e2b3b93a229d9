"""The commands read what a real, stock vLLM server logs and counts."""

import json

import pytest

from echodraft.drafting.memory_file import read_memory_file
from echodraft.tokenizer import TokenizerSource
from echodraft.tools.ab.workload import read_groups
from echodraft.tools.logs.reader import Reader
from echodraft.tools.logs.turns import Log
from tests.rigs.commands import echodraft, write_lines
from tests.rigs.server import model_path
from tests.rigs.vllm import MODEL_NAME, VLLM, speculate

# It looks like the log that it is written into.
TEXT = "It's \"so\",\nprompt_token_ids: [1], Generated response x: output: 'é', finish_reason: stop"


@pytest.mark.slow
def test_a_servers_log_gives_the_requests_that_it_served(tmp_path, encode):
    logging = "--enable-log-requests", "--enable-log-outputs"
    shared = {"model": MODEL_NAME, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    chat = shared | {"messages": [{"role": "user", "content": TEXT}]}
    schema = {"structured_outputs": {"regex": "[a-z ]{40}"}}
    with VLLM(*logging, env={"VLLM_LOGGING_LEVEL": "DEBUG"}, warm=False) as server:
        answer = server.call("/v1/chat/completions", chat)
        served = [(answer["prompt_token_ids"], answer["choices"][0]["token_ids"])]
        choices = server.complete(
            ["One, two,", TEXT], 3, n=2, temperature=0.7, seed=1, cache_salt="a"
        )
        choices += server.complete("Say", 3, stop=["\n"], **schema)
        served += [(choice["prompt_token_ids"], choice["token_ids"]) for choice in choices]
        server.call("/v1/chat/completions", chat | {"stream": True, "cache_salt": "b"})
        served.append((served[0][0], encode(answer["choices"][0]["message"]["content"])))
        server.call("/v1/responses", {"model": MODEL_NAME, "input": "Hi", "max_output_tokens": 2})
        path = tmp_path / "vllm.log"
        path.write_text(server.log)

        *turns, response = Log(path, TokenizerSource(model_path())).turns()
        assert [(turn.prompt.tolist(), turn.output) for turn in turns] == served
        assert [turn.scope for turn in (*turns, response)] == ["", *"aaaa", "", "b", ""]
        assert len(response.output) == 2
        bodies = [request.body for request in read_groups(Reader([path]), 9, 1)[0].requests]
        assert [body["temperature"] for body in bodies[:6]] == [0, 0.7, 0.7, 0.7, 0.7, 0]
        assert bodies[5].items() >= {"stop": ["\n"], "max_tokens": 3, **schema}.items()

        urls = "--url", server.url, "--url", f"{server.url}/v1"
        done = echodraft("ab", path, *urls, "--limit", 6, "--repeats", 1, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        work = json.loads(done.stdout)["total_work"][server.url]
        assert work["rows"] == work["steps"] == sum(len(output) - 1 for _, output in served[:6])

    file = tmp_path / "memory.safetensors"
    options = "--tokenizer", model_path(), "--include-salted"
    done = echodraft("memory", "build", path, "-o", file, *options)
    assert "8 as vLLM request log" in done.stdout, done.stderr
    kept = [output.tolist() for _, output in read_memory_file(file).preload.requests()]
    assert kept[:-1] == [output for _, output in served]


@pytest.mark.slow
def test_ab_derives_the_rows_of_a_stock_method(tmp_path):
    requests = write_lines(tmp_path / "requests", [{"prompt": "The sea", "ignore_eos": True}])
    with VLLM(*speculate("suffix", num_speculative_tokens=3)) as server:
        urls = "--url", server.url, "--url", f"{server.url}/v1"
        done = echodraft("ab", requests, *urls, "--max-tokens", 12, "--repeats", 1, "--json")
        steps = server.steps()
    assert done.returncode == 0, done.stdout + done.stderr
    work = json.loads(done.stdout)["total_work"][server.url]
    *_, first, second = (index for index, step in enumerate(steps) if step["prefill"])
    rows = [sum(step["tokens"]) for step in steps[first + 1 : second]]
    assert len(rows) - work["steps"] in (0, 1)  # one may run past the end
    assert work["rows"] == sum(rows[: work["steps"]]) == 4 * work["steps"]
