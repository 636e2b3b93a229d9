"""Decide how many draft tokens each request of a step verifies."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.cost import Timing
from echodraft.drafting.width import WidthPolicy, width_ladder
from echodraft.plugin.vllm.feed import Report
from echodraft.plugin.vllm.forecast import UNKNOWN, Forecast

_STEPS_PER_BROADCAST = 8
_NO_SLOT = -1  # the table's last row, which takes what belongs to no running request


class Planner:
    """Every tensor-parallel rank has one, and given the same calls they all decide alike.

    Args:
        slots: vLLM's own map from each running request to its slot.
        shape: The number of slots, and the longest draft.
        token_cost: A fixed cost, or `None` to measure it.
        lagged: Whether lengths are decided before the drafts that they cut are known.
        group: The tensor-parallel group.
    """

    def __init__(
        self,
        slots: Mapping[str, int],
        shape: tuple[int, int],
        token_cost: float | None,
        lagged: bool,
        group: Any,
    ) -> None:
        self.widths = width_ladder(shape[1] + 1)
        self._slots = slots
        self._measures = token_cost is None
        self._group = group
        self._policy = WidthPolicy(self.widths, token_cost)
        self._forecast = Forecast(shape[1]) if lagged else None
        self._chances = np.full((shape[0] + 1, shape[1]), UNKNOWN)
        self._timings: list[tuple[Timing, float | None]] = []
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
                self._timings.append((timing, drafting_seconds))

    def share_timings(self, step_number: int) -> None:
        """Ranks must choose the same lengths, so they all go by the first rank's clock."""
        alone = self._group.world_size == 1
        if self._measures and (alone or step_number % _STEPS_PER_BROADCAST == 0):
            for timing in self._group.broadcast_object(self._timings, src=0):
                self._policy.observe(*timing)
            self._timings = []

    def rests(self, batch_size: int, decodes_only: bool) -> bool:
        """Whether this step should not draft, since no draft has paid of late. Call once a step."""
        self._resting = decodes_only and self.width == 1 and self._policy.rests(batch_size)
        return self._resting

    def drafting_cost(self, batch_size: int, has_graphs: bool) -> float:
        """Rows that a graph or a forecast has booked are verified anyway, so they are filled."""
        if has_graphs or self._forecast:
            return self._policy.drafting_cost(batch_size)
        return self.token_cost(batch_size)

    def plan(
        self, request_ids: Sequence[str], graph_widths: Sequence[int] | None
    ) -> NDArray[np.intp]:
        """The draft length of each request.

        `graph_widths` are those at which the batch has a full graph. It is `None` for a step that
        has none at any width and is not timed either, such as one with a prefill.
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
            return worthwhile

        wanted = 1 if self._resting else self._policy.choose(chances.clip(0))
        previous = self.width
        self.width = next((width for width in graph_widths if width >= wanted), wanted)
        # Costs are measured where the width changes, so such a step runs at just that width.
        if self.width in graph_widths or (self._measures and self.width != previous):
            return np.full(batch_size, self.width - 1)
        return np.minimum(worthwhile, self.width - 1) if self._measures else worthwhile

    def token_cost(self, batch_size: int) -> float:
        return self._policy.token_cost(batch_size)

    def _rows(self, request_ids: Sequence[str]) -> NDArray[np.intp]:
        return np.array([self._slots.get(request, _NO_SLOT) for request in request_ids], np.intp)
