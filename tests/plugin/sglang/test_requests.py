"""No request can stop or stall the server, whichever front end it came through."""

import asyncio
import threading
from array import array
from functools import partial
from types import SimpleNamespace

import pytest
from sglang.srt.managers.io_struct import GenerateReqInput

from echodraft.plugin.prediction import KEY
from echodraft.plugin.sglang.features import predictions
from echodraft.plugin.sglang.features.scoring import refuse_scoring_with_a_head
from tests.plugin.sglang import joint
from tests.plugin.sglang.drafting import on_rig, start
from tests.rigs.request_fuzz import Route, fuzz, openai_routes
from tests.rigs.responses import assert_same, differences
from tests.rigs.tiny_language import prompt_ids

GREEDY = {"temperature": 0, "max_new_tokens": 3}
TWO_PROMPTS = {"text": [" red fox,", " old goat"]}


def in_sampling_params(value):
    return {"sampling_params": GREEDY | {"custom_params": {KEY: value}}}


ROUTES = [
    *openai_routes({"model": "any", "temperature": 0}, "custom_params"),
    Route(
        "/generate",
        {"text": " red fox,", "sampling_params": GREEDY},
        in_sampling_params,
        batches=({}, TWO_PROMPTS),
    ),
    Route(
        "/generate",
        TWO_PROMPTS | {"sampling_params": [GREEDY, GREEDY]},
        lambda value: {"sampling_params": [GREEDY, in_sampling_params(value)["sampling_params"]]},
    ),
]


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: f"{route.path} {route.field}")
def test_any_prediction_gets_plain_decodings_text_or_a_400(shared_server, plain, route):
    fuzz(shared_server, plain, route, count=20)


def test_a_text_is_tokenized_once_for_a_batch_and_off_the_event_loop():
    threads = []

    def encode(text, add_special_tokens):
        threads.append(threading.current_thread())
        return [*text.encode()]

    async def echo_parameters(_manager, request):
        yield request.sampling_params

    async def send(request):
        model = SimpleNamespace(token_id_vocab_size=256, context_len=3)
        manager = SimpleNamespace(tokenizer=SimpleNamespace(encode=encode), model_config=model)
        return await anext(predictions.generate_request(echo_parameters, manager, request))

    given = {"n": 4, "custom_params": {KEY: "abcd", "other": 1}}
    sent = asyncio.run(send(SimpleNamespace(text=["one", "two"], sampling_params=given)))
    assert sent == {"n": 4, "custom_params": {KEY: [*b"abc"], "other": 1}}
    assert given["custom_params"][KEY] == "abcd"
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


def test_a_request_for_no_tokens_gets_plain_decodings_logprobs(server, plain):
    prompt = {"text": "Rivers shape the land by", "return_logprob": True}
    nothing = prompt | {"sampling_params": {"max_new_tokens": 0, "temperature": 0.5}}
    scoring = {"query": "Rivers:", "items": [" wide, deep,"], "label_token_ids": [5, 9]}
    requests = [
        ("/generate", nothing),
        ("/generate", nothing | {"top_logprobs_num": 2, "logprob_start_len": 0}),
        ("/generate", nothing | {"token_ids_logprob": [5, 9]}),
        ("/v1/score", scoring),
    ]

    def answers(server):
        for path, body in requests:
            answer = server.call(path, body)
            logprobs = {k: v for k, v in answer.get("meta_info", {}).items() if "logprobs" in k}
            yield logprobs | {"ids": answer.get("output_ids"), "scores": answer.get("scores")}

    expected = list(answers(plain))
    assert expected[0]["output_token_logprobs"] == []
    assert_same(requests, list(answers(server)), expected)


PROMPT = prompt_ids(30, seed=0)


def score_at_positions(start_engine):
    engine = start_engine()
    fields = {"return_logprob": True, "token_ids_logprob": [5], "token_indices_to_pool": [3, 7]}
    request = engine.request(PROMPT, 0, **fields)
    request.logprob_start_len = 0
    _, text = engine.serve([request], {1: engine.request(PROMPT, 8)})
    return request.logprob.input_token_ids_logprobs_val, text


@pytest.mark.slow
def test_a_prompt_is_scored_at_the_positions_that_were_asked_for(tiny_model, head):
    plain = on_rig(score_at_positions, partial(start, tiny_model, speculate=False), drafter=None)
    ours = on_rig(score_at_positions, partial(start, tiny_model), drafter="host")
    assert len(plain[0]) == 2
    assert not list(differences(list(ours), list(plain)))
    # The Python front end refuses such a request to a head. From any other it does no harm.
    assert joint.with_head(score_at_positions, partial(joint.start, head("EAGLE")))[1] == plain[1]


def test_scoring_at_positions_is_refused_only_with_a_head(configure, monkeypatch):
    def check(**fields):
        request = GenerateReqInput(input_ids=PROMPT, **fields)
        refuse_scoring_with_a_head(lambda *_: None, None, request, PROMPT)

    monkeypatch.setenv("ECHODRAFT_JOINT", "1")
    check(token_indices_to_pool=[3])
    configure(speculative_algorithm="EAGLE")
    check()
    for field in "token_indices_to_pool", "multi_item_delimiter_indices":
        with pytest.raises(ValueError, match=f"{field}.*not supported with a draft head"):
            check(**{field: [3]})


UNCHECKED = [
    *(
        {KEY: ids}
        for ids in ([5, 2**63], [2**64], [2**31], [10**6] * 9, [-1], [True], [1.5], [[1]])
    ),
    *({KEY: value} for value in ("text", b"\0\0\0\0", 7, None, {"a": 1}, [1] * 40_000)),
    *("text", [KEY], 7),
]


def serve_unchecked(model):
    """Requests as a front end that checks nothing would send them. Returns their outputs."""
    engine = start(model)
    requests = [engine.request(PROMPT, 12, {"custom_params": each}) for each in UNCHECKED]
    # With --allow-auto-truncate the scheduler cuts a prompt, and keeps the whole of it too.
    requests.append(engine.request(PROMPT, 12, origin_input_ids_unpadded=array("q", PROMPT * 40)))
    return engine.serve([engine.request(PROMPT, 12), *requests])


@pytest.mark.parametrize("drafter", ["host", "triton"])
def test_the_scheduler_serves_what_no_front_end_checked(tiny_model, drafter):
    ordinary, *others = on_rig(serve_unchecked, tiny_model, drafter=drafter)
    assert others == [ordinary] * (len(UNCHECKED) + 1)


def serve_under_one_id(model):
    """Returns the steps of a request whose text is new to it: beside a stranger who writes the
    same, under another id and then under its own."""
    engine, steps = start(model, overlap=False), []
    noise = {"temperature": 50, "sampling_seed": 1}
    [text] = engine.serve([engine.request(PROMPT, 40, noise, cache_salt="first")])
    for rid in "stranger", "shared":
        predicted = noise | {"custom_params": {KEY: text}}
        request = engine.request(PROMPT, 40, noise, cache_salt=f"beside {rid}")
        stranger = engine.request(PROMPT, 40, predicted, cache_salt=rid)
        request.rid, stranger.rid = "shared", rid
        assert engine.serve([request, stranger]) == [text, text]
        steps.append(request.spec_verify_ct)
    return steps


def test_two_requests_with_one_id_do_not_draft_from_each_other(tiny_model):
    apart, together = on_rig(serve_under_one_id, tiny_model, drafter="host")
    assert min(apart, together) > 35
