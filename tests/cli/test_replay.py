import gzip
import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from echodraft.cli import app
from echodraft.replay.trace import read_turns

WORDS = "the quick brown fox jumps over a lazy dog and naps till dusk café"
CHAT = {"messages": [{"role": "user", "content": WORDS}, {"role": "assistant", "content": WORDS}]}
LOG = (json.dumps(CHAT, ensure_ascii=False) + "\n") * 3


@pytest.fixture
def run(tmp_path):
    vocab = {word: index for index, word in enumerate(["?", *WORDS.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def run(content, *options):
        if content is not None:
            (tmp_path / "log").write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        arguments = ["replay", str(tmp_path / "log"), "--tokenizer", str(tmp_path), *options]
        return CliRunner().invoke(app, arguments)

    return run


def test_the_figures_add_up(run):
    results = json.loads(run(LOG, "--json").stdout)["results"]
    assert [row["token_cost"] for row in results] == [0, 0.02, 0.1, 0.3]
    for row in results:
        assert (row["requests"], row["tokens"]) == (3, 3 * 14)
        assert row["tokens_per_step"] == row["tokens"] / row["steps"] > 2
        time = row["steps"] + row["token_cost"] * row["draft_tokens_verified"]
        assert row["modelled_speedup"] == row["tokens"] / time
    assert results[0]["draft_tokens_verified"] > results[-1]["draft_tokens_verified"]


def test_the_table_has_the_same_figures(run):
    options = "--token-cost", "0.05", "--shape", "tree", "--max-draft-tokens", "3"
    [row] = json.loads(run(LOG, "--json", *options).stdout)["results"]
    table = run(LOG, *options).stdout
    assert row["draft_tokens_verified"] <= 3 * row["steps"]
    for text in (
        "trees of up to 3",
        f"{row['tokens_per_step']:.2f}",
        f"{row['modelled_speedup']:.2f}x",
    ):
        assert text in table


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(LOG.encode()),
        LOG.encode("utf-8-sig"),
        LOG.encode("utf-16"),
        gzip.compress(LOG.encode("utf-16")),
        LOG.replace("\n", "\r\n\r\n").encode(),
        LOG.rstrip().encode(),
    ],
    ids=["gzip", "BOM", "UTF-16", "gzipped UTF-16", "CRLF and blank lines", "no last newline"],
)
def test_the_way_a_file_was_saved_does_not_matter(run, content):
    assert run(content, "--json").stdout == run(LOG, "--json").stdout != ""


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, (), "does not exist"),
        ("", (), 'no "assistant" message'),
        (LOG + "{oops\n", (), "line 4: expected one JSON object a line"),
        ('\n{"text": "hi"}', (), 'line 2: expected an object with a "messages" list'),
        ('{"messages": [{"content": "hi"}]}', (), 'no "role"'),
        ('{"messages": [{"role": "user", "content": 5}]}', (), '"content" must be'),
        ('{"messages": [{"role": "user", "tool_calls": [{}]}]}', (), "a tool call needs"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', (), "surrogates"),
        (LOG.encode("latin-1"), (), "not UTF-8"),
        (gzip.compress(LOG.encode())[:-20], (), "cannot read"),
        (LOG, ("--token-cost", "-1"), "token_cost"),
        (LOG, ("--tokenizer", "."), "cannot load the tokenizer"),
    ],
)
def test_bad_input_is_named(run, content, options, cause):
    result = run(content, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_each_assistant_turn_is_a_request(tmp_path):
    call = {"function": {"name": "look", "arguments": {"at": 1}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "Done"},
    ]
    (tmp_path / "log").write_text(json.dumps({"messages": messages}))
    first, second = read_turns(tmp_path / "log", lambda text: list(text.encode()))
    prompt = b"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    output = b'<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call><|im_end|>'
    assert (bytes(first.prompt.tolist()), bytes(first.output)) == (prompt, output)
    assert bytes(second.prompt.tolist()) == prompt + output + b"\n<|im_start|>assistant\n"
