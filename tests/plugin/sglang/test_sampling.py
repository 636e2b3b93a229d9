"""Sampled requests on the CPU rig, where stock NGRAM returns the argmax."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.layers.sampler import top_k_top_p_min_p_filter_sorted_probs_torch
from sglang.srt.speculative import eagle_utils

from echodraft.plugin.sglang.sampling import engine_samples_drafts
from echodraft.verify.sampling import truncate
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


def test_samples_follow_the_model(server):
    assert_samples_follow_the_model(server)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["ECHODRAFT", "ECHODRAFT_SAMPLING"])
def test_the_same_test_fails_without_our_sampling(flag):
    with SGLang(
        *NGRAM, *SHARED, "--speculative-ngram-capacity", 100_000, env={flag: "0"}
    ) as server:
        assert sampling_score(server)[0] > 2 * MAX_SCORE


@pytest.mark.slow
def test_samples_follow_the_model_with_the_stock_drafter():
    arguments = "--speculative-ngram-capacity", 100_000, "--speculative-num-draft-tokens", 5
    with SGLang(*NGRAM, *SHARED, *arguments, env={"ECHODRAFT_DRAFTER": "0"}) as server:
        assert_samples_follow_the_model(server)


def test_requests_without_a_seed_differ(server):
    answers = server.generate([COIN_FLIPS] * 4, 12, {"temperature": 1.5, "ignore_eos": True})
    assert len({tuple(output[1:]) for output in ids(answers)}) == 4


def test_a_seeded_text_depends_on_neither_drafts_nor_neighbours(server, plain):
    alone = server.generate(PROSE, 24, SEEDED)
    from_memory = server.generate(PROSE, 24, SEEDED)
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
def test_a_seeded_text_is_the_same_at_two_token_costs_and_after_retraction():
    retracting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "3"}
    runs = []
    for env in {"ECHODRAFT_TOKEN_COST": "0"}, {"ECHODRAFT_TOKEN_COST": "0.5", **retracting}:
        with SGLang(*NGRAM, *SHARED, env=env) as server:
            runs.append(server.generate([COIN_FLIPS, EDIT, PROSE], 24, SEEDED))
    assert ids(runs[0]) == ids(runs[1])
    free, costly = (sum(a["meta_info"]["spec_num_proposed_drafts"] for a in run) for run in runs)
    assert free > 2 * costly
    assert any(answer["meta_info"]["num_retractions"] for answer in runs[1])


@pytest.mark.parametrize("limit", [{"top_p": 1e-6}, {"min_p": 1}], ids=["top-p", "min-p"])
def test_a_limit_that_leaves_one_token_is_greedy_under_penalties(server, plain, limit):
    penalty = {"frequency_penalty": 0.5}
    answer = server.generate(COUNTING, 16, {**SEEDED, "temperature": 3, **limit, **penalty})
    assert answer["output_ids"] == plain.generate(COUNTING, 16, penalty)["output_ids"]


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


@given(st.integers(0, 1000), st.integers(1, 40), st.floats(0.05, 1), st.floats(0, 0.9))
def test_truncation_equals_sglangs(seed, top_k, top_p, min_p):
    probs = torch.randn(1, 3, 30, generator=torch.Generator().manual_seed(seed)).softmax(dim=-1)
    limits = torch.tensor([top_k]), torch.tensor([top_p]), torch.tensor([min_p])
    ranked, tokens = probs[0].sort(descending=True)
    top_k_top_p_min_p_filter_sorted_probs_torch(ranked, *(x.expand(3) for x in limits), True)
    assert torch.equal(truncate(probs, *limits, keep=top_k)[0].gather(1, tokens), ranked)


@pytest.mark.parametrize(
    ("device", "has_kernel", "left_alone"),
    [
        ("cuda", True, True),
        ("cpu", True, False),
        ("xpu", True, False),
        ("hip", True, False),
        ("npu", False, False),
    ],
)
def test_it_takes_over_only_where_sglang_cannot_sample(
    monkeypatch, configure, device, has_kernel, left_alone
):
    for name in "cpu", "xpu", "hip":
        monkeypatch.setattr(eagle_utils, f"_is_{name}", name == device)
    for kernel in "tree_speculative_sampling_target_only", "top_k_renorm_prob", "top_p_renorm_prob":
        monkeypatch.setattr(eagle_utils, kernel, print if has_kernel else None)
    assert engine_samples_drafts() == left_alone
