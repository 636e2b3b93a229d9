"""The closed loop, counted by hand, and echodraft in it."""

from dataclasses import replace

import numpy as np
import pytest

from echodraft import DraftConfig, Drafter
from echodraft.policy.profile import take_profile
from echodraft.policy.shape import Server, Shape
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.serving.loop import Scheduler, serve
from echodraft.tools.replay.serving.peers import Plain
from echodraft.tools.replay.serving.planned import Planned
from echodraft.tools.replay.simulate import replay
from tests.texts import phrases

CONFIG = DraftConfig(max_draft_tokens=8, memory_mb=1)
WAITS = Scheduler(overlap=False)


def turn(prompt, output):
    return Turn(np.array(prompt, np.int32), [*output])


def seconds(step, _contexts=()):
    return 1 + step.rows / 50


def planned(shape, lag, clients, config=CONFIG, **options):
    server = Server(shape, (1, 2, 4, 9), clients)
    profile = take_profile(server, lambda dummy: seconds(dummy.step))
    return Planned(server, profile, config, lag, **options)


@pytest.mark.parametrize(
    ("scheduler", "sizes"),
    [
        (WAITS, [2, 2, 2, 2, 1]),
        (Scheduler(), [2, 2, 2, 2, 2, 2]),
        (Scheduler(ends_by_length=True), [2, 2, 1, 2, 2]),
        (Scheduler(overlap=False, mixed_prefill=True), [2, 2, 1, 2, 2]),
    ],
)
def test_plain_decoding_counted_by_hand(scheduler, sizes):
    conversations = [[turn([0], range(3)), turn([0] * 7, range(3))], [turn([0], range(6))]]
    seen = []
    totals = serve(
        Plain(Server(Shape.FIXED, (1,), 2, {1: [4]})),
        [*conversations, [turn([0], [1])]],
        2,
        lambda step, contexts: seen.append((step.rows, contexts)) or 0.5,
        scheduler=scheduler,
    )
    assert [len(contexts) for _, contexts in seen] == sizes
    assert seen[:2] == [(4, [2, 2]), (4, [3, 3])]
    assert seen[2][0] == 4 + 7 * scheduler.mixed_prefill
    assert (totals.steps, totals.rows, totals.tokens) == (len(sizes), 4 * len(sizes), 9)
    assert (totals.throughput, totals.tpot) == (18 / len(sizes), 0.5)


def test_without_draining_the_load_never_drops():
    conversations = [[turn([0], range(size))] for size in (3, 50, 4)]
    method = Plain(Server(Shape.FIXED, (1,), 2))
    totals = serve(method, conversations, 2, seconds, scheduler=WAITS, drain=False)
    assert (totals.steps, totals.tokens) == (5, 10)


@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_at_a_fixed_shape_it_takes_the_steps_that_the_library_does(shape):
    config = replace(CONFIG, shape=shape, token_cost=0)
    turns = [turn(phrases(40, seed), phrases(80, seed + 1)) for seed in range(4)]
    tally = replay(Drafter(config), turns)
    totals = serve(planned(Shape.FIXED, 0, 1, config), [turns], 1, seconds, scheduler=WAITS)
    assert (totals.steps, totals.tokens) == (tally.steps, tally.tokens)
    assert (totals.draft_tokens, totals.rows) == (tally.verified, 9 * tally.steps)
    assert tally.tokens_per_step > 1.3


def test_a_draft_past_the_end_is_paid_for_unless_the_engine_cuts_it():
    def rows(ends_by_length):
        scheduler = Scheduler(False, ends_by_length)
        copy = [[turn([*range(50), *range(20)], range(20, 24))]]
        totals = serve(planned(Shape.RAGGED, 0, 1), copy, 1, seconds, scheduler=scheduler)
        assert (totals.steps, totals.tokens) == (1, 3)
        return totals.rows

    assert (rows(False), rows(True)) == (9, 3)


def test_the_schedulers_limit_holds_for_lengths_set_on_the_device():
    method = planned(Shape.DEVICE, 1, 2, max_draft=lambda _: 3)
    texts = [[turn(range(400), range(400))], [turn([0], range(1000, 2000))]]
    totals = serve(method, texts, 2, seconds, scheduler=WAITS, drain=False)
    assert 100 <= totals.steps < 120


def flickering(seed):
    """Short copies from the prompt, between stretches of new tokens."""
    rng = np.random.default_rng(seed)
    prompt, output = rng.integers(100_000, size=300).tolist(), []
    for start in rng.integers(280, size=8):
        output += prompt[start : start + 20] + rng.integers(100_000, size=rng.integers(20)).tolist()
    return [turn(prompt, output)]


def test_each_shape_gains_on_the_last_and_a_lag_costs():
    def rate(shape, lag):
        texts = map(flickering, range(96))
        return serve(planned(shape, lag, 32), texts, 32, seconds, drain=False).throughput

    rates = [rate(shape, 1) for shape in Shape] + [rate(Shape.RAGGED, 0)]
    assert rates[:4] == sorted(rates[:4])
    assert min(rates[3:]) > 1.02 * rates[2]


def test_drafting_is_charged_and_skipped_where_it_gains_nothing():
    noise = [[turn([0], range(1000 * n, 1000 * n + 600))] for n in range(4)]
    totals = serve(planned(Shape.DEVICE, 1, 4), noise, 4, seconds, lambda _: 0.1)
    assert 0 < totals.drafting_steps < totals.steps / 10
    spent = totals.steps + totals.rows / 50 + 0.1 * totals.drafting_steps
    assert totals.seconds == pytest.approx(spent)


@pytest.mark.parametrize("lag", [0, 1, 2])
def test_drafts_and_timings_reach_the_planner_late(lag):
    method, calls = planned(Shape.DEVICE, lag, 1), []
    for name in "record", "plan", "observe":
        real = getattr(method.planner, name)
        setattr(method.planner, name, lambda *a, f=real, n=name, **k: calls.append(n) or f(*a, **k))
    serve(method, [[turn(range(99), range(99))]], 1, seconds)
    # A step's time comes with the drafts that follow it, so one plan later than its own drafts.
    assert calls[: lag + 5] == ["plan"] * lag + ["record", "plan", "record", "observe", "plan"]
