"""Sharing rows out by the drafts' probabilities, or by a forecast of them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from echodraft.policy.forecast import FINISHED, Forecast, LatestDrafts, share_out

COPY, NOTHING = 0.97 ** np.arange(1, 9), np.zeros(8)
FULL, NONE = np.array([8]), np.array([], int)
# As the drafter gives them.
DRAFTS = arrays(int, (5, 8), elements=st.integers(0, 2**15)).map(lambda a: -np.sort(-a) / 2**15)


def alike(size):
    """Requests that count, are worth and rank the same, with one token of context."""
    return np.ones((4, size))


def expected(drafts, indices):
    return drafts.outlook(np.array(indices), alike(len(indices)), FULL, NONE).accepted.item()


@given(DRAFTS, st.integers(0, 45), st.integers(0, 9))
def test_the_likeliest_tokens_get_the_rows(drafts, total, limit):
    allowed = drafts[:, :limit]
    ranked = np.argsort(-allowed.ravel(), kind="stable")[: min(total, np.count_nonzero(allowed))]
    lengths = np.bincount(ranked // max(allowed.shape[1], 1), minlength=5)
    assert share_out(drafts, total, limit).tolist() == lengths.tolist()


@given(DRAFTS)
def test_the_outlook_is_the_sum_of_those_tokens(drafts):
    latest, totals = LatestDrafts(5, 8), np.arange(45)
    latest.record(np.arange(5), drafts)
    outlook = latest.outlook(np.arange(5), alike(5), np.array([0, 3]), totals).accepted
    best = [np.sort(drafts.ravel())[::-1][:total].sum() for total in totals]
    assert outlook == pytest.approx([0, drafts[:, :3].sum(), *best], abs=0.04)


@pytest.mark.parametrize("drafts", [LatestDrafts(3, 8), Forecast(3, 8)])
def test_a_request_has_only_its_own_draft(drafts):
    drafts.record(np.array([2, FINISHED]), np.array([COPY, COPY]))
    assert expected(drafts, [2]) > 2 * expected(drafts, [0])
    assert expected(drafts, [FINISHED]) == expected(drafts, [0])
    drafts.forget(2)
    assert expected(drafts, [2]) == expected(drafts, [0])


def test_the_forecast_learns_what_follows_a_draft():
    forecast, request = Forecast(1, 8), np.array([0])
    for draft in [COPY, NOTHING] * 200:
        forecast.record(request, draft[None])
    assert expected(forecast, [0]) == pytest.approx(COPY.sum(), abs=0.2)
    forecast.record(request, COPY[None])
    assert expected(forecast, [0]) == pytest.approx(0, abs=0.2)


@pytest.mark.parametrize(
    ("on_device", "size", "share"), [(False, 64, 0.25), (True, 64, 1), (True, 1, 0.25)]
)
def test_only_the_device_finds_the_requests_that_turn_out_to_have_a_copy(on_device, size, share):
    forecast, requests = Forecast(64, 8), np.arange(64)
    random = np.random.default_rng(0)
    for _ in range(200):
        forecast.record(requests, (random.random((64, 1)) < 0.25) * np.full(8, 0.999))
    outlook = forecast.device_outlook if on_device else forecast.outlook
    [accepted] = outlook(requests[:size], alike(size), NONE, np.array([size])).accepted
    assert accepted / size == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(
    ("indices", "shape"), [([0, 1], (2, 7)), ([0, 1], (1, 8)), ([0, 9], (2, 8))]
)
def test_drafts_that_do_not_fit_never_reach_compiled_code(indices, shape):
    with pytest.raises((ValueError, IndexError)):
        Forecast(2, 8).record(np.array(indices), np.zeros(shape))
