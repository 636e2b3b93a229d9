"""On a device with streams and graphs, the Triton backend still does what the host backend does."""

import copy
import gc
import random

import pytest
import torch

from echodraft.drafting.backend import TokenHistory
from echodraft.kernels.drafter.state import SCAN_BLOCK
from tests.rigs.streams import Device, Stream
from tests.rigs.twins import HistoryTwins, assert_same_learning


@pytest.mark.parametrize(
    ("graphs", "hurries"),
    [(True, False), (True, True), (False, False)],
    ids=["graphs, late learning", "graphs, early learning", "no graphs"],
)
def test_rows_change_hands_while_the_last_step_learns(graphs, hurries):
    rng = random.Random(0)

    def text(size):
        return rng.choices(range(5), k=size)

    with Device(graphs, hurries).installed() as device:
        twins = HistoryTwins()
        twins.triton.capture()
        captures, compiled = device.calls.count("capture"), {*device.compiled}
        assert bool(captures) == graphs
        assert gc.isenabled()
        for req_index in range(5):
            twins.start(req_index, text(20))
        twins.step({4: text(1), 0: text(1), 2: text(3)})  # padded to 4 rows
        twins.step({2: text(2), 4: text(3)}, token_cost=0.2, dtype=torch.int32)
        twins.start(4, text(9))
        twins.step({row: text(1) for row in range(5)}, max_tokens=1, silent=[1, 3])
        twins.step({4: text(40)})  # more than a snapshot holds
        twins.step({2: []}, max_tokens=0)
        assert any(map(any, twins.step({0: text(2), 4: text(1)}, token_cost=0)))
        assert_same_learning(*twins.backends)
        twins.triton.capture()
        assert (device.calls.count("capture"), device.compiled) == (captures, compiled)


def test_a_step_is_one_launch_and_two_replays_and_its_drafts_wait_for_no_learning(launches):
    with Device().installed() as device:
        twins = HistoryTwins(max_model_len=5 * SCAN_BLOCK)
        twins.triton.capture()
        twins.start(0, [1, 2, 3] * 9)
        twins.step({0: [1]})
        batch = twins.batch({0: [2, 3]})
        [side] = device.made_streams
        side.synchronize()
        del device.calls[:], launches[:]
        twins.triton.propose(batch, 0.1, 2)
        assert device.calls == ["stage_kernel", "replay", "replay"]
        device.stream.synchronize()
        assert [name.removesuffix("_kernel") for name, _ in launches] == [
            *("stage", "scan", "match", "grow")
        ]
        assert side.queue


def test_short_and_long_contexts_have_graphs_of_their_own(launches):
    with Device().installed():
        twins = HistoryTwins(rows=1, max_model_len=6 * SCAN_BLOCK)
        twins.triton.capture()
        for gap, programs in (9, 4 + 1), (5 * SCAN_BLOCK, 6 + 1):
            twins.start(0, [1, 2, 4, 5, *range(10, 10 + gap), 1])
            assert twins.step({0: [2]}, token_cost=0) == [[4, 5]]
            assert dict(launches)["scan_kernel"] == (1, programs, 1)


def test_a_long_draft_is_learned_from_a_snapshot_of_several_chunks():
    with Device().installed() as device:
        twins = HistoryTwins(rows=1, depth=33)
        twins.triton.capture()
        twins.start(0, [*range(40), 0, 1])
        twins.step({0: [2]}, max_tokens=1)
        twins.step({0: [*range(3, 13), -1, *range(14, 39)]}, max_tokens=1)
        assert device.made_streams[0].queue
        assert_same_learning(*twins.backends)


@pytest.mark.parametrize("action", ["clear", "import", "copy"])
def test_other_calls_keep_their_place_in_line_from_any_stream(action):
    with Device().installed() as device:
        twins = HistoryTwins(rows=1)
        twins.triton.capture()
        twins.start(0, [1, 2] * 9)
        twins.step({0: [1, 7, 8]})
        learned = twins.host.export_memory()
        twins.step({0: [1, 2]})
        stream, device.stream = device.stream, Stream()
        if action == "copy":
            assert_same_learning(twins.host, copy.deepcopy(twins.triton))
            return
        for backend in twins.backends:
            backend.clear_memory() if action == "clear" else backend.import_memory(learned)
        device.stream = stream
        twins.step({0: [1]})
        assert_same_learning(*twins.backends)


def test_graphs_go_with_the_tensors_that_they_point_to():
    with Device().installed():
        twins = HistoryTwins(rows=1)
        twins.triton.capture()
        twins.start(0, [1, 2] * 9)
        twins.step({0: [1]})
        twins.history = TokenHistory(*(each.clone() for each in twins.history))
        twins.host._history = twins.history
        gc.collect()  # or the interpreter's garbage keeps the old tensors alive
        twins.triton.resize(twins.history)
        assert twins.step({0: [2]}) == [[1, 2]]
        assert_same_learning(*twins.backends)
