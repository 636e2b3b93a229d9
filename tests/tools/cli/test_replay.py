import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.rigs.commands import echodraft, write_lines
from tests.rigs.server import model_path
from tests.texts import CHAT, WORDS, phrases

EXAMPLE = Path(__file__).parents[3] / "examples" / "chats.jsonl"
H100 = "--device", "h100", "--params", "8e9"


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
def test_the_recommended_length_suits_the_traffic_and_the_launch_lines_keep_the_defaults(
    run, output, length
):
    result = report(run([ids(range(500), output)], "--json"))
    assert result["recommended_draft_tokens"] == length
    assert result["launch"]["sglang"].endswith("--speculative-algorithm NGRAM")
    config = json.loads(shlex.split(result["launch"]["vllm"])[-1])
    assert config == {"method": "echodraft"}
    assert any("repeats too little" in note for note in result["notes"]) == (length == 4)


@pytest.mark.parametrize(("options", "cost"), [((), "0.02"), (("--token-cost", 0.3), "0.3")])
def test_the_recommendation_names_its_token_cost_since_the_device_table_has_other_speed_ups(
    run, options, cost
):
    lines = run([CHAT] * 3, *H100, "--concurrency", 1, *options).stdout.splitlines()
    [line] = (line for line in lines if line.startswith("Recommended draft length"))
    assert f"(modelled at token cost {cost}: " in line


def accepted(result):
    return report(result)["results"][0]["draft_tokens_accepted"]


def test_requests_with_no_salt_are_apart_unless_the_flag_is_set(run, monkeypatch):
    twins = [ids([0], range(1, 100))] * 2
    apart = report(run(twins, "--json"))
    assert not apart["share"]
    assert [each["draft_tokens_accepted"] for each in apart["results"]] == [0] * 4
    assert re.search(r"Sharing would add \d\d% at token cost 0.02", " ".join(apart["notes"]))
    assert accepted(run([twin | {"cache_salt": "a"} for twin in twins], "--json")) > 70
    assert accepted(run([twin | {"lora_path": "a"} for twin in twins], "--json")) == 0

    monkeypatch.setenv("ECHODRAFT_SHARE", "1")
    shared = report(run(twins, "--json"))
    assert shared["share"]
    assert shared["results"][1] == shared["with_sharing"] == apart["with_sharing"]
    assert shared["results"][1]["draft_tokens_accepted"] > 70
    assert all(line.startswith("ECHODRAFT_SHARE=1 ") for line in shared["launch"].values())


def test_the_serving_model_follows_the_flag_too(run, monkeypatch):
    arguments = [ids([0], range(1, 200))] * 8, *H100, "--concurrency", "1", "--json"
    [apart] = report(run(*arguments))["serving"]
    monkeypatch.setenv("ECHODRAFT_SHARE", "1")
    [shared] = report(run(*arguments))["serving"]
    assert apart["speedup"]["echodraft"] < 1.05 < 2 < shared["speedup"]["echodraft"]
    assert apart["speedup_with_sharing"] == shared["speedup"]["echodraft"]


def test_requests_that_run_together_cannot_draft_from_each_others_future(run, monkeypatch):
    monkeypatch.setenv("ECHODRAFT_SHARE", "1")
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


def test_the_result_says_who_drafts_across_salts(run):
    records = [ids([0], range(1, 100), cache_salt=salt) for salt in "aab"]
    result = report(run(records, "--json"))
    assert result["requests"] == {"salted": 3, "salts": 2, "with_prediction": 0}
    [note] = (note for note in result["notes"] if "cache_salt" in note)
    assert note.startswith("3 of 3 requests have a cache_salt, with 2 different values")
    assert "other tenants' text" in note
    assert "other tenants" not in run([CHAT]).stdout


PREDICTED = [*range(1, 100)]


