import numpy as np
import pytest

from echodraft import Draft
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.simulate import accepted_path, replay

TREE = Draft(tokens=[5, 6, 7, 7, 8], parents=[-1, -1, 0, 1, 3], probabilities=[0.5] * 5)


@pytest.mark.parametrize(
    ("upcoming", "path"), [([6, 7, 8, 9], [1, 3, 4]), ([5, 7, 8], [0, 2]), ([7], []), ([6], [1])]
)
def test_the_accepted_path(upcoming, path):
    assert accepted_path(TREE, upcoming) == path


class Counter:
    """Always drafts the next two numbers, each at even odds."""

    def start(self, _request_id, _prompt, _scope):
        self.commits = []

    def extend(self, _request_id, tokens):
        self.commits.append(tokens)

    def propose(self, _request_ids):
        last = self.commits[-1][-1]
        return [Draft([last + 1, last + 2], [-1, 0], [0.5, 0.5])]

    def finish(self, _request_id):
        pass


def test_a_replay_counted_by_hand():
    proposer = Counter()
    tally = replay(proposer, [Turn(np.array([0]), [1, 2, 3, 4, 9, 10, 11])])
    assert proposer.commits == [[1], [2, 3, 4], [9], [10, 11]]
    assert (tally.tokens, tally.steps, tally.verified, tally.accepted) == (6, 3, 6, 3)
    assert (tally.tokens_per_step, tally.speedup(0.5), tally.calibration_error) == (2, 1, 0)
    assert replay(proposer, [Turn(np.array([0]), [1, 9])]).calibration_error == 0.5
