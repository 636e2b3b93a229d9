"""The layout that the features' declarations give, and the checks on a vote source."""

import numba
import numpy as np
import pytest

from echodraft.drafting import features as f
from echodraft.drafting.host import candidates as c
from echodraft.drafting.host.state import CANDIDATES
from echodraft.drafting.prior import load_prior


@numba.njit
def vote(candidates, feature, value, group):
    c.vote(candidates[0], 0, feature, value, group)


@numba.njit
def set_position_feature(candidates, feature, value, group):
    c.set_position_feature(candidates[0], feature, value, group)


@numba.njit
def add_candidate(candidates, token):
    return c.add_candidate(candidates[0], token)


@pytest.fixture
def candidates():
    return np.zeros(1, CANDIDATES)


def test_each_value_of_each_feature_selects_its_own_row_of_the_prior(candidates):
    rows = []
    for feature, layout in enumerate(f.LAYOUTS):
        setter = vote if layout.per_candidate else set_position_feature
        for group, value in np.ndindex(layout.groups, layout.size):
            candidates[0] = np.zeros((), CANDIDATES)
            setter(candidates, feature, value, group)
            rows.append(
                max(candidates["vote_features"].max(), candidates["position_features"].max())
            )
    assert rows == list(range(len(load_prior()) - 1))


@pytest.mark.parametrize(
    ("per_candidate", "count"), [(True, f.NUM_CANDIDATE_FEATURES), (False, f.NUM_POSITION_FEATURES)]
)
def test_features_that_are_set_together_share_no_column(per_candidate, count):
    layouts = [layout for layout in f.LAYOUTS if layout.per_candidate == per_candidate]
    columns = [
        column
        for layout in layouts
        for column in {layout.column + g * layout.column_stride for g in range(layout.groups)}
    ]
    assert sorted(columns) == list(range(count))


@pytest.mark.parametrize(
    ("setter", "feature"), [(vote, f.MATCH_LENGTH), (set_position_feature, f.ORDER_TOTAL)]
)
def test_a_value_out_of_range_is_refused(candidates, setter, feature):
    layout = f.LAYOUTS[feature]
    for value, group in (-1, 0), (layout.size, 0), (0, -1), (0, layout.groups):
        with pytest.raises(IndexError, match="outside what"):
            setter(candidates, feature, value, group)
    assert not any(candidates.tobytes())


@pytest.mark.parametrize(("setter", "feature"), [(vote, f.DEPTH), (set_position_feature, f.SEEN)])
def test_a_feature_of_the_other_kind_is_refused(candidates, setter, feature):
    with pytest.raises(IndexError, match="or the reverse"):
        setter(candidates, feature, 0, 0)


def test_candidates_and_votes_cannot_overrun_their_arrays(candidates):
    tokens = list(range(f.MAX_CANDIDATES))
    assert [add_candidate(candidates, token) for token in tokens * 2] == tokens * 2
    with pytest.raises(IndexError, match="more candidates"):
        add_candidate(candidates, f.MAX_CANDIDATES)
    for _ in range(f.MAX_VOTES):
        vote(candidates, f.SEEN, 0, 0)
    with pytest.raises(IndexError, match="more features"):
        vote(candidates, f.SEEN, 0, 0)
