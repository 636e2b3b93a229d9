import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.rigs.commands import echodraft, write_lines
from tests.rigs.server import model_path
from tests.texts import CHAT, phrases

EXAMPLE = Path(__file__).parents[2] / "examples" / "chats.jsonl"


@pytest.fixture
def run(tmp_path, invoke, tokenizer):
    def run(records, *options):
        log = write_lines(tmp_path / "log", records)
        return invoke("replay", log, "--tokenizer", tokenizer, *options)

    return run


def report(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def ids(prompt, output, **fields):
    return {"prompt_token_ids": [*prompt], "output_token_ids": [*output], **fields}


def test_the_example_from_log_to_launch_line(tmp_path):
    plot = tmp_path / "gain.svg"
    done = echodraft("replay", EXAMPLE, "--tokenizer", model_path(), "--plot", plot)
    assert (done.returncode, done.stderr) == (0, "")
    for text in "11 requests", "SGLang NGRAM", "vLLM suffix", "Wasted", "Recommended draft length":
        assert text in done.stdout
    assert f"vllm serve {model_path()} --speculative-config" in done.stdout
    assert "<svg" in plot.read_text()
    assert "vLLM suffix" in plot.read_text()


def test_the_figures_add_up(run):
    result = report(run([CHAT] * 3, "--json"))
    for rows in result["results"], *result["stock"].values():
        assert [row["token_cost"] for row in rows] == [0, 0.02, 0.1, 0.3]
        for row in rows:
            assert (row["requests"], row["tokens"]) == (3, 3 * 14)
            assert row["tokens_per_step"] == row["tokens"] / row["steps"] > 2
            verified = row["draft_tokens_verified"]
            time = row["steps"] + row["token_cost"] * verified
            assert row["modelled_speedup"] == row["tokens"] / time
            assert row["wasted_share"] == pytest.approx(1 - row["draft_tokens_accepted"] / verified)
    free, *_, saturated = result["results"]
    assert free["draft_tokens_verified"] > saturated["draft_tokens_verified"]


def test_the_table_has_the_same_figures(run):
    options = "--token-cost", "0.05", "--shape", "tree", "--max-draft-tokens", "3"
    [row] = report(run([CHAT] * 3, "--json", *options))["results"]
    table = run([CHAT] * 3, *options).stdout
    assert row["draft_tokens_verified"] <= 3 * row["steps"]
    assert "trees of up to 3" in " ".join(table.split())
    assert f"{row['tokens_per_step']:.2f}" in table
    assert f"{row['modelled_speedup']:.2f}x" in table


@pytest.mark.parametrize(("output", "length"), [(range(500), 15), (range(500, 1000), 4)])
def test_the_recommended_length_suits_the_traffic_and_is_in_the_launch_lines(run, output, length):
    result = report(run([ids(range(500), output)], "--json"))
    assert result["recommended_draft_tokens"] == length
    assert result["launch"]["sglang"].endswith(f"--speculative-num-draft-tokens {length + 1}")
    config = json.loads(shlex.split(result["launch"]["vllm"])[-1])
    assert config == {"method": "echodraft", "num_speculative_tokens": length}
    assert any("repeats too little" in note for note in result["notes"]) == (length == 4)


def accepted(result):
    return report(result)["results"][0]["draft_tokens_accepted"]


def test_requests_that_run_together_cannot_draft_from_each_others_future(run):
    twins = [ids([0], range(1, 100))] * 2
    assert accepted(run(twins, "--json")) > 70
    assert accepted(run(twins, "--json", "--concurrency", 2)) == 0


def test_a_later_turn_does_not_give_away_the_answer_that_it_holds(run):
    first = ids([0], range(1, 100))
    turns = [first, ids(range(101), [101]), ids(range(103), range(200, 210))]
    result = report(run(turns, "--json", "--concurrency", 3))
    [stock, *_] = result["stock"]["SGLang NGRAM"]  # which drafts from other requests' prompts
    assert (stock["requests"], stock["tokens"], stock["draft_tokens_accepted"]) == (3, 107, 0)


def test_cache_salts_keep_requests_apart(run):
    assert accepted(run([ids([0], range(1, 100), cache_salt=s) for s in "ab"], "--json")) == 0


def test_token_ids_need_no_tokenizer(tmp_path, invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = report(invoke("replay", write_lines(tmp_path / "log", [ids([1], [2, 3])]), "--json"))
    assert result["results"][0]["tokens"] == 1


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([], (), 'no "assistant" message'),
        ([ids([1], [2])], (), "one token long"),
        ([CHAT, {"text": "hi"}], (), 'line 2: expected "messages"'),
        ([CHAT], ("--token-cost", "-1"), "token_cost"),
        ([CHAT], ("--tokenizer", "."), "cannot load the tokenizer"),
        ([CHAT], ("--tokenizer", ".", "--skip-bad"), "error: cannot load the tokenizer"),
        ([CHAT], ("--tokenizer", "./absent"), "it does not exist"),
        ([CHAT], ("--max-record-mb", "0.0001"), "line 1: the record is over"),
        ([CHAT], ("--chat-template", "absent"), "cannot read the chat template"),
        ([CHAT], ("--plot", "gain.txt"), "ends in .png"),
        ([CHAT], ("--plot", "absent/gain.png"), "there is no folder absent"),
        ([CHAT], ("--memory", "absent"), "cannot read absent"),
    ],
)
def test_bad_input_is_named(run, records, options, cause):
    result = run(records, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_bad_records_can_be_skipped_and_are_counted(run):
    result = report(run([CHAT, {"text": "hi"}, CHAT], "--skip-bad", "--json"))
    assert result["results"][0]["requests"] == 2
    assert "Bad records skipped: 1." in result["notes"]
    assert any("line 2" in note for note in result["notes"])


def test_memory_stays_flat_on_a_log_ten_times_as_long(tmp_path, invoke):
    import tracemalloc

    def peak(count):
        texts = (phrases(60, seed) for seed in range(count))
        log = write_lines(tmp_path / "log", [ids(text * 50, text[:8]) for text in texts])
        tracemalloc.start()
        report(invoke("replay", log, "--json"))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # loads what is loaded once
    assert peak(300) - peak(30) < 500_000  # the longer log has 4 MB more


@pytest.mark.parametrize("command", ["replay", "doctor", "ab", "memory build", "memory info"])
def test_every_command_has_examples_and_json(invoke, command):
    text = invoke(*command.split(), "--help").stdout
    assert f"echodraft {command}" in text.partition("Examples:")[2]
    assert "--json" in text
    assert "Exit codes" in text
