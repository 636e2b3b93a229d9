"""The planner, the forecast and the agreement between ranks, with no engine."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from echodraft.policy.costs import Timing
from echodraft.policy.forecast import FINISHED, Forecast, LatestDrafts
from echodraft.policy.planner import Planner
from echodraft.policy.ranks import SharedTimings, on_first_rank
from echodraft.policy.shape import Shape

WIDTHS = (1, 2, 4, 9)
COPY, NOTHING = 0.97 ** np.arange(1, 9), np.zeros(8)
MIXED = np.array([COPY, NOTHING])


@pytest.mark.parametrize(
    ("shape", "graph_widths", "decodes_only", "lengths"),
    [
        (Shape.RAGGED, (), True, [8, 0]),
        (Shape.RAGGED, WIDTHS, True, [8, 8]),
        (Shape.RAGGED, WIDTHS, False, [8, 0]),
        (Shape.UNIFORM, (), True, [8, 8]),
        (Shape.UNIFORM, (), False, [8, 8]),
    ],
)
def test_lengths_differ_only_where_that_is_allowed_and_loses_no_graph(
    shape, graph_widths, decodes_only, lengths
):
    assert Planner(WIDTHS, shape, 0.1).plan(MIXED, graph_widths, decodes_only).tolist() == lengths


def test_a_width_with_no_graph_gives_way_to_the_next_that_has_one():
    assert Planner(WIDTHS, Shape.RAGGED, 0.1).plan(NOTHING[None], (4, 9)).tolist() == [3]


@given(
    st.sampled_from(Shape),
    st.sampled_from([None, 0.1]),
    st.lists(st.tuples(arrays(float, (3, 8), elements=st.floats(0, 1)), st.booleans()), max_size=6),
)
def test_no_plan_exceeds_the_shape(shape, cost, steps):
    planner = Planner(WIDTHS, shape, cost)
    for confidences, decodes_only in steps:
        planner.begin_drafting(3, decodes_only)
        widths = set(planner.plan(confidences.cumprod(axis=1), (), decodes_only) + 1)
        assert widths <= {Shape.FIXED: {9}, Shape.UNIFORM: {*WIDTHS}}.get(shape, {*range(1, 10)})
        assert len(widths) == 1 or shape is Shape.RAGGED


def test_rows_that_are_verified_anyway_are_drafted_at_a_lower_cost():
    assert Planner(WIDTHS, Shape.RAGGED, 0.1).begin_drafting(1) == pytest.approx(0.1)
    for planner in (
        Planner(WIDTHS, Shape.UNIFORM, 0.1),
        Planner(WIDTHS, Shape.RAGGED, 0.1, graphs=True),
        Planner(WIDTHS, Shape.RAGGED, 0.1, lagged=True),
        Planner(WIDTHS, Shape.FIXED, 0.1),
    ):
        assert planner.begin_drafting(1) < 0.02


def test_a_step_that_skipped_drafting_verifies_no_stale_draft():
    planner = Planner(WIDTHS, Shape.RAGGED, None)
    for step in range(100):
        if planner.begin_drafting(1) is None:
            break
        planner.observe(Timing(step, 1, planner.plan(NOTHING[None])[0] + 1, 1.0, 0.1))
    assert 16 <= step < 99
    assert planner.plan(COPY[None]).tolist() == [0]
    assert planner.begin_drafting(1, decodes_only=False) is not None


@pytest.mark.parametrize("kind", [LatestDrafts, Forecast])
def test_a_request_has_only_its_own_draft(kind):
    drafts = kind(3, 8)
    drafts.record(np.array([2, FINISHED]), np.array([COPY, 0.5 * COPY]))
    own, finished, new = drafts.probabilities(np.array([2, FINISHED, 0]))
    assert own == pytest.approx(COPY)
    assert finished.tolist() == new.tolist()
    assert new.sum() < 1
    drafts.forget(2)
    assert drafts.probabilities(np.array([2]))[0].tolist() == new.tolist()


def test_the_forecast_learns_what_follows_a_draft():
    forecast, request = Forecast(1, 8), np.array([0])
    for draft in [COPY, NOTHING] * 200:
        forecast.record(request, draft[None])
    assert forecast.probabilities(request)[0] == pytest.approx(COPY, abs=0.05)
    forecast.record(request, COPY[None])
    assert forecast.probabilities(request)[0] == pytest.approx(NOTHING, abs=0.05)


def two_ranks():
    sent = []

    def send(value, src):
        sent.append(value)
        return value

    return (
        SimpleNamespace(world_size=2, rank_in_group=0, broadcast_object=send),
        SimpleNamespace(world_size=2, rank_in_group=1, broadcast_object=lambda *_, src: sent.pop()),
    )


def test_only_the_first_rank_decides():
    first, second = two_ranks()
    assert on_first_rank(first, max, 1, 2) == on_first_rank(second, pytest.fail) == 2


def test_ranks_whose_clocks_differ_plan_alike():
    planners = [Planner(WIDTHS, Shape.UNIFORM, None) for _ in range(2)]
    ranks = [*zip(planners, map(SharedTimings, planners, two_ranks()), (0.01, 1.0), strict=True)]
    for step in range(200):
        widths = set()
        for planner, timings, token_seconds in ranks:
            timings.share(step)
            width = planner.plan(MIXED)[0] + 1
            timings.add(Timing(step, 2, width, 1 + token_seconds * width))
            widths.add(width)
        assert len(widths) == 1
    assert planners[1].token_cost(2) < 0.05
