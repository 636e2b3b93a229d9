"""Decide how many draft tokens a step verifies, and whether it drafts at all.

Time is in plain steps, and tokens are those of one request.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from echodraft.policy.candidates import Candidate, candidates, keeping_full_graphs
from echodraft.policy.costs import StepCosts, Timing, batch_bucket, compile_filter, describe_step
from echodraft.policy.forecast import Floats, Forecast, Indices, LatestDrafts, Probabilities
from echodraft.policy.head import SureCopies
from echodraft.policy.noise import Noise
from echodraft.policy.probes import Probes, optimistic_choice
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Server, Shape, Step

# The planner cuts the drafts, and some rows are verified anyway. So the drafter is given a share
# of the token cost, and leaves out only tokens with next to no probability.
_DRAFTER_COST_SHARE = 1 / 8
_MIN_TOKEN_COST = 0.001  # if it is measured: no row is verified for nothing
_SPEEDUP_STEPS = 128
_PLAIN_STEPS = 8.0  # that the speed-up starts from
_HEAD_TIME_STEPS = 16

# Drafting spends a credit that its gains pay into, and is skipped while that is used up.
_IDLE_DRAFTING_BUDGET = 0.003  # of the running time, to notice when it would pay again
_MAX_DRAFTING_CREDIT = 2.0
_MAX_SKIPPED = 64


class Plan(NamedTuple):
    """What the next step verifies."""

    step: Step  # how it runs, if it only decodes
    draft_tokens: int  # in all
    lengths: Indices | None  # [requests], or `None` for the device to share `draft_tokens` out


@dataclass
class _Bucket:
    """What is known of recent batches of similar size."""

    costs: StepCosts
    observed_at: int
    steps: int = 0
    probes: Probes = field(default_factory=Probes)
    drafting_credit: float = _MAX_DRAFTING_CREDIT
    # Fading sums of what steps were expected to give and to take.
    tokens: float = _PLAIN_STEPS
    time: float = _PLAIN_STEPS
    head_seconds: float = 0.0


class _Choices:
    """The candidates for one batch size, as arrays. `features` are [candidates, features]."""

    def __init__(self, found: list[Candidate], features: Floats, head_steps: int) -> None:
        self.found = found
        self.plain, self.features = features[0], features - features[0]
        totals = np.array([each.draft_tokens for each in found])
        self.uniform_lengths = np.array([each.step.width - 1 for each in found if each.step.width])
        self.ragged_totals = totals[len(self.uniform_lengths) :]
        self.lengths = (totals - totals[0]) / found[0].step.batch_size  # beyond the narrowest's
        self.least_costs = _MIN_TOKEN_COST * self.lengths
        self.ascending = totals.argsort(kind="stable")
        self.widest = int(totals.argmax())
        # The step without our drafter: the narrowest, or a draft head's own.
        self.baseline = max(int((self.uniform_lengths <= head_steps).sum()) - 1, 0)


class Planner:
    """Picks the step whose expected tokens most exceed what its time is worth.

    Given the same calls, two planners decide alike. Requests go by their index in the engine's
    request table, which is below `max_requests`.

    Args:
        costs: The server's profile, or a fixed cost for each verified token.
        lagged: Whether a step is planned before its drafts reach the host.
        head_steps: In joint drafting, the draft head's own length, for which the server must have a
            width. A step that skips our drafter is then the head's own.

    Attributes:
        max_draft: The longest draft that any step may verify.
    """

    def __init__(
        self,
        server: Server,
        costs: Profile | float,
        max_requests: int,
        *,
        lagged: bool = False,
        head_steps: int = 0,
    ) -> None:
        self.server, self.max_requests = server, max_requests
        self._head_steps = head_steps
        self._sure_copies = SureCopies(max_requests, head_steps)
        self._profile = self._measured = costs if isinstance(costs, Profile) else None
        self._fixed_cost = 0.0 if isinstance(costs, Profile) else costs
        self._on_device = lagged and server.shape is Shape.DEVICE
        self.max_draft = self._max_draft = server.widths[-1] - 1
        self._drafts = (
            Forecast(max_requests, self._max_draft, self._on_device)
            if lagged
            else LatestDrafts(max_requests, self._max_draft)
        )
        self._noise = Noise()
        self._buckets: dict[int, _Bucket] = {}
        self._choices = lru_cache(maxsize=2048)(self._make_choices)
        self._features = lru_cache(maxsize=8192)(self._describe)
        if self._profile is not None:
            compile_filter()
            optimistic_choice(np.zeros(1), np.zeros(1), np.zeros(1), 0)
        self._steps = 0
        self._skipped = 0  # steps in a row that did not draft
        self._has_new_drafts = False  # since the last plan

    def set_limits(self, max_draft: int | None, token_cost: float | None) -> None:
        """Take new flags between steps. `None` is "auto", which for the cost needs a profile."""
        self.max_draft = self._max_draft if max_draft is None else min(max_draft, self._max_draft)
        if token_cost is None and self._measured is None:
            raise ValueError("the token cost cannot be measured without a profile")
        profile = self._measured if token_cost is None else None
        if profile is not self._profile:
            self._choices.cache_clear()
        if profile is not self._profile or (token_cost or 0.0) != self._fixed_cost:
            for bucket in self._buckets.values():  # its speed-up was that at another cost
                bucket.tokens = bucket.time = _PLAIN_STEPS
        self._profile, self._fixed_cost = profile, token_cost or 0.0

    def token_cost(self, batch_size: int) -> float:
        """What a verified token adds to a plain step, on average up to the widest."""
        choices = self._all_choices(batch_size)
        if self._profile is None or not choices.widest:
            return self._fixed_cost
        cost = self._bucket(batch_size).costs.of(choices.features[choices.widest, None]).item()
        return max(cost / choices.lengths.item(choices.widest), _MIN_TOKEN_COST)

    def speedup(self, batch_size: int) -> float | None:
        """What recent steps of about this size were expected to gain over plain decoding."""
        if self._head_steps and self._profile is None:
            return None  # a fixed token cost says nothing of the head's
        bucket = self._bucket(batch_size)
        speedup = bucket.tokens / bucket.time
        if bucket.head_seconds:
            # The head's passes are part of every step that is timed, but not of plain decoding.
            step = bucket.costs.seconds(self._all_choices(batch_size).plain)
            speedup *= max(1 - bucket.head_seconds / step, 0)
        return speedup

    def head_steps(self, indices: Indices) -> int:
        """The tokens that the head should draft for this batch. Call it after `begin_drafting`."""
        steps = self._head_steps if self._skipped else self._sure_copies.head_steps(indices)
        return min(steps, self.max_draft)

    def observe_head(self, batch_size: int, seconds: float) -> None:
        """Take in the head's part of a timed step. Only `speedup` uses it, so ranks may differ."""
        bucket = self._bucket(batch_size)
        weight = 1 / _HEAD_TIME_STEPS if bucket.head_seconds else 1
        bucket.head_seconds += weight * (seconds - bucket.head_seconds)

    def forget(self, index: int) -> None:
        """A new request has taken this index."""
        self._drafts.forget(index)
        self._sure_copies.forget(index)

    def record(self, indices: Indices, probabilities: Probabilities) -> None:
        """Take in the latest drafts that have reached the host. An index may be `FINISHED`."""
        probabilities = probabilities[:, : self._max_draft]  # the drafter may make longer ones
        self._drafts.record(indices, probabilities)
        self._has_new_drafts = True
        if self._head_steps:
            self._sure_copies.record(indices, probabilities, self.max_draft)

    def observe(self, timing: Timing) -> None:
        """Take in the duration of a step that only decoded, whether or not it was planned."""
        if self._profile is None:
            return
        size = timing.step.batch_size
        bucket, plain = self._bucket(size), self._all_choices(size).plain
        elapsed, bucket.observed_at = self._steps - bucket.observed_at, self._steps
        if bucket.costs.observe(self._features(timing.step), plain, timing, elapsed):
            bucket.probes.hurry()

    def begin_drafting(self, batch_size: int) -> float | None:
        """The token cost to draft at, or `None` to skip drafting. Call it before each plan."""
        if not self.max_draft:
            self._skipped = _MAX_SKIPPED
            return None
        skipped, self._skipped = self._skipped, 0
        if self.server.shape is Shape.FIXED:
            return 0.0
        if self._profile is not None:
            bucket = self._bucket(batch_size)
            bucket.drafting_credit += _IDLE_DRAFTING_BUDGET
            if bucket.drafting_credit < 0 and skipped < _MAX_SKIPPED:
                self._skipped = skipped + 1
                return None
            # With its deviation, so that a small gain is checked against steps that do not draft.
            cost = bucket.costs.drafting + bucket.costs.drafting_deviation
            floor = -_MAX_SKIPPED * _IDLE_DRAFTING_BUDGET
            bucket.drafting_credit = max(bucket.drafting_credit - cost, floor)
        return self.token_cost(batch_size) * _DRAFTER_COST_SHARE

    def plan(
        self,
        indices: Indices,
        prefill_rows: int = 0,
        max_draft: int | None = None,
        uniform: bool = False,
    ) -> Plan:
        """Plan the next step of these decoding requests.

        Args:
            prefill_rows: The step's other rows. With any, it replays no full graph.
            max_draft: A limit on each request's length, below the server's own.
            uniform: Whether this step must have one width, as one that verifies trees must.
        """
        size = len(indices)
        limit = self.max_draft if max_draft is None else min(max_draft, self.max_draft)
        if prefill_rows and not self.server.drafts_beside_prefill:
            limit = 0
        choices, bucket = self._choices(size, limit, prefill_rows > 0, uniform), self._bucket(size)
        self._steps += 1
        bucket.steps += 1
        bucket.probes.advance()
        choice = baseline = choices.baseline
        tokens, time = 1.0, 1.0
        # Drafts that come in while drafting is skipped tell whether to take it up again.
        if self._has_new_drafts or not self._skipped or baseline:
            is_news, self._has_new_drafts = self._has_new_drafts or not self._skipped, False
            outlook = self._drafts.outlook(indices, choices.uniform_lengths, choices.ragged_totals)
            costs = self._costs(choices, bucket, prefill_rows)
            worth = outlook / (size * max(bucket.tokens / bucket.time, 1))
            gains = worth - costs
            best = int(gains.argmax())
            if is_news:
                gain = self._gain(outlook / size, costs, best, baseline)
                bucket.drafting_credit = min(bucket.drafting_credit + gain, _MAX_DRAFTING_CREDIT)
            if not self._skipped:
                choice = best
                if self._profile is not None and not prefill_rows:  # only such a step is timed
                    if bucket.steps % 2:
                        hoped_for = bucket.costs.hoped_for(choices.features, best)
                        choice = optimistic_choice(worth, costs, hoped_for, best)
                    elif bucket.probes.due:
                        choice = bucket.probes.choose(gains, worth, choices.lengths, best)
                time += bucket.costs.drafting
            if choice or not self._skipped:
                tokens += outlook.item(choice) / size
                time += costs.item(choice)
        bucket.tokens += tokens - bucket.tokens / _SPEEDUP_STEPS
        bucket.time += time - bucket.time / _SPEEDUP_STEPS
        return self._spell_out(choices.found[choice], indices, limit)

    def _gain(self, accepted: Floats, costs: Floats, best: int, baseline: int) -> float:
        """The time that the best step saves over the baseline, at the baseline's pace."""
        pace = (1 + accepted.item(baseline)) / (1 + costs.item(baseline)) if baseline else 1
        more_tokens = accepted.item(best) - accepted.item(baseline)
        return more_tokens / pace - (costs.item(best) - costs.item(baseline))

    def _costs(self, choices: _Choices, bucket: _Bucket, prefill_rows: int) -> Floats:
        """What each candidate adds to the narrowest."""
        if self._profile is None:
            return self._fixed_cost * choices.lengths
        if not prefill_rows:
            return np.maximum(bucket.costs.of(choices.features), choices.least_costs)
        # Such steps are not timed. Rows cost what the profile says at that size, and no less than
        # the cheapest decode step with as many.
        size = choices.found[0].step.batch_size
        decodes = self._all_choices(size)
        cheapest = np.minimum.accumulate(self._costs(decodes, bucket, 0)[decodes.ascending[::-1]])
        least = np.interp(choices.lengths, decodes.lengths[decodes.ascending], cheapest[::-1])
        seconds = self._profile.by_rows(prefill_rows + size * (1 + choices.lengths))
        return np.maximum((seconds - seconds[0]) / bucket.costs.seconds(decodes.plain), least)

    def _spell_out(self, candidate: Candidate, indices: Indices, limit: int) -> Plan:
        step, total = candidate
        size = step.batch_size
        if step.width is not None:
            return Plan(step, total, np.full(size, step.width - 1))
        if self._on_device:
            return Plan(step, total, None)
        lengths = self._drafts.lengths(indices, total, limit)
        planned, total, length = total, int(lengths.sum()), lengths.item(0)
        if total == size * length and length + 1 in self.server.widths and not np.ptp(lengths):
            return Plan(self.server.uniform_step(size, length + 1), total, lengths)
        return Plan(
            step if total == planned else self.server.ragged_step(size, total), total, lengths
        )

    def _all_choices(self, batch_size: int) -> _Choices:
        return self._choices(batch_size, self._max_draft, False, False)

    def _make_choices(
        self, batch_size: int, max_draft: int, with_prefill: bool, uniform: bool
    ) -> _Choices:
        server = self.server
        if uniform:
            server = replace(server, shape=min(server.shape, Shape.UNIFORM))
        if with_prefill:
            server = replace(server, uniform_graphs={}, ragged_graphs={}, piecewise_graphs=())
        found = candidates(server, batch_size, max_draft, self._head_steps)
        if self._profile is None:
            found = keeping_full_graphs(found)  # a fixed cost does not say what one is worth
        if self._profile is None or with_prefill:
            return _Choices(found, np.zeros((len(found), 0)), self._head_steps)
        features = np.array([self._features(each.step) for each in found])
        return _Choices(found, features, self._head_steps)

    def _describe(self, step: Step) -> Floats:
        assert self._profile is not None
        return describe_step(step, self.server, self._profile)

    def _bucket(self, batch_size: int) -> _Bucket:
        index = batch_bucket(batch_size)
        if index not in self._buckets:
            self._buckets[index] = _Bucket(StepCosts(self._noise), observed_at=self._steps)
        return self._buckets[index]
