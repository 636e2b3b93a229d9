"""What the steps of one batch bucket cost, as measured, and which of them to try out.

A cost is what something adds to a plain step, which has neither drafts nor a prefill, as a share of
that step at the batch's contexts.
"""

from typing import NamedTuple

import numpy as np

from echodraft.policy.choices import Catalogue, Choices
from echodraft.policy.contexts import ContextCosts
from echodraft.policy.costs import StepCosts, Timing
from echodraft.policy.noise import Noise
from echodraft.policy.probes import Probes, optimistic_choice
from echodraft.policy.ranking import Floats

MIN_TOKEN_COST = 0.001  # no row is verified for nothing
_DRAFTING_TIME_STEPS = 4
_LEAST_ROW_COST = 0.05  # in tokens, for ranking: even a free row keeps another token out of a graph
_FEW_DECODES = 0.1  # the share of steps with no prefill, under which prefills set the pace


class Rates(NamedTuple):
    """The costs of a batch's decode steps."""

    batch_size: int
    plain_seconds: float
    without_context: float  # the share of those that is not attention
    token: float  # one more draft token for every request, on average up to the widest step
    drafting: float
    drafting_deviation: float


class _Learner:
    def __init__(self, noise: Noise, contexts: ContextCosts, now: int) -> None:
        self.costs, self.probes, self.noise = StepCosts(noise, contexts), Probes(), noise
        self.steps, self.observed_at = 0, now


class Prices:
    """Steps with a prefill are learned apart from the rest: they run other kernels, and their times
    vary more. For each step that is planned, call `begin`, and then what else the plan needs.

    Args:
        noises: Of the server's steps without a prefill, and of those with one.
        now: Here and below, the steps that the server has planned.
    """

    def __init__(
        self, catalogue: Catalogue, noises: tuple[Noise, Noise], contexts: ContextCosts, now: int
    ) -> None:
        self._catalogue = catalogue
        self._decodes, self._prefills = (_Learner(each, contexts, now) for each in noises)
        self._drafting_seconds = 0.0
        self._rates: Rates | None = None
        # Of the last batch that was planned.
        self._learner, self._mean_context, self._longest = self._decodes, 0.0, 0.0

    def observe(self, timing: Timing, now: int) -> None:
        step, _, drafting_seconds, load = timing
        learner = self._prefills if load.prefill_rows else self._decodes
        features, is_new = self._catalogue.features(step, load.prefill_rows), learner.costs.is_new
        elapsed, learner.observed_at = now - learner.observed_at, now
        has_changed = learner.costs.observe(features, timing, elapsed)
        if has_changed:
            learner.probes.hurry()
        if has_changed or is_new:
            self._rates = None
        if drafting_seconds is not None:
            # One that is far above the last may be a stall.
            plain_seconds = (self._rates or self.rates(step.batch_size)).plain_seconds
            most = 3 * self._drafting_seconds + 0.05 * plain_seconds
            change = min(float(drafting_seconds), most) - self._drafting_seconds
            self._drafting_seconds += change / _DRAFTING_TIME_STEPS

    def rates(self, batch_size: int) -> Rates:
        """At the contexts of the last batch that was planned, and as they were known by then."""
        if self._rates is None or self._rates.batch_size != batch_size:
            choices, costs = self._catalogue.all_decodes(batch_size), self._decodes.costs
            length, context = choices.lengths.item(choices.widest), self._mean_context * batch_size
            short, plain, widest, unseen, deviation = costs.summary(
                choices.features, choices.widest, context, self._longest, length * context
            )
            token = max((widest / plain - 1) / length, MIN_TOKEN_COST) if length else 0.0
            drafting = max(self._drafting_seconds + unseen, 0) / plain
            self._rates = Rates(
                batch_size, plain, short / plain, token, drafting, deviation / plain
            )
        return self._rates

    def begin(self, has_prefill: bool, mean_context: float, longest: float) -> None:
        self._learner = self._prefills if has_prefill else self._decodes
        self._mean_context, self._longest, self._rates = mean_context, longest, None
        self._learner.steps += 1
        self._learner.probes.advance()

    def of_contexts(self, batch_size: int) -> tuple[float, float, float]:
        """The `reading`, `attending` and `row` that `ranking.weigh` takes."""
        rates = self.rates(batch_size)
        a_token = rates.plain_seconds / batch_size
        attending = self._learner.costs.attending / a_token
        row = max(rates.token - attending * self._mean_context, _LEAST_ROW_COST)
        return self._decodes.costs.reading / a_token, attending, row

    def of(self, choices: Choices, batch_size: int, draft_contexts: Floats) -> Floats:
        """What each choice adds to the narrowest."""
        costs = self._added(self._learner, choices, batch_size, draft_contexts)
        if self._learner is self._prefills and self._learner.costs.is_new:
            # Until such a step has been timed, its drafts cost no less than in a decode step.
            decodes = self._catalogue.all_decodes(batch_size)
            evenly = decodes.lengths * (self._mean_context * batch_size)
            ascending = decodes.totals.argsort(kind="stable")
            added = self._added(self._decodes, decodes, batch_size, evenly)[ascending]
            cheapest = np.minimum.accumulate(added[::-1])[::-1]
            least = np.interp(choices.lengths, decodes.lengths[ascending], cheapest)
            np.maximum(costs, least, out=costs)
        return costs

    def worth_beside_prefill(
        self, choices: Choices, batch_size: int, prefill_rows: int, decode_share: float
    ) -> float:
        """The share of its usual worth that a token has, if so many steps have no prefill.

        While nearly every step holds a prefill, those steps run however soon the decodes end. A
        token then saves its attention and one row of such a step, but no share of a plain step.
        """
        if decode_share >= _FEW_DECODES or self._prefills.costs.is_new:
            return 1.0
        a_row = choices.features.item(0, -1) / (batch_size + prefill_rows)
        a_share = self._catalogue.all_decodes(batch_size).features.item(0, -1) / batch_size
        lost = min(self.rates(batch_size).without_context, 1) * max(1 - a_row / a_share, 0)
        return 1 - lost * (1 - decode_share / _FEW_DECODES)

    def choose(
        self, choices: Choices, batch_size: int, worth: Floats, costs: Floats, best: int
    ) -> int:
        """The best step, or one whose time is worth knowing. `costs` are from the last `of`."""
        learner = self._learner
        if learner.noise.take_doubt():
            return choices.baseline
        if learner is self._prefills and learner.costs.is_new:
            return best
        if learner.steps % 2:
            unit = self.rates(batch_size).plain_seconds
            hoped_for = learner.costs.hoped_for(choices.features, best, unit)
            return optimistic_choice(worth, costs, hoped_for, best)
        if learner.probes.due:
            return learner.probes.choose(worth - costs, worth, choices.lengths, best)
        return best

    def _added(
        self, learner: _Learner, choices: Choices, batch_size: int, draft_contexts: Floats
    ) -> Floats:
        context, unit = self._mean_context * batch_size, self.rates(batch_size).plain_seconds
        costs = MIN_TOKEN_COST * choices.lengths
        learner.costs.raise_to_added(
            costs, choices.features, context, self._longest, draft_contexts, unit
        )
        return costs
