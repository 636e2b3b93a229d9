"""What requests teach the drafter: the shared memory, its scopes, its ageing, and learning."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echodraft import DraftConfig, Drafter
from echodraft.tools.replay.simulate import replay
from tests.texts import draft_for, generate, phrases, turns

SENTENCE = list(range(100, 140))


def drafter_with(**settings):
    return Drafter(DraftConfig(**{"memory_mb": 1, "token_cost": 0, **settings}))


def commit(drafter, tokens, scope=""):
    drafter.start("bulk", [], scope=scope)
    drafter.extend("bulk", tokens)
    drafter.finish("bulk")
    drafter.propose([])


def test_a_finished_request_teaches_the_next():
    drafter = drafter_with()
    generate(drafter, SENTENCE)
    assert draft_for(drafter, SENTENCE[:32]).tokens == SENTENCE[32:]


def test_a_running_request_teaches_another():
    drafter = drafter_with()
    drafter.start("running", [])
    drafter.extend("running", SENTENCE)
    assert draft_for(drafter, SENTENCE[:20]).tokens == SENTENCE[20:28]


def test_prompts_are_not_shared():
    drafter = drafter_with()
    generate(drafter, [], prompt=SENTENCE)
    assert draft_for(drafter, SENTENCE[:20]).tokens == []


def test_no_memory_shares_nothing():
    drafter = drafter_with(memory_mb=0)
    generate(drafter, SENTENCE)
    assert draft_for(drafter, SENTENCE[:20]).tokens == []


def test_a_frequent_successor_wins_a_full_row():
    drafter = drafter_with()
    for successor in [*range(1000, 1030), *[77] * 12, *range(2000, 2030)]:
        commit(drafter, [5, successor])
    assert draft_for(drafter, [5]).tokens[0] == 77


def test_scopes_share_no_text_in_a_small_saturated_table():
    drafter, scopes = drafter_with(memory_mb=0.004, shape="tree"), ["", "0", "1", "alice", "\ud800"]
    random = np.random.default_rng(0)
    for index, scope in enumerate(scopes):
        drafter.start(index, [], scope=scope)
    drafted = 0
    for _ in range(4000):
        for index, draft in enumerate(drafter.propose(range(len(scopes)))):
            # All scopes use the tokens under 10, and each has a range of secret ones.
            assert all(token < 10 or token // 1000 == index + 1 for token in draft.tokens)
            drafted += sum(token >= 10 for token in draft.tokens)
            drafter.extend(index, [random.integers(10), 1000 * (index + 1) + random.integers(30)])
            drafter.extend(index, [random.integers(10)])
    assert drafter._backend.state.memory.all()
    assert drafted > 1000  # each scope's own secrets are drafted for it


@given(st.permutations(range(6)), st.permutations(range(6)), st.sampled_from([0.002, 1]))
def test_the_order_within_a_step_does_not_matter(extend_order, propose_order, memory_mb):
    def run(extends, proposes):
        drafter, drafts = drafter_with(memory_mb=memory_mb, shape="tree", token_cost=0.02), []
        texts = [
            np.random.default_rng(index % 4).integers(12, size=100).tolist() for index in range(6)
        ]
        for index in proposes:
            drafter.start(index, texts[index][:10])
        for at in range(10, 100, 6):
            drafts.append(dict(zip(proposes, drafter.propose(proposes), strict=True)))
            for index in extends:
                drafter.extend(index, texts[index][at : at + 1 + index])
        state = drafter._backend.state
        return drafts, state.memory.tobytes(), state.overflow.tobytes(), state.weights.tobytes()

    assert run(extend_order, propose_order) == run(range(6), range(6))


def test_old_habits_age_away():
    drafter = drafter_with()
    for _ in range(500):
        commit(drafter, [5, 6, 7])
    commit(drafter, np.random.default_rng(0).integers(1000, 1010, 100_000))
    for _ in range(10):
        commit(drafter, [5, 6, 8])
    assert draft_for(drafter, [5, 6]).tokens[0] == 8


def test_a_saturated_memory_takes_in_new_text():
    fresh, worn = (drafter_with(token_cost=0.1, memory_mb=2) for _ in range(2))
    commit(worn, phrases(300_000, seed=0, book=1))
    assert replay(worn, turns(40)).speedup(0.1) > 0.97 * replay(fresh, turns(40)).speedup(0.1)


def test_counts_saturate():
    drafter = drafter_with(memory_mb=64)
    drafter.start("r", [])
    for _ in range(70_000):
        drafter.extend("r", [3])
        drafter.propose([])
    assert drafter._backend.state.memory.min() == 0
    assert draft_for(drafter, [3]).tokens == [3] * 8


@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_probabilities_are_calibrated_on_text_unlike_the_priors(shape):
    tally = replay(drafter_with(shape=shape, token_cost=0.02, memory_mb=8), turns(150))
    assert tally.tokens_per_step > 1.8
    assert tally.calibration_error < 0.04


def test_it_learns_to_distrust_matches_that_keep_failing():
    drafter, random = drafter_with(memory_mb=0), np.random.default_rng(0)
    prompt = [*SENTENCE, 7, *SENTENCE]
    trusting = draft_for(drafter, prompt).probabilities[0]
    for _ in range(300):
        generate(drafter, [random.integers(1000, 9000)], prompt=prompt)
    assert draft_for(drafter, prompt).probabilities[0] < 0.1 < 0.4 < trusting


def test_learning_is_stable_at_batch_256():
    drafter, texts = drafter_with(memory_mb=8), [phrases(160, seed) for seed in range(256)]
    for index, text in enumerate(texts):
        drafter.start(index, text[:100])
    for at in range(100, 160):
        drafts = drafter.propose(range(256), max_tokens=1)
        guesses = [
            (d.probabilities[0], d.tokens[0] == t[at])
            for d, t in zip(drafts, texts, strict=True)
            if d.tokens
        ]
        expected, right = np.mean(guesses, axis=0)
        assert at < 110 or abs(expected - right) < 0.1
        for index, text in enumerate(texts):
            drafter.extend(index, [text[at]])


@pytest.mark.parametrize("proposes", [True, False])
def test_memory_stays_flat_under_endless_traffic(proposes):
    drafter, text = drafter_with(), np.array(phrases(2000, seed=0))

    def held_after(requests):
        for index in range(requests):
            drafter.start(index, text, scope=str(index))
            drafter.extend(index, text[:50])
            if proposes:
                drafter.propose([index])
            drafter.finish(index)
        drafter.propose([])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -held_after(300) + held_after(3000) < 50_000
    finally:
        tracemalloc.stop()
