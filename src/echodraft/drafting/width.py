"""Choose one verify width for a whole batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.cost import StepCosts, Timing, batch_bucket, linear_costs
from echodraft.drafting.model import SPEEDUP_STEPS

_RUNGS = 4
# Shares of the running time that may go to measuring widths that look worse than the best, and
# to drafting while no draft pays.
_PROBE_BUDGET = 0.005
_IDLE_DRAFTING_BUDGET = 0.005
_IDLE_STEPS = 16  # steps without a draft after which drafting is rationed
_MAX_REST = 32


def width_ladder(max_width: int) -> tuple[int, ...]:
    """A few widths from 1 to `max_width`, in even ratios. Each costs a set of graphs."""
    return tuple(sorted({round(max_width ** (rung / (_RUNGS - 1))) for rung in range(_RUNGS)}))


def _probes(stalest: int, choice: int) -> list[int]:
    """The steps that measure the stalest width, which takes a narrower one next to it."""
    if stalest > choice or choice == 0:
        return [max(stalest, 1)]
    return [0] if stalest in (0, choice) else [0, stalest]


@dataclass
class _Progress:
    """Recent steps of one batch bucket. Tokens are for one request."""

    tokens: float = 8.0
    # By width, so that their time is always taken at the latest costs, never at first guesses.
    steps: dict[int, float] = field(default_factory=lambda: {0: 8.0})
    probe_credit: float = 0.0
    probes: list[int] = field(default_factory=list)  # paid for, and still to run
    idle_steps: int = 0
    rest: int = 0  # steps to skip between drafts, while idle


class WidthPolicy:
    """Picks the width whose expected tokens most exceed what its time is worth.

    Args:
        widths: The widths that the engine can run, ascending from 1.
        token_cost: A fixed cost for each verified token, or `None` to measure the costs.
    """

    def __init__(self, widths: Sequence[int], token_cost: float | None) -> None:
        self._widths = tuple(widths)
        self._fixed = None if token_cost is None else linear_costs(widths, token_cost)
        self._measured = StepCosts(widths)
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)

    def costs(self, batch_size: int) -> list[float]:
        return self._fixed or self._measured.costs(batch_size)

    def speedup(self, batch_size: int) -> float:
        """What recent steps were expected to gain over plain ones, and at least 1."""
        progress, costs = self._progress[batch_bucket(batch_size)], self.costs(batch_size)
        time = sum(steps * costs[index] for index, steps in progress.steps.items())
        return max(progress.tokens / time, 1.0)

    def token_cost(self, batch_size: int) -> float:
        """What a verified token adds to a plain step, on average up to the widest."""
        return (self.costs(batch_size)[-1] - 1) / (self._widths[-1] - 1)

    def drafting_cost(self, batch_size: int) -> float:
        """The token cost to draft at.

        It is well under the real one, because a row that the batch's width leaves over is
        verified anyway, and only spares the drafter the tokens that have next to no chance.
        """
        return self.token_cost(batch_size) / 8

    def observe(self, timing: Timing, drafting_seconds: float | None) -> None:
        """Take in a step's duration, and the part of it that went to drafting, if it drafted."""
        self._measured.observe(timing)
        if drafting_seconds is not None and timing.seconds > 0:
            rest = drafting_seconds / timing.seconds / _IDLE_DRAFTING_BUDGET
            self._progress[batch_bucket(timing.batch_size)].rest = min(int(rest), _MAX_REST)

    def rests(self, batch_size: int) -> bool:
        """Whether this step should skip drafting and run at width 1. Call it once a step."""
        progress = self._progress[batch_bucket(batch_size)]
        if progress.idle_steps < _IDLE_STEPS or progress.idle_steps % (progress.rest + 1) == 0:
            return False
        progress.idle_steps += 1
        self._advance(progress, 0, 1.0, 1.0)
        return True

    def choose(self, probabilities: NDArray[np.float64]) -> int:
        """The width for drafts with these chances: [requests, widest - 1], zero past their ends."""
        batch_size = len(probabilities)
        progress = self._progress[batch_bucket(batch_size)]
        tokens, gains = self._weigh(probabilities)
        choice = gains.index(max(gains))
        progress.idle_steps = 0 if choice else progress.idle_steps + 1

        if self._fixed is None and not progress.probes:
            # A width that is never run is never measured, and would stay ruled out for good.
            probes = _probes(self._measured.stalest(batch_size), choice)
            price = sum(gains[choice] - gains[probe] for probe in probes)
            if price <= progress.probe_credit:
                progress.probe_credit -= price
                progress.probes = probes
        if progress.probes:
            choice = progress.probes.pop(0)
        self._advance(progress, choice, tokens[choice], self.costs(batch_size)[choice])
        return self._widths[choice]

    def best(self, probabilities: NDArray[np.float64]) -> int:
        """Like `choose`, for a step that is not timed: it neither probes nor is remembered."""
        _, gains = self._weigh(probabilities)
        return self._widths[gains.index(max(gains))]

    def _weigh(self, probabilities: NDArray[np.float64]) -> tuple[list[float], list[float]]:
        """For each width, a request's expected tokens, and their worth less the step's cost."""
        batch_size = len(probabilities)
        # The chances are multiples of 2**-15, so their sums are exact and alike on all ranks.
        accepted = [0.0, *probabilities.sum(axis=0).cumsum().tolist()]
        tokens = [1 + accepted[width - 1] / batch_size for width in self._widths]
        costs, speedup = self.costs(batch_size), self.speedup(batch_size)
        return tokens, [count / speedup - cost for count, cost in zip(tokens, costs, strict=True)]

    def _advance(self, progress: _Progress, choice: int, tokens: float, time: float) -> None:
        progress.tokens += tokens - progress.tokens / SPEEDUP_STEPS
        progress.steps = {i: steps - steps / SPEEDUP_STEPS for i, steps in progress.steps.items()}
        progress.steps[choice] = progress.steps.get(choice, 0) + 1
        progress.probe_credit = min(progress.probe_credit + _PROBE_BUDGET * time, self._widths[-1])
