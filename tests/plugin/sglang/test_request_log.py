"""The commands read what a real SGLang server logs."""

import json

import pytest

from echodraft.tokenizer import TokenizerSource
from echodraft.tools.logs.report import LogError
from echodraft.tools.logs.turns import Log
from tests.rigs.commands import echodraft
from tests.rigs.server import model_path
from tests.rigs.sglang import NGRAM, SGLang

TEXT = "It's \"so\",\n[2025-01-01 00:00:00] Finish: obj=X(text='é'), out={}"
LONG = " " * 2100 + "Count: one, two,"  # in characters, and not in tokens


@pytest.mark.slow
def test_a_servers_log_gives_the_requests_that_it_served(tmp_path, encode):
    def read(path):
        turns = Log(path, TokenizerSource(model_path())).turns()
        return [(turn.prompt.tolist(), turn.output, turn.scope) for turn in turns]

    chat = {"model": "m", "messages": [{"role": "user", "content": TEXT}], "max_tokens": 4}
    chat |= {"temperature": 0, "return_prompt_token_ids": True, "return_token_ids": True}
    served, path, cut = [], tmp_path / "sglang.log", tmp_path / "cut.log"
    stock = "--speculative-num-draft-tokens", 4
    with SGLang("--log-requests", *NGRAM, *stock, env={"ECHODRAFT": "0"}) as server:
        for form in "text", "json":
            server.call("/configure_logging", {"log_requests_format": form})
            [choice] = server.call("/v1/chat/completions", chat | {"cache_salt": "a"})["choices"]
            served.append((choice["prompt_token_ids"], choice["response_token_ids"], "a"))
            served.append((encode(TEXT), server.generate(TEXT, 3)["output_ids"], ""))
            *_, last = server.stream(encode(LONG), 3)
            served.append((encode(LONG), last["output_ids"], ""))
        path.write_text(server.log)
        assert read(path) == served

        urls = "--url", server.url, "--url", f"{server.url}/v1"
        done = echodraft("ab", path, *urls, "--limit", 2, "--repeats", 1, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        work = json.loads(done.stdout)["total_work"][server.url]
        assert work["rows"] == 4 * work["steps"] > 0
        assert work["rows_leave_out"] == ["graph padding"]

        for form in "text", "json":
            server.call("/configure_logging", {"log_requests_format": form})
            before = len(server.log)
            server.generate(LONG, 2)
            cut.write_text(server.log[before:])
            with pytest.raises(LogError, match=r"left out the middle.*--log-requests-level 3"):
                read(cut)

    done = echodraft("memory", "build", path, "-o", tmp_path / "m", "--tokenizer", model_path())
    assert "as SGLang request log" in done.stdout, done.stderr
