"""Decide how many draft tokens each request of a step verifies."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from echodraft.policy.costs import Timing
from echodraft.policy.shape import Shape
from echodraft.policy.widths import Probabilities, WidthPolicy

# Where rows are scheduled before their drafts are known, or for the whole batch, they are verified
# anyway. The drafter then fills them, and leaves out only tokens with next to no probability.
_FILLING_COST_SHARE = 1 / 8


class Planner:
    """Given the same calls, two planners decide alike.

    Args:
        widths: The widths that the server can run, ascending from 1.
        shape: The most that its backends allow.
        token_cost: A fixed cost for each verified token, or `None` to measure it.
        graphs: Whether decode steps replay full graphs, which hold a batch to one width.
        lagged: Whether `plan` gets a forecast, because the drafts are still on the device.

    Attributes:
        width: That of the last decode-only step that was planned.
    """

    def __init__(
        self,
        widths: Sequence[int],
        shape: Shape,
        token_cost: float | None,
        *,
        graphs: bool = False,
        lagged: bool = False,
    ) -> None:
        self.widths = tuple(widths)
        self.width = self.widths[-1]
        self._shape = shape
        self._measures = token_cost is None
        self._lagged = lagged
        self._fills_rows = graphs or lagged or shape is not Shape.RAGGED
        self._policy = WidthPolicy(widths, token_cost)
        self._skipped_drafting = False

    def token_cost(self, batch_size: int) -> float:
        """What a verified token adds to a plain step."""
        return self._policy.token_cost(batch_size)

    def observe(self, timing: Timing) -> None:
        """Take in the duration of a step that only decoded, at one width."""
        if self._measures and timing.width in self.widths:
            self._policy.observe(timing)

    def begin_drafting(self, batch_size: int, decodes_only: bool = True) -> float | None:
        """The token cost to draft at, or `None` to skip drafting. Call it once a step."""
        if self._shape is Shape.FIXED:
            return 0.0
        self._skipped_drafting = (
            decodes_only and self.width == 1 and self._policy.is_backing_off(batch_size)
        )
        if self._skipped_drafting:
            self._policy.skip_drafting(batch_size)
            return None
        return self.token_cost(batch_size) * (_FILLING_COST_SHARE if self._fills_rows else 1)

    def plan(
        self,
        probabilities: Probabilities,
        graph_widths: Sequence[int] = (),
        decodes_only: bool = True,
    ) -> NDArray[np.intp]:
        """The number of draft tokens to verify, [requests].

        Args:
            probabilities: Of the drafts, or of their forecast.
            graph_widths: Those at which this batch has a full graph.
            decodes_only: A step with a prefill has no full graph, and is not timed.
        """
        batch_size = len(probabilities)
        if self._shape is Shape.FIXED:
            return np.full(batch_size, self.widths[-1] - 1)
        if self._skipped_drafting:
            probabilities = np.zeros_like(probabilities)
        ragged = self._shape is Shape.RAGGED
        if not decodes_only:
            if ragged:
                return self._own_lengths(probabilities)
            return np.full(batch_size, self._policy.best(probabilities) - 1)

        # Before `choose`, which moves the speed-up that it depends on.
        own_lengths = self._own_lengths(probabilities) if ragged else None
        wanted = 1 if self._skipped_drafting else self._policy.choose(probabilities)
        previous = self.width
        self.width = next((width for width in graph_widths if width >= wanted), wanted)
        # Costs are measured where the width changes, so such a step runs at just that width.
        is_measured = self._measures and self.width != previous
        if own_lengths is None or self.width in graph_widths or is_measured:
            return np.full(batch_size, self.width - 1)
        return np.minimum(own_lengths, self.width - 1) if self._measures else own_lengths

    def _own_lengths(self, probabilities: Probabilities) -> NDArray[np.intp]:
        """For each request, the tokens that are likelier to be accepted than they cost."""
        cutoff = self.token_cost(len(probabilities))
        if self._lagged:  # as the drafter cuts a real draft
            cutoff *= self._policy.speedup(len(probabilities))
        lengths: NDArray[np.intp] = (probabilities > cutoff).sum(axis=1)
        return lengths
