"""The part of a stream's replay that the engines share."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from echodraft.plugin.streams import Replay, rerouted


class Letters(Replay):
    """A token is a letter, and an `s` may begin a stop string."""

    def detokenize(self, token_ids, finish):
        return bytes(token_ids).decode()

    def holds_back(self):
        return self.token_ids[-1] == ord("s")


async def deltas_of(outputs, interval=1):
    """The last output ends the choice. Each token has its capital as a per-token field."""
    replay = Letters(interval)
    finishes = [None] * (len(outputs) - 1) + ["stop"]
    return [
        delta
        for text, finish in zip(outputs, finishes, strict=True)
        async for delta in replay.split(text.encode(), {"capitals": text.upper()}, finish)
    ]


def texts_of(outputs, interval=1):
    return [delta.text for delta in asyncio.run(deltas_of(outputs, interval))]


def test_the_first_token_goes_at_once_and_the_rest_by_the_interval():
    assert texts_of(["abcdef", "ghi"], interval=3) == ["a", "bcd", "efg", "hi"]


def test_a_token_that_is_held_back_goes_with_the_next():
    assert texts_of(["assbs"]) == ["a", "ssb", "s"]


def test_an_abort_with_no_token_sends_what_was_held_back():
    assert texts_of(["as", ""]) == ["a", "s"]
    assert texts_of([""]) == [""]


@given(st.text("abs", min_size=1), st.sets(st.integers(1, 20)), st.integers(1, 4))
def test_the_deltas_do_not_depend_on_the_outputs(text, cuts, interval):
    edges = [0, *sorted(cut for cut in cuts if cut < len(text)), len(text)]
    deltas = asyncio.run(deltas_of([text[start:end] for start, end in pairwise(edges)], interval))
    assert deltas == asyncio.run(deltas_of(text, interval))
    assert "".join(delta.text for delta in deltas) == text
    assert all(delta.per_token["capitals"] == list(delta.text.upper()) for delta in deltas)
    assert [delta.is_last for delta in deltas] == [False] * (len(deltas) - 1) + [True]


def test_a_backlog_lets_other_streams_run():
    async def order_of_ending():
        ended = []
        for text in "a" * 2 * Replay.tokens_per_turn, "b":
            task = asyncio.create_task(deltas_of([text]))
            task.add_done_callback(lambda task: ended.append(task.result()[0].text))
        while len(ended) < 2:
            await asyncio.sleep(0)
        return ended

    assert asyncio.run(order_of_ending()) == ["b", "a"]


def test_rerouting_one_request_leaves_the_shared_handler_as_it_is():
    handler = SimpleNamespace(engine=SimpleNamespace(generate="stock", abort="stock"))
    own = rerouted(handler, "engine", generate="ours")
    assert (own.engine.generate, own.engine.abort) == ("ours", "stock")
    assert handler.engine.generate == "stock"
