"""Runs of tokens against single ones, on SGLang's own request and detokenizer, in this process."""

from array import array
from inspect import unwrap
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sglang.srt.managers.incremental_detokenize import DetokenizeState
from sglang.srt.managers.req import Req
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams
from transformers import AutoTokenizer

from echodraft.plugin.sglang.fixes.earliest_stop import stop_at_the_earliest
from echodraft.plugin.sglang.fixes.streamed_text_twice import detokenize_step
from tests.rigs.tiny_language import END, STORY, VOCABULARY, encode, save_tokenizer, token_id

STOCK_UPDATE, STOCK_STEP = unwrap(Req.update_finish_state), unwrap(DetokenizeState.step)
TOKENS = encode(f"{STORY}{END} one")
RUN_LENGTHS = st.lists(st.integers(1, 12), min_size=len(TOKENS), max_size=len(TOKENS))
STRINGS = " frog", " owl", "og; o", "\N{FOX FACE}", "home", "cat!"
PARAMS = st.fixed_dictionaries(
    {
        "stop": st.lists(st.sampled_from(STRINGS), max_size=3),
        "stop_regex": st.lists(st.sampled_from(["goat$", "gr.en f", "^ far", "e.*x"]), max_size=2),
        "stop_token_ids": st.lists(st.sampled_from(TOKENS), max_size=2),
        "max_new_tokens": st.integers(1, len(TOKENS)),
        "ignore_eos": st.booleans(),
    }
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.additional_stop_token_ids = None
    with get_context().override_server_args(speculative_algorithm="NGRAM"):
        yield tokenizer


def ending(tokenizer, params, run_lengths, update, grammar_ends=None):
    """What a request that is given TOKENS in such runs sends, and why it ends there."""
    params = SamplingParams(**params)
    params.normalize(tokenizer)
    req = Req("id", "", array("q", [1]), params, vocab_size=len(VOCABULARY))
    req.tokenizer, given = tokenizer, 0
    if grammar_ends:
        req.grammar = SimpleNamespace(is_terminated=lambda: given == grammar_ends)
    for length in run_lengths:
        run = TOKENS[:grammar_ends][given : given + length]
        req.output_ids.extend(run)
        given += len(run)
        update(req, len(run))
        assert list(req.output_ids) == TOKENS[:given]
        if req.finished():
            return list(req.output_ids_through_stop), req.finished_reason.to_json()
    raise AssertionError("the request did not end")


def ours(req, length):
    stop_at_the_earliest(req, length, lambda shown: STOCK_UPDATE(req, shown))


@settings(max_examples=300)
@given(params=PARAMS, runs=RUN_LENGTHS, grammar_ends=st.none() | st.integers(1, len(TOKENS)))
def test_a_request_ends_where_and_why_it_would_token_by_token(
    tokenizer, params, runs, grammar_ends
):
    plain = ending(tokenizer, params, [1] * len(TOKENS), STOCK_UPDATE, grammar_ends)
    assert ending(tokenizer, params, runs, ours, grammar_ends) == plain


@pytest.mark.parametrize(
    "params",
    [
        {"stop": [" frog", " owl"]},
        {"stop": [" frog"], "stop_token_ids": [token_id(" owl")]},
        {"stop": [" frog"], "stop_regex": "owl"},
        {"stop_regex": ["frog", "owl"]},
    ],
    ids=str,
)
def test_sglang_alone_takes_a_later_stop_of_a_run(tokenizer, params):
    assert ending(tokenizer, params, [12], ours)[0] == encode(" red fox, blue owl")
    assert ending(tokenizer, params, [12], STOCK_UPDATE)[0][-1] == token_id(" frog")


def streamed(tokenizer, text, run_lengths, step):
    tokens, pieces = encode(text), []
    header = SimpleNamespace(prompt_tail_ids=encode(" cat"), no_stop_trim=False)
    state = DetokenizeState.from_header(header=header, vocab_size=None)
    for length in run_lengths:
        state.decode_ids += tokens[:length]
        del tokens[:length]
        common = {
            "finished_reason": None if tokens else {"type": "length"},
            "trim_matched_stop": lambda output, *_: output,
        }
        read, surrounding = map(tokenizer.decode, state.decode_inputs(**common))
        pieces.append(step(state, read_text=read, surr_text=surrounding, **common))
        if not tokens:
            return "".join(pieces)
    raise AssertionError("the text did not end")


def our_step(state, **arguments):
    return detokenize_step(STOCK_STEP, state, **arguments)


MIXED_SCRIPTS, CUT_INSIDE = "\u4e2d\N{FOX FACE}\u6587", [4, 4, 4]


@settings(max_examples=300)
@given(text=st.text("a \n\u4e2d\uff0c\N{FOX FACE}", min_size=1, max_size=6), runs=RUN_LENGTHS)
@example(text=MIXED_SCRIPTS, runs=CUT_INSIDE)
def test_a_stream_has_each_character_once(tokenizer, text, runs):
    assert streamed(tokenizer, text, runs, our_step) == text


def test_sglang_alone_repeats_a_character_and_is_left_to_without_ngram(tokenizer):
    repeated = streamed(tokenizer, MIXED_SCRIPTS, CUT_INSIDE, STOCK_STEP)
    assert repeated == "\u4e2d" + MIXED_SCRIPTS
    with get_context().override_server_args(speculative_algorithm=None):
        assert streamed(tokenizer, MIXED_SCRIPTS, CUT_INSIDE, our_step) == repeated