@pytest.mark.parametrize(
    "fields",
    [
        {"vllm_xargs": {"echodraft_prediction": PREDICTED}},
        {"custom_params": {"echodraft_prediction": PREDICTED}},
        {"sampling_params": {"custom_params": {"echodraft_prediction": PREDICTED}}},
    ],
)
def test_echodraft_alone_drafts_from_a_prediction(run, fields):
    result = report(run([ids([0], PREDICTED, **fields)], "--json", *H100, "--concurrency", 1))
    assert result["results"][0]["tokens_per_step"] > 8
    assert [rows[0]["tokens_per_step"] for rows in result["stock"].values()] == [1] * 3
    assert result["serving"][0]["speedup"]["echodraft"] > 3
    assert result["requests"]["with_prediction"] == 1


@pytest.mark.parametrize(
    ("fields", "most"),
    [
        ({"vllm_xargs": {"echodraft_max_draft": 0}}, 1),
        ({"sampling_params": {"custom_params": {"echodraft_max_draft": 2}}}, 3),
    ],
)
def test_echodraft_alone_keeps_to_a_requests_limit(run, fields, most):
    copy = ids([*PREDICTED, 0], PREDICTED, **fields)
    result = report(run([copy], "--json", *H100, "--concurrency", 1))
    assert result["results"][0]["tokens_per_step"] == pytest.approx(most, rel=0.1)
    assert result["serving"][0]["speedup"]["echodraft"] == pytest.approx(most, rel=0.15)
    assert min(rows[0]["tokens_per_step"] for rows in result["stock"].values()) > 4


def test_a_chats_prediction_is_for_its_last_answer(run):
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": WORDS}
    record = {"messages": [question, answer]}
    predicted = {"prediction": {"type": "content", "content": WORDS}}
    assert accepted(run([record | predicted], "--json")) > 3 * accepted(run([record], "--json")) + 5
    result = report(run([{"messages": [question, answer] * 3} | predicted], "--json"))
    assert result["requests"]["with_prediction"] == 1
    assert "would refuse, left out: 1." in run([record | {"prediction": {"type": "?"}}]).stdout


def test_a_long_log_is_sampled_unless_all_is_asked_for(run, monkeypatch, tmp_path):
    records = [ids([n], phrases(30, n)) for n in range(100)]
    whole = report(run(records, "--json"))
    assert not whole["sampling"]["sampled"]
    assert "sample" not in run(records).stdout
    monkeypatch.setattr("echodraft.tools.cli.replay._REPLAY_TOKENS", 1000)
    assert report(run(records, "--json", "--all")) == whole
    result = report(run(records, "--json"))
    sampling, [figures, *_] = result["sampling"], result["results"]
    assert (sampling["sampled"], sampling["conversations"], sampling["requests"]) == (
        True,
        100,
        100,
    )
    assert 5 < sampling["requests_replayed"] == figures["requests"] < 40
    moved = result["results"][1]["tokens_per_step"] / whole["results"][1]["tokens_per_step"] - 1
    assert abs(moved) < sampling["relative_error"] < 0.3
    text = run(records).stdout
    for part in "A sample of", f"{figures['requests']} whole conversations of 100", "understates":
        assert part in text

    options = "replay", tmp_path / "log", "--json", "--replay-tokens", 1000
    again = json.loads(echodraft(*options, env={"ECHODRAFT_MEMORY_MB": "1"}).stdout)
    assert (again["results"], again["sampling"]) == (result["results"], sampling)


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
        ([CHAT], ("--max-draft-tokens", "0"), "max_draft_tokens must be"),
        ([CHAT], ("--concurrency", "0"), "whole numbers from 1 up"),
        ([CHAT], ("--concurrency", "1,,8", *H100), "whole numbers from 1 up"),
        ([CHAT], ("--concurrency", "1,8"), "needs --device"),
        ([CHAT], ("--concurrency", "1,5000", *H100), "up to 1024 clients"),
        ([CHAT], ("--all", "--replay-tokens", 5), "not both"),
        ([CHAT], ("--params", "8e9"), "need --device"),
        ([CHAT], ("--device", "h1000"), "takes one of a10, "),
        ([CHAT], ("--device", "x" * 300), "takes one of a10, "),
        ([CHAT], ("--device", "."), "as a report of the GPU check"),
        ([CHAT], ("--device", "h100"), "Give its size with --params"),
        ([CHAT], ("--device", "h100", "--params", "8"), "such as 8e9"),
        ([CHAT], ("--device", "h100", "--params", "nan"), "such as 8e9"),
        ([CHAT], ("--model-config", ".", *H100), "not with both"),
        ([CHAT], ("--device", "h100", "--params", "70e9", "--cards", 1), "raise --cards"),
        ([CHAT], ("--kv-bytes", "-1", *H100), "--kv-bytes must be"),
        ([CHAT], ("--host-wait-ms", "nan", *H100), "--host-wait-ms must be"),
        (
            [CHAT],
            ("--engine", "vllm", "--shape", "tree", "--max-draft-tokens", 8, *H100),
            "outside 17 to 63 rules out trees",
        ),
        ([CHAT], ("--device", "910b", "--params", "8e9", "--engine", "vllm"), "runs in SGLang"),
        ([ids([1], [2])], H100, "one token long"),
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


