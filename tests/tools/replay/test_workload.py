import numpy as np
import pytest

from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.serving import workload
from echodraft.tools.replay.serving.architecture import from_params
from echodraft.tools.replay.serving.assumptions import choose_setup
from echodraft.tools.replay.serving.compare import compare
from echodraft.tools.replay.serving.devices import CARDS
from echodraft.tools.replay.serving.roofline import Roofline
from echodraft.tools.replay.serving.workload import Sample, Workload


def session(first, turns, size):
    """Each turn has `size` tokens of input and of output, and no token occurs twice."""
    text = np.arange(first, first + 2 * turns * size, dtype=np.int32)
    starts = range(size, len(text), 2 * size)
    return [Turn(text[:start].copy(), text[start : start + size].tolist()) for start in starts]


def sample_of(turns, clients=1):
    sample = Sample(clients)
    assert all(a is b for a, b in zip(sample.watch(turns), turns, strict=True))
    return sample.conversations


def test_interleaved_turns_find_their_conversations_and_share_one_prompt():
    first, second = session(0, 4, 10), session(1000, 4, 10)
    found = sample_of([turn for pair in zip(first, second, strict=True) for turn in pair])
    for kept, turns in zip(
        sorted(found, key=lambda kept: kept[0].output), (first, second), strict=True
    ):
        assert [(t.prompt.tolist(), t.output) for t in kept] == [
            (t.prompt.tolist(), t.output) for t in turns
        ]
        assert all(np.shares_memory(turn.prompt, kept[-1].prompt) for turn in kept)


def test_a_sample_is_from_all_over_the_log_and_suffices_or_fills_its_memory(monkeypatch):
    turns = [session(10_000 * n, 1, 5000)[0] for n in range(100)]
    assert [len(sample_of(turns, clients)) for clients in (1, 5)] == [12, 30]
    places = [kept[0].prompt[0] // 10_000 for kept in sample_of(turns, 5)[:12]]
    assert max(places) - min(places) > 60
    monkeypatch.setattr(workload, "_MAX_HELD_BYTES", 1 << 20)
    assert len(sample_of(turns, 5)) == 4


def test_long_conversations_are_cut_to_excerpts_that_keep_their_context():
    turns = [turn for each in Workload([session(0, 50, 400)], 1, 6000) for turn in each]
    assert 5000 < sum(len(turn.output) for turn in turns) <= 6000
    assert len({turn.record for turn in turns}) == len(turns)
    for turn in turns:
        assert [*turn.prompt, *turn.output] == [*range(len(turn.prompt) + len(turn.output))]


def test_copies_start_out_of_step():
    firsts = [turns[0].output[0] for turns in Workload([session(0, 1, 200)], 32) if turns]
    assert len(set(firsts[:32])) > 20


def test_typical_contexts_are_weighted_by_the_steps_that_they_take():
    long, short = Turn(np.zeros(1000), [0] * 60), Turn(np.zeros(100), [0] * 20)
    assert Workload([[long], [short]], 1).typical_contexts(4) == [110, 1030, 1030, 1030]


@pytest.mark.parametrize("clients", [1, 16])
def test_sending_a_short_log_again_flatters_no_drafter(clients):
    setup = choose_setup(Roofline(CARDS["h100"], from_params(8e9), 1), memory_mb=1)
    load = compare(setup, [session(0, 1, 200)], clients, 4, None)
    assert load.copies == 6 * clients
    for result in load.results.values():
        assert 0.8 < result.speedup <= 1
