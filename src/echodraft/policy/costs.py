"""What a step costs: the start-up profile, corrected by the steps that the server runs.

The profile knows neither the contexts, nor the host's work, nor which experts real tokens reach,
and all of those change. A Kalman filter therefore tracks the logarithm of a step's time over its
profile's, as a linear function of a few features. Unlike an average for each width, it learns from
any mix of steps, and knows how uncertain each cost is.
"""

import math
from typing import NamedTuple

import numpy as np

from echodraft.jit.compile import entry_point, helper
from echodraft.policy.noise import OUTLIER, Noise
from echodraft.policy.profile import Profile
from echodraft.policy.ranking import Floats
from echodraft.policy.shape import Graph, Server, Step

# For the weight of each feature, standard deviations: at first, of its drift in one step, and of
# its share in a sudden change. Rows and time are logarithms, over those of a plain step.
_INITIAL, _DRIFT, _SHARE = np.array(
    [
        (3.0, 0.005, 1.0),  # every step: contexts and the host's work
        (0.5, 0.002, 0.0),  # the batch size, within its bucket
        (0.1, 0.002, 0.0),  # it drafted, beyond the time that was measured for that
        (0.1, 0.002, 0.2),  # it verifies: other kernels than a plain step's
        (0.05, 0.001, 0.1),  # it has no graph of one width: others again
        (0.1, 0.002, 0.4),  # its rows
        (0.02, 0.0005, 0.1),  # their square
        (0.3, 0.004, 0.5),  # its profiled time
    ]
).T.copy()
_FEATURES, _DRAFTED, _ROWS = len(_INITIAL), 2, 5
_MAX_ELAPSED = 1000  # steps, past which a weight drifts no further

_OPTIMISM = 1.5  # standard deviations
# Errors of one sign are a change if they add up to so many standard deviations, fading by so much.
_CHANGE, _FADING = 7.5, 0.8
_LARGE_CHANGE, _MAX_CHANGE, _MAX_ERROR = 0.25, 2.0, 3.0
_EXPECTED_EXCESS = 0.75  # of a step over its profile: contexts may well double it


class Timing(NamedTuple):
    """One decode step, from the end of the step before to its own."""

    step: Step
    seconds: float
    # The part of that which plain decoding would not spend, if it drafted: on the drafter, and on
    # any wait for its input.
    drafting_seconds: float | None = None


def batch_bucket(batch_size: int) -> int:
    """Batches of 1, 2, 3-4, 5-8 requests and so on share what is learned."""
    return (batch_size - 1).bit_length()


def describe_step(step: Step, server: Server, profile: Profile) -> Floats:
    """The step's features, and last the logarithm of its profiled seconds."""
    size, plain = step.batch_size, server.uniform_step(step.batch_size, server.widths[0])
    seconds, rows = profile.seconds(step), math.log(max(step.rows / plain.rows, 1))
    verifies = step != plain
    return np.array(
        [
            1,
            math.log(size / 2 ** batch_bucket(size)),
            0,
            verifies,
            verifies and step.graph is not Graph.UNIFORM,
            rows,
            rows**2,
            math.log(seconds / profile.seconds(plain)),
            math.log(seconds),
        ]
    )


