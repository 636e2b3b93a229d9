"""OpenAI's `prediction` field, from the request's body to the drafts."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from echodraft import DraftConfig, Drafter
from echodraft.drafting.prediction import (
    MAX_PREDICTION_ROOM,
    MAX_PREDICTION_TOKENS,
    with_prediction,
)
from echodraft.plugin.prediction import KEY, MAX_PREDICTION_CHARACTERS, PredictionReader
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.simulate import replay
from tests.texts import draft_for, phrases

CONFIG = DraftConfig(max_draft_tokens=16, token_cost=0.01)
PROMPT, FILE = phrases(80, seed=1, book=1), phrases(1500, seed=2)


def content(value):
    return {"type": "content", "content": value}


def encode(text, add_special_tokens=False):
    assert not add_special_tokens
    return [*map(ord, text)]


READER = PredictionReader(SimpleNamespace(encode=encode), vocab_size=256)


def test_a_string_and_its_parts_are_the_same_text():
    parts = [{"type": "text", "text": "a\r\n"}, {"type": "text", "text": "é"}]
    for read in READER.read_chat_field, READER.read_parameter:
        assert read(content(parts)) == read(content("a\r\né")) == encode("a\r\né")
        assert read(content("")) == read(content([])) == []
    assert READER.read_parameter("a\r\né") == encode("a\r\né")


def test_a_text_loses_the_tokens_that_the_model_cannot_write():
    assert READER.read_parameter("a\N{FOX FACE}b") == encode("ab")


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("text", "must be an object"),
        ({"content": "a"}, "must be an object"),
        (content(None), "must be a string"),
        (content(["a"]), "must be a string"),
        (content([{"type": "image_url", "text": "a"}]), "must be a string"),
        (content("\ud800"), "not valid Unicode"),
        (content("a" * (MAX_PREDICTION_TOKENS + 1)), "32769 tokens, and the limit is 32768"),
        (content([None] * (MAX_PREDICTION_CHARACTERS + 1)), "524289 parts"),
    ],
)
def test_a_bad_field_is_named(field, message):
    with pytest.raises(ValueError, match=f"^prediction.*{message}"):
        READER.read_chat_field(field)


@pytest.mark.parametrize(
    "ids", [[0, 255], (0, 255), range(0, 256, 255), np.array([0, 255]), [np.uint8(0), 255]], ids=str
)
def test_ids_may_be_in_any_sequence(ids):
    read = READER.read_parameter(ids)
    assert (read, set(map(type, read))) == ([0, 255], {int})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *(
            (value, "must be a text or a list of token ids")
            for value in (3, True, {1}, [True], [1.0], [[1], 2], ["1"], [None], b"ab", bytearray(2))
        ),
        *((np.zeros(shape, int), "list of token ids") for shape in ((), (1, 1))),
        *(([5, id_], "not in the model's vocabulary") for id_ in (-1, 256, 1 << 63, 10**400)),
        (range(10**12), "the limit is 32768"),
        ({"content": "a"}, "must be an object"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_parameter_is_named(value, message):
    with pytest.raises(ValueError, match=f"^{KEY}.*{message}"):
        READER.read_parameter(value)


def test_a_text_needs_a_tokenizer_and_a_huge_one_is_refused_before_that():
    reader = PredictionReader(None, vocab_size=256)
    with pytest.raises(ValueError, match="no tokenizer"):
        reader.read_parameter("a")
    with pytest.raises(ValueError, match="characters"):
        reader.read_parameter("a" * (MAX_PREDICTION_CHARACTERS + 1))


def test_the_largest_fits_its_room():
    largest = np.ones(MAX_PREDICTION_TOKENS, np.int64)
    assert len(with_prediction(PROMPT, largest)) == len(PROMPT) + MAX_PREDICTION_ROOM
    assert with_prediction(PROMPT, []).tolist() == PROMPT


def test_it_is_drafted_from_the_first_token_and_to_its_end():
    assert draft_for(Drafter(CONFIG), with_prediction(PROMPT, FILE[:9])).tokens[:10] == FILE[:9]


def test_it_is_picked_up_again_after_each_kind_of_edit():
    rng, edited = random.Random(0), [*FILE]
    for place, removed, added in (1300, 0, 6), (1000, 200, 0), (700, 1, 1), (400, 3, 9), (0, 0, 4):
        edited[place : place + removed] = rng.sample(range(3000, 4000), added)
    unedited = replay(Drafter(CONFIG), [Turn(with_prediction(PROMPT, edited), edited)])
    tally = replay(Drafter(CONFIG), [Turn(with_prediction(PROMPT, FILE), edited)])
    assert unedited.tokens_per_step > 16
    assert tally.steps <= unedited.steps + 20 + 5 * 3  # the new tokens, and a few for each edit


def test_it_never_enters_the_memory():
    drafter = Drafter(CONFIG)
    replay(drafter, [Turn(with_prediction(PROMPT, FILE), [9001, 9002, 9003])])
    assert set(draft_for(drafter, FILE[:1], token_cost=0).tokens) <= {9001, 9002, 9003}
