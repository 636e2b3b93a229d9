"""`Drafter.propose_jointly`: one chain from a draft head's tokens and ours."""

import copy
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echodraft import Draft, DraftConfig, Drafter
from echodraft.drafting.backend import HeadDrafts
from echodraft.drafting.host.backend import HostBackend
from echodraft.tools.replay.simulate import Tally, accepted_path
from tests.texts import phrases

CONFIG = DraftConfig(max_draft_tokens=8, token_cost=0.02, memory_mb=1, vocab_size=5000)
TEXT = [*range(100, 160)]
WRONG = 4999


def draft_for(prompt, chain, drafter=None, **options):
    drafter = drafter or Drafter(CONFIG)
    drafter.start("a", prompt)
    [draft] = drafter.propose_jointly(["a"], [chain], **options)
    drafter.finish("a")
    return draft


def serve(drafter, text, head, tally=None, **options):
    """`head(position)` is the head's token there. Returns the tally."""
    tally, done = tally or Tally(), 1
    drafter.start(0, text[:done])
    while done < len(text):
        chain = [head(position) for position in range(done, min(done + 3, len(text)))]
        [draft] = drafter.propose_jointly([0], [chain], **options)
        path = accepted_path(draft, text[done:-1])
        tally.count_step(draft, path)
        drafter.extend(0, text[done : done + len(path) + 1])
        done += len(path) + 1
    drafter.finish(0)
    return tally


def head_for(text, accuracy, seed=0):
    right = np.random.default_rng(seed).random(len(text)) < accuracy
    return lambda position: text[position] if right[position] else WRONG


@pytest.mark.parametrize("token_cost", [0, 1000])
def test_with_nothing_to_add_the_draft_is_the_heads_own(token_cost):
    draft = draft_for(TEXT, [7, 8, 9], token_cost=token_cost)
    assert isinstance(draft, Draft)
    assert (draft.tokens, draft.parents, draft.from_head) == ([7, 8, 9], [-1, 0, 1], [True] * 3)
    assert 1 > draft.probabilities[0] > draft.probabilities[1] > draft.probabilities[2] > 0
    assert draft_for(TEXT, [7, 8, 9], max_tokens=2).tokens == [7, 8]


def test_a_copy_goes_on_from_the_end_of_the_heads_chain():
    draft = draft_for([*TEXT, 1, *TEXT[:40]], TEXT[40:43])
    assert (draft.tokens, draft.from_head) == (TEXT[40:48], [True] * 3 + [False] * 5)


def test_a_copy_that_begins_within_the_heads_chain_is_found():
    draft = draft_for([*TEXT, 1, 2], [3, *TEXT[:3]], token_cost=0)
    assert draft.tokens == [3, *TEXT[:7]]


def test_a_sure_copy_takes_over_and_a_long_shot_does_not():
    draft = draft_for([*TEXT, 1, *TEXT[:40]], [TEXT[40], 7, 8])
    assert (draft.tokens, draft.from_head) == (TEXT[40:48], [True] + [False] * 7)
    assert draft_for([*TEXT, 1, TEXT[0]], [7, 8]).tokens == [7, 8]


@given(st.lists(st.integers(0, 4), max_size=50), st.sampled_from([0, 0.1]))
def test_with_no_chain_from_the_head_the_draft_is_ours(prompt, token_cost):
    drafter = Drafter(DraftConfig(memory_mb=0, token_cost=token_cost))
    drafter.start(0, prompt)
    [ours], [joint] = drafter.propose([0]), drafter.propose_jointly([0], [[]])
    assert (joint.tokens, joint.probabilities) == (ours.tokens, ours.probabilities)
    assert not any(joint.from_head)


@pytest.mark.parametrize("accuracy", [0, 0.4, 0.8, 0.98])
@pytest.mark.parametrize("sampled", [False, True])
def test_any_head_is_calibrated_and_the_merge_is_never_behind(accuracy, sampled):
    text = phrases(8000, seed=1)
    head = head_for(text, accuracy)
    merged = serve(Drafter(CONFIG), text, head, sampled=sampled, token_cost=0)
    ours, alone = Drafter(CONFIG), Tally()
    ours.propose_jointly = lambda ids, _: ours.propose(ids, token_cost=0)
    serve(ours, text, head, alone)
    head_alone = sum(accuracy**steps for steps in range(4))
    assert merged.calibration_error < alone.calibration_error + 0.02
    # A sampled head is replaced only where that is sure to gain.
    assert merged.tokens_per_step > 0.99 * max(1 if sampled else alone.tokens_per_step, head_alone)
    if accuracy >= 0.8:
        assert merged.tokens_per_step > 1.15 * max(alone.tokens_per_step, head_alone)


def test_the_counts_follow_a_head_that_changes():
    drafter, rng = Drafter(CONFIG), random.Random(0)
    for accuracy in 0.9, 0.2, 0.9:
        text = [rng.randrange(WRONG) for _ in range(8000)]
        serve(drafter, text, head_for(text, accuracy))
        assert draft_for([1], [2], drafter).probabilities[0] == pytest.approx(accuracy, abs=0.08)