class StepCosts:
    """The costs of one batch bucket. Steps come as `describe_step` gives them.

    A cost is what something adds to a plain step, which neither drafts nor verifies, as a share
    of that step.
    """

    def __init__(self, noise: Noise) -> None:
        self._weights = np.append(np.zeros_like(_INITIAL), 1)  # the last is the profile's
        self._covariance = np.vstack([np.diag(_INITIAL**2), _INITIAL])  # the last row is scratch
        self._noise = noise
        self._drafting = 0.0
        self._errors = 0.0
        self._is_new = True

    @property
    def drafting(self) -> float:
        return max(self._drafting + self._weights.item(_DRAFTED), 0)

    @property
    def drafting_deviation(self) -> float:
        return math.sqrt(abs(self._covariance.item(_DRAFTED, _DRAFTED)))

    def seconds(self, step: Floats) -> float:
        return math.exp(step.dot(self._weights))

    def of(self, steps: Floats) -> Floats:
        """Of each of [steps, features], from which those of a plain step have been taken."""
        costs = np.empty(len(steps))
        _costs(self._weights, steps, costs)
        return costs

    def hoped_for(self, steps: Floats, reference: int) -> Floats:
        """As `of`, if each were as cheap beside the step of index `reference` as it may well be."""
        costs = np.empty(len(steps))
        _lower_bounds(self._weights, self._covariance, steps, reference, costs)
        return costs

    def observe(self, step: Floats, plain: Floats, timing: Timing, elapsed: int) -> bool:
        """Take in a step, `elapsed` steps after the last. Returns whether costs changed by much."""
        seconds = timing.seconds - (timing.drafting_seconds or 0)
        if not 0 < seconds < math.inf:
            return False
        step, time, rows = step.copy(), math.log(seconds), step.item(_ROWS)
        step[_DRAFTED] = timing.drafting_seconds is not None
        drift = float(min(elapsed, _MAX_ELAPSED))
        expected, variance = _predict(self._weights, self._covariance, step, drift)
        error, noise = time - expected, self._noise
        noise.measure(batch_bucket(timing.step.batch_size), rows, time - step.item(-1))
        if self._is_new:  # it may take far longer than its profile, and so may its rows
            self._is_new = False
            change = max(error - _EXPECTED_EXCESS, 0.0)
        elif noise.may_be_a_stall(rows, error):
            return False
        else:
            change = self._sudden_change(error, math.sqrt(variance + noise.deviation**2))
            error = min(max(error, -_MAX_ERROR), _MAX_ERROR)
        change = min(change, _MAX_CHANGE)
        _update(self._weights, self._covariance, step, error, noise.deviation, change)
        if timing.drafting_seconds is not None:
            share = timing.drafting_seconds / self.seconds(plain)
            self._drafting += (min(share, 3 * self._drafting + 0.05) - self._drafting) / 4
        return change > _LARGE_CHANGE

    def _sudden_change(self, error: float, deviation: float) -> float:
        """The size of an error that noise and drift cannot explain, or else 0."""
        surprise = error / deviation
        self._errors = _FADING * self._errors + min(max(surprise, -OUTLIER), OUTLIER)
        if abs(self._errors) <= _CHANGE and abs(surprise) <= OUTLIER + 1:
            return 0.0
        self._errors = 0.0
        return abs(error)


def compile_filter() -> None:
    """Compile now, so that no request waits for it."""
    costs, steps = StepCosts(Noise()), np.zeros((1, _FEATURES + 1))
    costs.observe(steps[0], steps[0], Timing(Step(1, 1, 1, Graph.NONE), 1.0), 1)
    costs.of(steps)
    costs.hoped_for(steps, 0)


@helper
def _dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@entry_point
def _costs(weights: Floats, steps: Floats, costs: Floats) -> None:
    for index in range(len(steps)):
        costs[index] = math.expm1(_dot(steps[index], weights))


@entry_point
def _lower_bounds(
    weights: Floats, covariance: Floats, steps: Floats, reference: int, costs: Floats
) -> None:
    for index in range(len(steps)):
        step, other, variance = steps[index], steps[reference], 0.0
        for row in range(_FEATURES):
            for column in range(_FEATURES):
                apart = (step[row] - other[row]) * (step[column] - other[column])
                variance += covariance[row, column] * apart
        costs[index] = math.expm1(_dot(step, weights) - _OPTIMISM * math.sqrt(abs(variance)))


@entry_point
def _predict(
    weights: Floats, covariance: Floats, step: Floats, elapsed: float
) -> tuple[float, float]:
    """Let the weights drift, and return the mean and the variance of the step's time."""
    variance = 0.0
    for row in range(_FEATURES):
        covariance[row, row] += _DRIFT[row] ** 2 * elapsed
        variance += step[row] * _dot(covariance[row], step)
    return _dot(step, weights), abs(variance)


@entry_point
def _update(
    weights: Floats, covariance: Floats, step: Floats, error: float, noise: float, change: float
) -> None:
    """After a `change`, any feature may be the cause. Steps of other sizes will tell which."""
    spread, variance = covariance[_FEATURES], noise**2
    for row in range(_FEATURES):
        covariance[row, row] += (_SHARE[row] * change) ** 2
        spread[row] = _dot(covariance[row], step)
        variance += spread[row] * step[row]
    for row in range(_FEATURES):
        weights[row] += spread[row] * error / variance
        for column in range(_FEATURES):
            covariance[row, column] -= spread[row] * spread[column] / variance
