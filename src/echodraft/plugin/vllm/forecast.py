"""Guess the chances of a draft that is still on the device from its request's draft before."""

import numpy as np
from numpy.typing import NDArray

Chances = NDArray[np.float64]  # [requests, K]: that each draft token is reached and accepted

UNKNOWN = -1.0  # in place of the chances of a request whose first draft is still to come

# Drafts are of one kind if the tokens that they expect to have accepted lie between two of these.
_EDGES = np.array([UNKNOWN / 2, 0.05, 0.15, 0.3, 0.6, 1, 2, 4, 6])
_MEMORY = 512  # drafts of a kind after which the earlier ones count half
_OWN_WEIGHT = 8  # a draft stands for this many of its kind, so that the first few cannot mislead


class Forecast:
    """Learns what follows each kind of draft. A good one is often the start or the end of a copy,
    so to take it for the next would both waste rows and lose acceptances."""

    def __init__(self, max_draft_tokens: int) -> None:
        self._sums = np.zeros((len(_EDGES) + 1, max_draft_tokens))
        self._counts = np.zeros((len(_EDGES) + 1, 1))

    def learn(self, earlier: Chances, later: Chances) -> None:
        kinds = _kinds(earlier)
        np.add.at(self._sums, kinds, later)
        np.add.at(self._counts, kinds, 1)
        weights = np.where(self._counts > 2 * _MEMORY, 0.5, 1)
        self._sums *= weights
        self._counts *= weights

    def predict(self, earlier: Chances) -> Chances:
        """The mean of what followed their kinds, with each draft itself counted in."""
        kinds, own = _kinds(earlier), _OWN_WEIGHT * earlier.clip(0)
        return (self._sums[kinds] + own) / (self._counts[kinds] + _OWN_WEIGHT)


def _kinds(chances: Chances) -> NDArray[np.intp]:
    return np.searchsorted(_EDGES, chances.sum(axis=1))