def test_the_heads_confidence_is_learned_and_not_believed():
    drafter, rng = Drafter(DraftConfig(memory_mb=0)), random.Random(0)
    for number in range(400):
        confidence = rng.choice([0.1, 0.9])
        drafter.start(number, [1])
        drafter.propose_jointly([number], [[2]], head_confidences=[[confidence]])
        drafter.extend(number, [3 if rng.random() < confidence else 2])
        drafter.finish(number)
    modest, boastful = (draft_for([1], [2], drafter, head_confidences=[[c]]) for c in (0.1, 0.9))
    assert modest.probabilities[0] > 0.8
    assert boastful.probabilities[0] < 0.2


def test_nothing_at_a_position_depends_on_the_token_that_was_sampled_there():
    """That is what makes rejection sampling against the head's distribution exact."""
    text, drafter, rng = phrases(3000, seed=2), Drafter(CONFIG), random.Random(0)
    serve(drafter, text, head_for(text, 0.6), sampled=True)
    sources = set()
    for end in range(2000, 2300):
        depth, seen = rng.randrange(3), set()
        for token in text[end + depth], WRONG, rng.choice(text):
            chain = [*text[end : end + depth], token, *rng.choices(text, k=2 - depth)]
            draft = draft_for(text[:end], chain, drafter, sampled=True, token_cost=0)
            if draft.tokens[:depth] == chain[:depth]:
                is_head = draft.from_head[depth]
                assert not is_head or draft.tokens[depth] == token
                seen.add(
                    (is_head, is_head or draft.tokens[depth], *draft.probabilities[: depth + 1])
                )
                sources.add(is_head)
        assert len(seen) <= 1
    assert sources == {False, True}


@pytest.mark.parametrize(("length", "is_told"), [(1, False), (0, True)])
def test_a_sampled_head_that_is_always_accepted_is_not_taken_for_a_poor_one(length, is_told):
    """Its distribution is the target's, so two independent draws match only 44% of the time."""
    backend, rng = HostBackend(CONFIG), random.Random(0)
    head = HeadDrafts(None, None, np.array([True]), np.array([length]) if is_told else None)

    def draw():
        return rng.choices([1, 2, 3], [0.6, 0.2, 0.2])

    backend.start(0, [], "")
    for step in range(3000):
        drafts = backend.propose([0], 1, 1, head._replace(tokens=np.array([draw()])))
        if step < 500:  # a spell of load, in which nothing is verified
            backend.extend(0, draw())
            continue
        # Ours is accepted if the target draws it. The head's token, if verified, always is.
        backend.extend(0, drafts.tokens[0] if length and drafts.from_head[0, 0] else draw())
    assert drafts.from_head[0, 0]
    assert drafts.probabilities[0, 0] > (0.8 if length else 0.6)


def test_a_batch_drafts_as_its_requests_would_alone_and_a_copy_goes_on_alike():
    drafter, chains = Drafter(CONFIG), [[TEXT[9]], [], [1, 2, 3], TEXT[:2] * 50] * 5
    ids = range(len(chains))
    for request_id in ids:
        drafter.start(request_id, [*TEXT, *TEXT[: 9 + request_id]])
    twin = copy.deepcopy(drafter)
    for _ in range(2):
        alone = [twin.propose_jointly([each], [chains[each]])[0] for each in ids]
        assert drafter.propose_jointly(ids, chains) == alone
        for each in drafter, twin:
            each.extend(3, [TEXT[0]])
    assert drafter.propose(ids) == twin.propose(ids)
    assert drafter.propose_jointly([], []) == []


@pytest.mark.parametrize(
    ("ids", "chains", "options", "message"),
    [
        ([0, 0], [[1], [1]], {}, "only one chain"),
        ([0], [[1], [2]], {}, "2 rows for 1 requests"),
        ([0], None, {}, "a row for each request"),
        ([0], [1], {}, "flat list"),
        ([0], [[1.5]], {}, "integers"),
        ([0], [[5000]], {}, "from 0 to 4999, got 5000"),
        ([0], [[-1]], {}, "from 0 to 4999, got -1"),
        ([0], [[1]], {"head_confidences": [[0.5, 0.5]]}, "a probability for each token"),
        ([0], [[1]], {"head_confidences": [[float("nan")]]}, "a probability for each token"),
        ([0], [[1]], {"head_confidences": [["high"]]}, "a probability for each token"),
        ([0], [[1]], {"sampled": "no"}, "must be a bool"),
        ([0], [[1]], {"sampled": [True, False]}, "must be a bool"),
        ([0], [[1]], {"max_tokens": 9}, "max_tokens"),
    ],
)
def test_misuse_is_named_and_changes_nothing(ids, chains, options, message):
    drafter = Drafter(CONFIG)
    drafter.start(0, [*TEXT, *TEXT[:9]])
    before = drafter.propose([0])
    with pytest.raises(ValueError, match=message):
        drafter.propose_jointly(ids, chains, **options)
    with pytest.raises(KeyError, match="unknown request"):
        drafter.propose_jointly([0, 1], [[1], [1]])
    assert drafter.propose([0]) == before


def test_a_tree_takes_no_head():
    with pytest.raises(ValueError, match="shape='chain'"):
        Drafter(DraftConfig(shape="tree")).propose_jointly([], [])
