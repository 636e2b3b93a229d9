"""Decide how many draft tokens each request of a step verifies."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.cost import Timing
from echodraft.drafting.width import WidthPolicy, width_ladder
from echodraft.plugin.vllm.feed import Report
from echodraft.plugin.vllm.forecast import UNKNOWN, Forecast

_NO_SLOT = -1  # the table's last row, which takes what belongs to no running request


class Planner:
    """Runs on the first tensor-parallel rank, which tells the others.

    Args:
        slots: vLLM's own map from each running request to its slot.
        shape: The number of slots, and the longest draft.
        token_cost: A fixed cost, or `None` to measure it.
        lagged: Whether lengths are decided before the drafts that they cut are known.
    """

    def __init__(
        self,
        slots: Mapping[str, int],
        shape: tuple[int, int],
        token_cost: float | None,
        lagged: bool,
    ) -> None:
        self.widths = width_ladder(shape[1] + 1)
        self._slots = slots
        self._measures = token_cost is None
        self._policy = WidthPolicy(self.widths, token_cost)
        self._forecast = Forecast(shape[1]) if lagged else None
        self._chances = np.full((shape[0] + 1, shape[1]), UNKNOWN)
        self.width = self.widths[-1]  # of the last step that was planned
        self._resting = False

    def forget(self, slot: int) -> None:
        self._chances[slot] = UNKNOWN

    def take_in(self, reports: Iterable[Report]) -> None:
        for step, chances, seconds, drafting_seconds in reports:
            if chances is not None:
                rows = self._rows(step.request_ids)
                if self._forecast:
                    running = rows != _NO_SLOT
                    self._forecast.learn(self._chances[rows[running]], chances[running])
                self._chances[rows] = chances
                self._chances[_NO_SLOT] = UNKNOWN
            if self._measures and seconds is not None and step.width in self.widths:
                timing = Timing(step.number, len(step.request_ids), step.width, seconds)
                self._policy.observe(timing, drafting_seconds)

    def rests(self, batch_size: int, decodes_only: bool) -> bool:
        """Whether this step should not draft, since no draft has paid of late. Call once a step."""
        self._resting = decodes_only and self.width == 1 and self._policy.rests(batch_size)
        return self._resting

    def drafting_cost(self, batch_size: int, one_width: bool) -> float:
        """Rows that a shared width or a forecast sets are verified anyway, so they are filled."""
        if one_width or self._forecast:
            return self._policy.drafting_cost(batch_size)
        return self.token_cost(batch_size)

    def plan(
        self, request_ids: Sequence[str], graph_widths: Sequence[int] | None, ragged: bool
    ) -> NDArray[np.intp]:
        """The draft length of each request.

        `graph_widths` are those at which the batch has a full graph. It is `None` for a step that
        has none at any width and is not timed either, such as one with a prefill. `ragged` is
        whether the backends take a length for each request.
        """
        batch_size = len(request_ids)
        chances = self._chances[self._rows(request_ids)]
        cutoff = self.token_cost(batch_size)
        if self._resting:
            chances[:] = 0
        elif self._forecast:
            chances = self._forecast.predict(chances)
            cutoff *= self._policy.speedup(batch_size)  # as the drafter cuts a real draft
        worthwhile: NDArray[np.intp] = (chances > cutoff).sum(axis=1)
        if graph_widths is None:
            if ragged:
                return worthwhile
            return np.full(batch_size, self._policy.best(chances.clip(0)) - 1)

        wanted = 1 if self._resting else self._policy.choose(chances.clip(0))
        previous = self.width
        self.width = next((width for width in graph_widths if width >= wanted), wanted)
        # Costs are measured where the width changes, so such a step runs at just that width.
        if not ragged or self.width in graph_widths or (self._measures and self.width != previous):
            return np.full(batch_size, self.width - 1)
        return np.minimum(worthwhile, self.width - 1) if self._measures else worthwhile

    def token_cost(self, batch_size: int) -> float:
        return self._policy.token_cost(batch_size)

    def _rows(self, request_ids: Sequence[str]) -> NDArray[np.intp]:
        return np.array([self._slots.get(request, _NO_SLOT) for request in request_ids], np.intp)
