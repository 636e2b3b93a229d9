"""Choose one verify width for a whole batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.model import SPEEDUP_STEPS
from echodraft.policy.costs import StepCosts, Timing, batch_bucket, linear_costs

# [requests, widest - 1]: that each draft token is reached and accepted. Zero past a draft's end.
Probabilities = NDArray[np.float64]

_NUM_WIDTHS = 4
# Shares of the running time that may go to measuring widths that look worse than the best, and
# to drafting while no draft pays.
_PROBE_BUDGET = 0.005
_IDLE_DRAFTING_BUDGET = 0.005
_IDLE_STEPS = 16  # steps without a draft after which drafting backs off
_MAX_BACK_OFF = 32


def verify_widths(max_width: int) -> tuple[int, ...]:
    """A few widths from 1 to `max_width`, in even ratios. Each costs a set of graphs."""
    exponents = (index / (_NUM_WIDTHS - 1) for index in range(_NUM_WIDTHS))
    return tuple(sorted({round(max_width**exponent) for exponent in exponents}))


def _probes(stalest: int, choice: int) -> list[int]:
    """The steps that measure the stalest width, which takes a narrower one next to it."""
    if stalest > choice or choice == 0:
        return [max(stalest, 1)]
    return [0] if stalest in (0, choice) else [0, stalest]


@dataclass
class _History:
    """Recent steps of one batch bucket. Tokens are for one request."""

    tokens: float = 8.0
    # By width, so that their time is always taken at the latest costs, never at first guesses.
    steps: dict[int, float] = field(default_factory=lambda: {0: 8.0})
    probe_credit: float = 0.0
    probes: list[int] = field(default_factory=list)  # paid for, and still to run
    idle_steps: int = 0
    back_off: int = 0  # steps to skip between drafts, while idle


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
        self._history: defaultdict[int, _History] = defaultdict(_History)

    def costs(self, batch_size: int) -> list[float]:
        return self._fixed or self._measured.costs(batch_size)

    def speedup(self, batch_size: int) -> float:
        """What recent steps were expected to gain over plain ones, and at least 1."""
        history, costs = self._history[batch_bucket(batch_size)], self.costs(batch_size)
        time = sum(steps * costs[index] for index, steps in history.steps.items())
        return max(history.tokens / time, 1.0)

    def token_cost(self, batch_size: int) -> float:
        """What a verified token adds to a plain step, on average up to the widest."""
        return (self.costs(batch_size)[-1] - 1) / (self._widths[-1] - 1)

    def observe(self, timing: Timing) -> None:
        self._measured.observe(timing)
        if timing.drafting_seconds is not None and timing.seconds > 0:
            steps = timing.drafting_seconds / timing.seconds / _IDLE_DRAFTING_BUDGET
            history = self._history[batch_bucket(timing.batch_size)]
            history.back_off = min(int(steps), _MAX_BACK_OFF)

    def is_backing_off(self, batch_size: int) -> bool:
        """Whether this step should skip drafting, because no draft has paid of late."""
        history = self._history[batch_bucket(batch_size)]
        return history.idle_steps >= _IDLE_STEPS and history.idle_steps % (history.back_off + 1) > 0

    def skip_drafting(self, batch_size: int) -> None:
        """Account for a step that did so, and ran at width 1."""
        history = self._history[batch_bucket(batch_size)]
        history.idle_steps += 1
        self._advance(history, 0, 1.0, 1.0)

    def choose(self, probabilities: Probabilities) -> int:
        """The width to run next, which now and then is one that needs measuring."""
        batch_size = len(probabilities)
        history = self._history[batch_bucket(batch_size)]
        tokens, gains = self._weigh(probabilities)
        choice = gains.index(max(gains))
        history.idle_steps = 0 if choice else history.idle_steps + 1

        if self._fixed is None and not history.probes:
            # A width that is never run is never measured, and would stay ruled out for good.
            probes = _probes(self._measured.stalest(batch_size), choice)
            price = sum(gains[choice] - gains[probe] for probe in probes)
            if price <= history.probe_credit:
                history.probe_credit -= price
                history.probes = probes
        if history.probes:
            choice = history.probes.pop(0)
        self._advance(history, choice, tokens[choice], self.costs(batch_size)[choice])
        return self._widths[choice]

    def best(self, probabilities: Probabilities) -> int:
        """Like `choose`, for a step that is not timed: it neither probes nor is remembered."""
        _, gains = self._weigh(probabilities)
        return self._widths[gains.index(max(gains))]

    def _weigh(self, probabilities: Probabilities) -> tuple[list[float], list[float]]:
        """For each width, a request's expected tokens, and their worth less the step's cost."""
        batch_size = len(probabilities)
        # The probabilities are multiples of 2**-15, so their sums are exact and alike on all ranks.
        accepted = [0.0, *probabilities.sum(axis=0).cumsum().tolist()]
        tokens = [1 + accepted[width - 1] / batch_size for width in self._widths]
        costs, speedup = self.costs(batch_size), self.speedup(batch_size)
        return tokens, [count / speedup - cost for count, cost in zip(tokens, costs, strict=True)]

    def _advance(self, history: _History, choice: int, tokens: float, time: float) -> None:
        history.tokens += tokens - history.tokens / SPEEDUP_STEPS
        history.steps = {i: steps - steps / SPEEDUP_STEPS for i, steps in history.steps.items()}
        history.steps[choice] = history.steps.get(choice, 0) + 1
        history.probe_credit = min(history.probe_credit + _PROBE_BUDGET * time, self._widths[-1])
