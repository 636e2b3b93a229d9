"""The turns of a session against plain decoding's, wherever in an accepted run a turn ends."""

import functools
from array import array
from unittest import mock

import pytest

from echodraft.plugin.prediction import KEY
from tests.plugin.sglang import joint
from tests.plugin.sglang.drafting import on_rig, start
from tests.rigs.models import save_tiny_model
from tests.rigs.responses import differences
from tests.rigs.sglang_scheduler import forked
from tests.rigs.tiny_language import STORY, encode, token_id

WITH_TEXT = {"skip_tokenizer_init": False}
# How the first turn of each session ends. The story goes on " red fox, blue owl and green frog".
ENDINGS = [
    *({"max_new_tokens": length} for length in (0, 1, 2, 3, 7)),
    *({"stop_token_ids": [token_id(word)]} for word in (" fox", " owl", " frog")),
    {"stop": [" and"]},
    {"stop": ["een fr"]},
]


def take_turn(engine, session, ids, sampling, after):
    from sglang.srt.managers.io_struct import SessionParams, TokenizedGenerateReqInput

    request = TokenizedGenerateReqInput(
        rid=f"{session.session_id} {after and after.rid}",
        input_text=None,
        input_ids=array("q", ids),
        input_embeds=None,
        mm_inputs=None,
        token_type_ids=None,
        sampling_params=engine.request(ids, 20, sampling).sampling_params,
        return_logprob=True,
        logprob_start_len=-1,
        top_logprobs_num=3,
        token_ids_logprob=None,
        stream=False,
        session_params=SessionParams(id=session.session_id, rid=after and after.rid),
    )
    with mock.patch.object(type(engine.scheduler), "_add_request_to_queue") as enqueue:
        engine.scheduler.handle_generate_request(request)
    [turn] = enqueue.call_args.args
    engine.serve([turn])
    return turn


def converse(start_engine, **fields):
    """For each session and turn: the tokens, their logprobs and why they end. Then the number of
    turns that accepted a draft token."""
    from sglang.srt.managers.io_struct import OpenSessionReqInput

    engine, found, drafted = start_engine(**WITH_TEXT | fields), [], 0
    sessions = engine.scheduler.session_controller
    for streaming in True, False:
        for number, ending in enumerate(ENDINGS):
            name = f"{streaming} {number}"
            sessions.open(
                OpenSessionReqInput(capacity_of_str_len=0, session_id=name, streaming=streaming)
            )
            turn, prompt = None, encode(f"{number}{STORY}")
            sampling = ending | {"ignore_eos": False, "custom_params": {KEY: encode(STORY)}}
            for ids in prompt, encode(" one cat"), encode(" old"):
                turn = take_turn(engine, sessions.get(name), ids, sampling, turn)
                tokens = list(turn.output_ids_through_stop)
                logprobs = turn.logprob.output_top_logprobs_val[: max(len(tokens), 1)]
                chosen = turn.logprob.output_token_logprobs_val[: max(len(tokens), 1)]
                found.append([tokens, chosen, logprobs, turn.finished_reason.to_json()])
                drafted += turn.spec_num_correct_drafts > 0
            sessions._close(name)
    return found, drafted


@pytest.fixture(scope="module")
def decode_plainly():
    @functools.cache
    def run(model):
        plain = functools.partial(start, model, speculate=False, overlap=False)
        return on_rig(converse, plain, drafter=None)[0]

    return run


def assert_same_turns(served, expected):
    turns, with_accepted_drafts = served
    assert "\n".join(differences(turns, expected)) == ""
    assert {turn[-1]["type"] for turn in turns} == {"length", "stop"}
    assert with_accepted_drafts > len(ENDINGS)


@pytest.mark.parametrize(
    ("drafter", "overlap", "fields"),
    [
        ("host", False, {}),
        pytest.param("triton", True, {}, marks=pytest.mark.slow),
        pytest.param("host", True, {"page_size": 4}, marks=pytest.mark.slow),
    ],
)
def test_under_ngram(tiny_model, decode_plainly, drafter, overlap, fields):
    ours = functools.partial(start, tiny_model, overlap=overlap, **fields)
    assert_same_turns(on_rig(converse, ours, drafter=drafter), decode_plainly(tiny_model))


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_joint_drafting(tiny_model, head, decode_plainly, overlap):
    ours = functools.partial(joint.start, head("EAGLE"), disable_overlap_schedule=not overlap)
    assert_same_turns(joint.with_head(converse, ours), decode_plainly(tiny_model))


@pytest.mark.slow
def test_on_a_recurrent_hybrid(tmp_path):
    model = save_tiny_model(tmp_path, "short-conv")
    env = {"SGLANG_MAMBA_CONV_DTYPE": "float32", "ECHODRAFT_TOKEN_COST": "0.03"}
    rig = "attention", "seeds", "recurrent", "conv_kernels", "fast_interpreter"
    plain, ours = (
        forked(converse, functools.partial(start, model, speculate, False), env=env, features=rig)
        for speculate in (False, True)
    )
    assert_same_turns(ours, plain[0])
