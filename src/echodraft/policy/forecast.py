"""Each request's latest acceptance probabilities, and from them a forecast of its next ones."""

import numpy as np
from numpy.typing import NDArray

from echodraft.policy.widths import Probabilities

FINISHED = -1  # in place of the index of a request that is no longer running

_UNKNOWN = -1.0  # in place of the probabilities of a request whose first draft is still to come
# Drafts share a bin if their expected accepted lengths lie between two of these.
_BIN_EDGES = np.array([_UNKNOWN / 2, 0.05, 0.15, 0.3, 0.6, 1, 2, 4, 6])
_HALF_LIFE = 512  # in drafts of a bin
_OWN_WEIGHT = 8  # a draft stands for this many of its bin, so that the first few cannot mislead


class LatestDrafts:
    """Requests go by their index in the engine's request table."""

    def __init__(self, max_requests: int, max_draft_tokens: int) -> None:
        self._latest = np.full((max_requests, max_draft_tokens), _UNKNOWN)

    def forget(self, index: int) -> None:
        self._latest[index] = _UNKNOWN

    def record(self, indices: NDArray[np.intp], probabilities: Probabilities) -> None:
        running = indices != FINISHED
        self._latest[indices[running]] = probabilities[running]

    def probabilities(self, indices: NDArray[np.intp]) -> Probabilities:
        """Zero for a request that has not drafted yet."""
        return self._rows(indices).clip(0)

    def _rows(self, indices: NDArray[np.intp]) -> Probabilities:
        return np.where(indices[:, None] == FINISHED, _UNKNOWN, self._latest[indices])


class Forecast(LatestDrafts):
    """For drafts that are still on the device: learns what follows a draft of each bin.

    A good draft is often the start or the end of a copy, so to take it for the next would both
    waste rows and lose acceptances.
    """

    def __init__(self, max_requests: int, max_draft_tokens: int) -> None:
        super().__init__(max_requests, max_draft_tokens)
        self._sums = np.zeros((len(_BIN_EDGES) + 1, max_draft_tokens))
        self._counts = np.zeros((len(_BIN_EDGES) + 1, 1))

    def record(self, indices: NDArray[np.intp], probabilities: Probabilities) -> None:
        running = indices != FINISHED
        bins = _bins(self._latest[indices[running]])
        np.add.at(self._sums, bins, probabilities[running])
        np.add.at(self._counts, bins, 1)
        decay = np.where(self._counts > 2 * _HALF_LIFE, 0.5, 1)
        self._sums *= decay
        self._counts *= decay
        super().record(indices, probabilities)

    def probabilities(self, indices: NDArray[np.intp]) -> Probabilities:
        """The mean of what followed each draft's bin, with the draft itself counted in."""
        latest = self._rows(indices)
        bins, own = _bins(latest), _OWN_WEIGHT * latest.clip(0)
        return (self._sums[bins] + own) / (self._counts[bins] + _OWN_WEIGHT)


def _bins(probabilities: Probabilities) -> NDArray[np.intp]:
    return np.searchsorted(_BIN_EDGES, probabilities.sum(axis=1))
