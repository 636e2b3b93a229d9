"""Measuring step costs and choosing widths, on simulated devices."""

import numpy as np
import pytest

from echodraft.policy.costs import StepCosts, Timing
from echodraft.policy.widths import WidthPolicy, verify_widths

WIDTHS = (1, 2, 5, 12)
GPU = {1: 1, 2: 1, 5: 1.02, 12: 1.1}
CPU = {1: 1, 2: 1.5, 5: 1.7, 12: 2.3}
SATURATED = {1: 1, 2: 1.9, 5: 4.6, 12: 11}
COPY = 0.97 ** np.arange(1, 12)
PROSE = 0.25 ** np.arange(1, 12)
NOTHING = np.zeros(11)


class Engine:
    """Step times are noisy, grow with the context, and now and then stall."""

    def __init__(self):
        self.policy, self.step = WidthPolicy(WIDTHS, None), 0
        self.random = np.random.default_rng(0)

    def run(self, device, probabilities, steps, batch_size=4, drafting=0.0):
        """The widths chosen, and the speed-up."""
        widths, tokens, time = [], 0.0, 0.0
        for _ in range(steps):
            if skips := self.policy.is_backing_off(batch_size):
                self.policy.skip_drafting(batch_size)
            width = 1 if skips else self.policy.choose(np.tile(probabilities, (batch_size, 1)))
            self.step += 1
            cost = device[width] + (0 if skips else drafting)
            pace = 0.01 * (1 + self.step / 500) * self.random.normal(1, 0.02)
            seconds = cost * pace * (10 if self.random.random() < 0.02 else 1)
            drafting_seconds = None if skips else drafting * pace
            self.policy.observe(Timing(self.step, batch_size, width, seconds, drafting_seconds))
            widths.append(width)
            tokens += 1 + probabilities[: width - 1].sum()
            time += cost
        return widths, tokens / time


@pytest.mark.parametrize(
    ("widest", "widths"), [(2, (1, 2)), (4, (1, 2, 3, 4)), (12, WIDTHS), (32, (1, 3, 10, 32))]
)
def test_the_widths_are_few_and_have_both_ends(widest, widths):
    assert verify_widths(widest) == widths


@pytest.mark.parametrize(
    ("cost", "probabilities", "width"),
    [
        (0, PROSE, 12),
        (0, NOTHING, 1),
        (0.1, PROSE, 2),
        (0.3, PROSE, 1),
        (0.3, COPY, 12),
        (1, COPY, 1),
    ],
)
def test_a_fixed_cost(cost, probabilities, width):
    assert WidthPolicy(WIDTHS, cost).choose(probabilities[None]) == width


def test_one_good_draft_does_not_widen_a_large_batch():
    policy = WidthPolicy(WIDTHS, 0.1)
    assert policy.choose(np.array([COPY, NOTHING])) == 12
    assert policy.choose(np.array([COPY, *[NOTHING] * 31])) == 1


@pytest.mark.parametrize("device", [GPU, CPU, SATURATED], ids=["gpu", "cpu", "saturated"])
@pytest.mark.parametrize("probabilities", [COPY, PROSE, NOTHING], ids=["copy", "prose", "nothing"])
def test_it_comes_close_to_the_best_width_on_any_device(device, probabilities):
    best = max((1 + probabilities[: width - 1].sum()) / device[width] for width in WIDTHS)
    assert Engine().run(device, probabilities, 3000)[1] > 0.97 * best


def test_drafts_come_back_when_the_device_frees_up():
    engine = Engine()
    assert np.median(engine.run(SATURATED, PROSE, 2000)[0]) == 1
    assert np.median(engine.run(GPU, PROSE, 4000)[0][-500:]) > 1


def test_each_batch_size_has_its_own_costs():
    engine = Engine()
    for _ in range(20):
        small = engine.run(GPU, PROSE, 100, batch_size=1)[0]
        large = engine.run(SATURATED, PROSE, 100, batch_size=200)[0]
    assert np.median(small) > 1
    assert np.median(large) == 1


def test_drafting_backs_off_while_it_does_not_pay_and_resumes_when_it_does():
    engine = Engine()
    assert engine.run(SATURATED, NOTHING, 3000, drafting=0.1)[1] > 0.98
    assert 12 in engine.run(CPU, COPY, 3000, drafting=0.1)[0]


def test_costs_are_measured_through_drift():
    costs = StepCosts(WIDTHS)
    for step, width in enumerate([1, 2, 1, 5, 12] * 20):
        costs.observe(Timing(step, 8, width, CPU[width] * 1.002**step))
    assert costs.costs(7) == pytest.approx(list(CPU.values()), rel=0.01)


@pytest.mark.parametrize("second", [Timing(50, 8, 12, 9.0), Timing(2, 5, 12, 9.0)])
def test_unlike_steps_are_not_compared(second):
    costs = StepCosts(WIDTHS)
    before = costs.costs(8)
    costs.observe(Timing(1, 8, 1, 1.0))
    costs.observe(second)
    assert costs.costs(8) == before


def test_a_width_that_is_chosen_before_it_is_measured_is_not_kept():
    engine = Engine()
    engine.run(SATURATED, NOTHING, 1)
    engine.run(SATURATED, COPY, 2)
    widths, _ = engine.run(SATURATED, PROSE, 300)
    assert widths[-100:].count(1) > 90
