"""How many draft tokens a step is expected to accept, for each way to spend its rows.

Requests go by their index in the engine's request table.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.jit.compile import entry_point
from echodraft.policy.ranking import LEVELS, Floats, Ints, add_likeliest, cut, expect, level_of

__all__ = [
    "FINISHED",
    "Floats",
    "Forecast",
    "Indices",
    "LatestDrafts",
    "Probabilities",
    "share_out",
]

# [requests, draft length]: that each draft token is reached and accepted. They never rise along a
# draft, and are zero past its end.
Probabilities = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]

FINISHED = -1  # in place of the index of a request that is no longer running

# Drafts share a bin if their expected accepted lengths lie between two of these.
_BIN_EDGES = (0.05, 0.15, 0.3, 0.6, 1.0, 2.0, 4.0, 6.0, 10.0)
_NEW = len(_BIN_EDGES) + 1  # the bin of a request whose first draft is still to come
_BINS = _NEW + 1
# Until a bin has been seen, a draft like its own is taken to follow: this many, of these lengths.
_PRIOR_WEIGHT, _PRIOR_LENGTHS = 4, np.array([0, *_BIN_EDGES, 0.6])
_HALF_LIFE = 512  # in drafts of a bin
_NONE, _ONE_EACH = np.zeros(0, np.int64), np.zeros(0)


def share_out(probabilities: Probabilities, total: int, limit: int | None = None) -> Ints:
    """Each request's share of the `total` likeliest tokens. A token with no chance gets no row."""
    drafts, lengths = (
        np.array(probabilities, np.float64, order="C"),
        np.empty(len(probabilities), np.int64),
    )
    limit = drafts.shape[1] if limit is None else limit
    cut(drafts, int(total), int(limit), np.empty(LEVELS, np.int64), lengths)
    return lengths


class LatestDrafts:
    """For drafts that the host has before it plans their step."""

    def __init__(self, max_requests: int, max_draft_tokens: int) -> None:
        # The last row is that of `FINISHED`.
        self._latest = np.zeros((max_requests + 1, max_draft_tokens))
        self._histogram = np.zeros((3, LEVELS))
        self.outlook(_NONE, _NONE, _NONE)  # compile now, so that no request waits for it
        self.lengths(_NONE, 0, 0)

    def forget(self, index: int) -> None:
        self._latest[index] = 0

    def record(self, indices: Indices, probabilities: Probabilities) -> None:
        self._latest[indices] = probabilities
        self._latest[FINISHED] = 0

    def outlook(self, indices: Indices, lengths: Ints, totals: Ints) -> Floats:
        """The batch's accepted tokens at each of `lengths` for all, then at each of `totals`."""
        accepted = np.empty(len(lengths) + len(totals))
        expect(self._latest.take(indices, 0), _ONE_EACH, lengths, totals, self._histogram, accepted)
        return accepted

    def lengths(self, indices: Indices, total: int, limit: int) -> Ints:
        return share_out(self._latest.take(indices, 0), total, limit)


class Forecast:
    """For drafts that are still on the device: learns what follows a draft of each bin.

    A good draft is often the start or the end of a copy, so to take it for the next would both
    waste rows and lose acceptances.

    Args:
        on_device: Whether the device shares a total out, by the drafts themselves.
    """

    def __init__(self, max_requests: int, max_draft_tokens: int, on_device: bool) -> None:
        self._on_device = on_device
        self._bins = np.full(max_requests + 1, _NEW)  # the last is that of `FINISHED`
        # For each bin, of the drafts that followed: their number, their mean, and how many of
        # their tokens had each level of probability.
        self._counts = np.zeros(_BINS)
        self._means = np.zeros((_BINS, max_draft_tokens))
        self._levels = np.zeros((_BINS, LEVELS))
        self._histogram = np.zeros((3, LEVELS))
        rates = _PRIOR_LENGTHS[:, None] / (1 + _PRIOR_LENGTHS[:, None])
        prior, each = rates ** np.arange(1, max_draft_tokens + 1), np.arange(_BINS)
        for _ in range(_PRIOR_WEIGHT):
            _learn(each.copy(), each, prior, self._counts, self._means, self._levels)
        self.outlook(_NONE, _NONE, _NONE)  # compile now, so that no request waits for it
        self.lengths(_NONE, 0, 0)

    def forget(self, index: int) -> None:
        self._bins[index] = _NEW

    def record(self, indices: Indices, probabilities: Probabilities) -> None:
        if probabilities.shape != (len(indices), self._means.shape[1]):
            raise ValueError(f"drafts of shape {probabilities.shape} do not fit this batch")
        self._bins.take(indices)  # which checks them, as compiled code would not
        drafts = np.array(probabilities, np.float64, order="C")
        _learn(
            self._bins, np.array(indices, np.int64), drafts, self._counts, self._means, self._levels
        )

    def outlook(self, indices: Indices, lengths: Ints, totals: Ints) -> Floats:
        """As `LatestDrafts.outlook`."""
        requests = np.bincount(self._bins.take(indices), minlength=_BINS).astype(np.float64)
        accepted = np.empty(len(lengths) + len(totals))
        expect(self._means, requests, lengths, totals, self._histogram, accepted)
        if self._on_device:
            _let_the_device_choose(
                self._levels, self._counts, requests, totals, self._histogram, accepted
            )
        return accepted

    def lengths(self, indices: Indices, total: int, limit: int) -> Ints:
        return share_out(self._means.take(self._bins.take(indices), 0), total, limit)


@entry_point
def _learn(
    bins: Ints, indices: Ints, drafts: Floats, counts: Floats, means: Floats, levels: Floats
) -> None:
    for row, index in enumerate(indices):
        if index == FINISHED:
            continue
        old, length = bins[index], 0.0
        if counts[old] >= 2 * _HALF_LIFE:
            counts[old] /= 2
            for level in range(LEVELS):
                levels[old, level] /= 2
        counts[old] += 1
        weight = 1 / counts[old]
        for position in range(drafts.shape[1]):
            means[old, position] += weight * (drafts[row, position] - means[old, position])
        for probability in drafts[row]:
            if not probability > 0:
                break
            length += probability
            levels[old, level_of(probability)] += 1
        new = 0
        for edge in _BIN_EDGES:
            new += length > edge
        bins[index] = new


@entry_point
def _let_the_device_choose(
    levels: Floats,
    counts: Floats,
    requests: Floats,
    totals: Ints,
    histogram: Floats,
    accepted: Floats,
) -> None:
    """Raise the end of `accepted`, which is for lengths that the host sets.

    In a large batch the device finds the likely tokens of whichever requests turn out to have
    them. A lone request has nobody to trade rows with.
    """
    histogram[:] = 0
    size = 0.0
    for old in range(_BINS):
        size += requests[old]
        share = requests[old] / counts[old]
        for level in range(LEVELS):
            histogram[0, level] += share * levels[old, level]
    for level in range(LEVELS):
        histogram[1, level] = histogram[0, level] * (level + 0.5) / LEVELS
    weight, by_total = (size - 1) / (size + 1), accepted[len(accepted) - len(totals) :]
    for index in range(len(totals)):
        by_total[index] *= 1 - weight
    add_likeliest(histogram, totals, weight, by_total)
