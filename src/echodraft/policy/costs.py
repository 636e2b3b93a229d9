"""What a step costs at each verify width, measured from an engine's own steps.

A width counts the last committed token, so width 1 is a step with no draft. Costs are in such
steps. Nothing here reads a clock: given the same timings, all ranks reach the same costs.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

INITIAL_TOKEN_COST = 0.1
_SAMPLES = 7  # a cost is the median of this many, so that a stall does not move it
_MAX_GAP = 8  # steps further apart than this are not compared


class Timing(NamedTuple):
    """One decode step, from its start to the start of the next."""

    step: int
    batch_size: int
    width: int
    seconds: float
    drafting_seconds: float | None = None  # the part of it that went to drafting, if it drafted


def batch_bucket(batch_size: int) -> int:
    """Batches of 1, 2, 3-4, 5-8 requests and so on share their costs."""
    return (batch_size - 1).bit_length()


def linear_costs(widths: Sequence[int], token_cost: float) -> list[float]:
    return [1 + token_cost * (width - 1) for width in widths]


class _Bucket:
    def __init__(self, costs: list[float]) -> None:
        self.costs = costs
        self.samples = [deque([cost], _SAMPLES) for cost in costs]
        self.compared_at = [-1] * len(costs)
        self.last: Timing | None = None


class StepCosts:
    """The cost of each of `widths`, which ascend from 1, for each batch bucket.

    Step times drift with context length and load, so only a step and its predecessor are
    compared. A cost is kept for each width because devices are far from linear: a GPU verifies
    the first few tokens for nothing, and a CPU pays most for the first.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        self._widths = list(widths)
        self._buckets: dict[int, _Bucket] = {}

    def costs(self, batch_size: int) -> list[float]:
        return self._bucket(batch_size).costs

    def stalest(self, batch_size: int) -> int:
        """The index of the width that has gone longest without a measurement."""
        compared_at = self._bucket(batch_size).compared_at
        return compared_at.index(min(compared_at))

    def observe(self, timing: Timing) -> None:
        bucket = self._bucket(timing.batch_size)
        last, bucket.last = bucket.last, timing
        if (
            last is None
            or last.width == timing.width
            or timing.step - last.step > _MAX_GAP
            or 8 * abs(timing.batch_size - last.batch_size) > timing.batch_size
            or min(timing.seconds, last.seconds) <= 0
        ):
            return
        # The narrower step is the baseline, so every cost traces back to width 1.
        narrow, wide = sorted((last, timing), key=lambda step: step.width)
        known, learned = self._widths.index(narrow.width), self._widths.index(wide.width)
        sample = bucket.costs[known] * wide.seconds / narrow.seconds
        bucket.samples[learned].append(min(max(sample, 1.0), wide.width))
        bucket.compared_at[learned] = timing.step
        if known == 0:
            bucket.compared_at[0] = timing.step
        # A width costs no more than a wider one, which could do its work.
        medians = [statistics.median(samples) for samples in reversed(bucket.samples)]
        bucket.costs = [*accumulate(medians, min)][::-1]

    def _bucket(self, batch_size: int) -> _Bucket:
        index = batch_bucket(batch_size)
        if index not in self._buckets:
            nearest = min(self._buckets, key=lambda other: abs(other - index), default=None)
            self._buckets[index] = _Bucket(
                linear_costs(self._widths, INITIAL_TOKEN_COST)
                if nearest is None
                else self._buckets[nearest].costs
            )
        return self._buckets[index]
