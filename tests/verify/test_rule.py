"""Rounds worked out by hand, over a vocabulary of four."""

import inspect

import numpy as np
import pytest

from echodraft import DraftConfig, Drafter
from echodraft.verify import DraftProvider, decide, rule

P = [0.5, 0.25, 0.25, 0.0]
Q = [0.25, 0.5, 0.0, 0.25]
POISON = [np.nan] * 4


def summary(result):
    return result.proposed, result.accepted, result.stopped_on_rejection, result.emitted


def one(draft, u, resample=0.0, q=Q):
    return summary(decide([P], None if q is None else [q], [draft], [u], [resample]))


def test_a_draft_is_accepted_when_u_is_strictly_under_the_ratio():
    assert one(1, u=0.499) == (1, 1, False, (1,))  # the ratio is 0.25 / 0.5
    assert one(1, u=0.5) == (1, 0, True, (0,))
    assert one(0, u=0.999) == (1, 1, False, (0,))  # the ratio is 2
    assert one(3, u=0.0) == (1, 0, True, (0,))  # the ratio is 0


@pytest.mark.parametrize(("resample", "token"), [(0, 0), (0.499, 0), (0.5, 2), (1 - 2**-53, 2)])
def test_the_replacement_comes_from_the_positive_part_of_p_minus_q(resample, token):
    # That part is [0.25, 0, 0.25, 0].
    assert one(1, u=0.9, resample=resample) == (1, 0, True, (token,))


def test_a_draft_that_q_rules_out_is_rejected():
    assert one(2, u=0.0, resample=0.9) == (1, 0, True, (2,))
    assert one(3, u=0.0, resample=0.6, q=P) == (1, 0, True, (1,))  # nothing is left of p - q


@pytest.mark.parametrize(
    ("u", "resample", "emitted"), [(0.499, 0.0, 0), (0.5, 0.0, 1), (0.5, 0.499, 1), (0.5, 0.5, 2)]
)
def test_a_deterministic_drafter(u, resample, emitted):
    assert one(0, u, resample, q=None) == (1, emitted == 0, emitted != 0, (emitted,))


def rejection_in_the_middle(decide):
    """The third draft would pass on its own row."""
    return decide([P] * 3, [Q] * 3, [0, 1, 0], [0.9, 0.7, 0.0], [0.0, 0.8, 0.0])


def test_a_rejection_in_the_middle_ends_the_round():
    assert summary(rejection_in_the_middle(decide)) == (3, 1, True, (0, 2))


def test_the_mutant_that_carries_on_after_a_rejection_fails_that():
    source = inspect.getsource(decide)
    stop = "return Round(tokens, (*tokens[:index], replacement), stopped_on_rejection=True)"
    assert stop in source
    namespace = dict(vars(rule))
    exec(
        source.replace(stop, "tokens = (*tokens[:index], replacement, *tokens[index + 1 :])"),
        namespace,
    )
    assert rejection_in_the_middle(namespace["decide"]).emitted == (0, 2, 0)


def test_rows_that_are_not_needed_are_not_read():
    accepted = decide(np.array([P, P, POISON]), [Q, Q, POISON], [0, 0], [0.5, 0.5], [0, 0])
    assert summary(accepted) == (2, 2, False, (0, 0))
    assert summary(decide([P, POISON], [Q, POISON], [3, 0], [0, 0], [0, 0])) == (2, 0, True, (0,))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"drafts": []}, "at least one draft"),
        ({"drafts": [0.0, 1.0]}, "integers"),
        ({"p_rows": [P]}, "p_rows has 1 rows"),
        ({"q_rows": [Q]}, "q_rows has 1 rows"),
        ({"p_rows": P}, "must be .rows, vocabulary."),
        ({"drafts": [3, 4]}, "draft 4 is outside"),
        ({"drafts": [-1, 0]}, "draft -1 is outside"),
        ({"accept_uniforms": [0.5]}, "a value for each"),
        ({"accept_uniforms": [0.5, 1.0]}, "accept_uniforms must lie"),
        ({"accept_uniforms": [np.nan, 0.5]}, "accept_uniforms must lie"),
        ({"resample_uniforms": [0.5, -0.1]}, "resample_uniforms must lie"),
        ({"p_rows": [P, POISON]}, r"p_rows\[1\] holds"),
        ({"p_rows": [P, [1.1, -0.1, 0, 0]]}, r"p_rows\[1\] holds"),
        ({"p_rows": [P, [0] * 4]}, "no token any probability"),
        ({"q_rows": [[np.inf, 0, 0, 0], Q]}, r"q_rows\[0\] holds"),
        ({"q_rows": [Q, Q[:3]]}, "has shape"),
    ],
)
def test_bad_input_is_refused(change, cause):
    good = {"p_rows": [P, P], "q_rows": [Q, Q], "drafts": [0, 0]}
    uniforms = {"accept_uniforms": [0.5, 0.5], "resample_uniforms": [0.5, 0.5]}
    with pytest.raises(ValueError, match=cause):
        decide(**{**good, **uniforms, **change})


def test_over_a_grid_of_uniforms_the_emitted_token_follows_p_exactly():
    grid, shares = (np.arange(16) + 0.5) / 16, np.zeros(4)
    for draft, probability in enumerate(Q):
        for u in grid:
            for resample in grid:
                shares[one(draft, u, resample)[3]] += probability / 256
    assert shares.tolist() == P


def test_the_drafter_is_a_draft_provider():
    assert isinstance(Drafter(DraftConfig(memory_mb=0)), DraftProvider)
    assert not isinstance(object(), DraftProvider)


@pytest.mark.parametrize("value", [None, 0.5, {"a": 1}, {0.5}, [[1j] * 4], [1j], [[{}] * 4], [{}]])
@pytest.mark.parametrize("name", ["p_rows", "drafts", "accept_uniforms", "resample_uniforms"])
def test_an_argument_of_the_wrong_kind_is_named(name, value):
    call = {"p_rows": [P], "drafts": [0], "accept_uniforms": [0], "resample_uniforms": [0]}
    with pytest.raises(ValueError, match=name):
        decide(q_rows=None, **call | {name: value})
