"""One pass over many settings counts what a replay of each would."""

import numpy as np

from benchmarks.arctic import replay_settings
from echodraft import Draft
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.simulate import replay
from echodraft.tools.replay.stock.base import StockDrafter


class Repeat(StockDrafter):
    """Drafts the last `length` tokens again."""

    def draft(self, request_id, length=None):
        tokens = self.history(request_id)[-(length or self.draft_tokens) :].tolist()
        return Draft(tokens, list(range(-1, len(tokens) - 1)), [0.5] * len(tokens))


def test_each_setting_gets_the_tally_of_its_own_replay():
    random, lengths = np.random.default_rng(0), (1, 2, 5)
    texts = [(random.random(8 + size) < 0.2).astype(np.int32) for size in (1, 2, 3, 40, 90)]
    turns = [Turn(text[:8], text[8:].tolist()) for text in texts]
    tallies = replay_settings(Repeat(max(lengths)), lengths, turns)
    assert tallies == {length: replay(Repeat(length), turns) for length in lengths}
    assert len({tally.steps for tally in tallies.values()}) == len(lengths)
