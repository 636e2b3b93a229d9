"""Sampled requests on the CPU rig, where stock NGRAM returns the argmax."""

import json

import pytest

from tests.plugin.sglang.prompts import (
    COUNTING,
    EDIT,
    LIST,
    PROSE,
    SCHEMA,
    SHARED,
    TOKENS,
    assert_samples_follow_the_model,
    ids,
    reference,
    sampling_score,
)
from tests.rigs.sampling import COIN_FLIPS, MAX_SCORE
from tests.rigs.sglang import NGRAM, SGLang

SEEDED = {"temperature": 0.8, "sampling_seed": 7, "ignore_eos": True}


def ngram(*arguments, env):
    return SGLang(*NGRAM, *SHARED, *arguments, env=env)


@pytest.mark.slow
def test_samples_follow_the_model(server):
    assert_samples_follow_the_model(server)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["ECHODRAFT", "ECHODRAFT_SAMPLING"])
def test_the_same_test_fails_without_our_sampling(flag):
    with ngram("--speculative-ngram-capacity", 100_000, env={flag: "0"}) as server:
        assert sampling_score(server)[0] > 2 * MAX_SCORE


@pytest.mark.slow
def test_samples_follow_the_model_with_the_stock_drafter(plain):
    arguments = "--speculative-ngram-capacity", 100_000, "--speculative-num-draft-tokens", 5
    with ngram(*arguments, env={"ECHODRAFT_DRAFTER": "0"}) as server:
        assert_samples_follow_the_model(server)
        answer, expected = (each.generate(COIN_FLIPS, 24, SEEDED) for each in (server, plain))
    assert answer["output_ids"] == expected["output_ids"]


def test_requests_without_a_seed_differ(server):
    answers = server.generate([COIN_FLIPS] * 4, 12, {"temperature": 1.5, "ignore_eos": True})
    assert len({tuple(output[1:]) for output in ids(answers)}) == 4


@pytest.mark.slow
def test_a_seed_gives_plain_decodings_text_whatever_the_drafts_and_the_neighbours(server, plain):
    alone = server.generate(PROSE, 24, SEEDED, cache_salt="seeds")
    assert alone["output_ids"] == plain.generate(PROSE, 24, SEEDED)["output_ids"]
    from_memory = server.generate(PROSE, 24, SEEDED, cache_salt="seeds")
    assert from_memory["output_ids"] == alone["output_ids"] != reference(plain)[1][:24]
    assert from_memory["meta_info"]["spec_verify_ct"] < alone["meta_info"]["spec_verify_ct"]
    params = [
        {"temperature": 0},
        SEEDED,
        {"temperature": 1, "top_p": 0.9},
        {**SEEDED, "sampling_seed": 8},
    ]
    body = {
        "text": [EDIT, PROSE, COUNTING, PROSE],
        "sampling_params": [{**each, "max_new_tokens": 24} for each in params],
    }
    greedy, in_company, _, other_seed = ids(server.call("/generate", body))
    assert in_company == alone["output_ids"] != other_seed
    assert greedy == reference(plain)[0][:24]


@pytest.mark.slow
def test_a_seeded_text_is_the_same_at_two_token_costs_and_after_retraction(plain):
    retracting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "3"}
    runs = []
    for env in {"ECHODRAFT_TOKEN_COST": "0"}, {"ECHODRAFT_TOKEN_COST": "0.5", **retracting}:
        with ngram(env=env) as server:
            runs.append(server.generate([COIN_FLIPS, EDIT, PROSE], 24, SEEDED))
    assert (
        ids(runs[0]) == ids(runs[1]) == ids(plain.generate([COIN_FLIPS, EDIT, PROSE], 24, SEEDED))
    )
    free, costly = (sum(a["meta_info"]["spec_num_proposed_drafts"] for a in run) for run in runs)
    assert free > 2 * costly
    assert any(answer["meta_info"]["num_retractions"] for answer in runs[1])


@pytest.mark.parametrize("limit", [{"top_p": 1e-6}, {"min_p": 1}], ids=["top-p", "min-p"])
def test_a_limit_that_leaves_one_token_is_greedy_under_penalties(server, plain, limit):
    penalty = {"frequency_penalty": 0.5}
    answer = server.generate(COUNTING, 16, {**SEEDED, "temperature": 3, **limit, **penalty})
    assert answer["output_ids"] == plain.generate(COUNTING, 16, penalty)["output_ids"]


@pytest.mark.slow
def test_sampled_json_keeps_to_its_schema(server):
    answers = server.generate(
        [LIST] * 3, TOKENS, {"temperature": 1.2, "sampling_seed": 1, "json_schema": SCHEMA}
    )
    assert all(set(json.loads(answer["text"])) == {"name", "active"} for answer in answers)


def test_seeded_logprobs_are_those_of_the_real_logits(server, plain, encode):
    fields = {"return_logprob": True}
    answer = server.generate(COIN_FLIPS, 8, {**SEEDED, "temperature": 1}, **fields)
    scored = plain.generate(
        encode(COIN_FLIPS) + answer["output_ids"], 0, logprob_start_len=0, **fields
    )
    expected = [entry[0] for entry in scored["meta_info"]["input_token_logprobs"][-8:]]
    got = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
    assert got == pytest.approx(expected, abs=2e-3)