COPY_AND_PROSE = [ids(range(200), range(60)), ids(range(300, 320), range(400, 460))]
METHODS = ["echodraft", "SGLang NGRAM", "vLLM ngram", "vLLM suffix"]


def test_a_device_and_a_list_of_loads(run, tmp_path):
    plot = tmp_path / "gain.svg"
    result = report(run(COPY_AND_PROSE, *H100, "--concurrency", "1,96", "--json", "--plot", plot))
    assert result["results"] == report(run(COPY_AND_PROSE, "--json"))["results"]
    assumed = {"engine": "vllm", "lengths": "device", "max_draft_tokens": 63, "params": 8e9}
    assert result["assumed"].items() >= assumed.items()
    alone, busy = result["serving"]
    assert (alone["concurrency"], busy["concurrency"]) == (1, 96)
    for load in alone, busy:
        assert [*load["speedup"]] == METHODS
        rates = load["tokens_per_second"]
        assert load["speedup"]["echodraft"] == rates["echodraft"] / rates["plain"] > 1.2
        clients = rates["plain"] * load["tpot_ms"]["plain"] / 1e3
        assert clients == pytest.approx(load["concurrency"], rel=0.03)
    assert alone["setting"]["vLLM ngram"]["draft_tokens"] > 8
    assert busy["setting"]["vLLM ngram"]["draft_tokens"] < 4
    assert busy["setting"]["vLLM suffix"]["adaptive_verification"]
    assert any("cannot draft from each other" in note for note in result["notes"])
    for text in "TPOT", "A model, not a timing", *METHODS:
        assert text in plot.read_text()


def test_the_report_says_what_it_assumed_and_follows_the_options(run):
    options = "--concurrency", 48, "--max-draft-tokens", 4, *H100
    speedups = {}
    for lengths, words in {"fixed": "verified in full", "device": "set on the device"}.items():
        [load] = report(run(COPY_AND_PROSE, *options, "--lengths", lengths, "--json"))["serving"]
        assert max(each["draft_tokens"] for each in load["setting"].values()) == 4
        speedups[lengths] = load["speedup"]["echodraft"]
        text = " ".join(run(COPY_AND_PROSE, *options, "--lengths", lengths).stdout.split())
        for part in f"{speedups[lengths]:.2f}x", words, "not a timing", "echodraft 0.30 ms":
            assert part in text
    assert speedups["device"] > speedups["fixed"]


def test_the_model_is_sized_by_the_config_beside_its_tokenizer(run, tokenizer):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    tokenizer.with_name("config.json").write_text(
        json.dumps({"model_type": "llama"} | sizes | heads)
    )
    result = report(run(COPY_AND_PROSE, "--device", "H100", "--concurrency", 1, "--json"))
    assert result["assumed"]["params"] == pytest.approx(70.55e9, rel=0.001)
    assert result["assumed"]["cards"] == 4
    assert all("--tensor-parallel-size 4" in line for line in result["launch"].values())


def test_a_load_that_the_kv_cache_cannot_hold_runs_in_part(run):
    result = report(run(COPY_AND_PROSE, *H100, "--kv-bytes", 1e8, "--concurrency", 64, "--json"))
    assert result["serving"][0]["running"] == 4
    assert any("holds about 4 of 64 requests" in note for note in result["notes"])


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
