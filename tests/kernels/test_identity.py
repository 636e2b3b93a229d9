"""The Triton backend returns and learns exactly what the host backend does."""

import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.gpu_check.texts import hard_histories
from echodraft.drafting import model as m
from echodraft.drafting.preload import Preload
from echodraft.drafting.scopes import Throwaway
from examples.workloads import prompt
from tests.rigs.twins import Twins

quick = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
VOCAB_SIZE = 1000
tokens = st.integers(0, 5) | st.sampled_from([-1, -7, VOCAB_SIZE - 1, VOCAB_SIZE, 1 << 30])


@settings(quick, max_examples=20)
@given(
    data=st.data(),
    depth=st.sampled_from([1, 3, 4]),
    memory_mb=st.sampled_from([0, 0.00005, 0.001, 0.25]),
    prompts=st.lists(st.lists(tokens, max_size=60), min_size=1, max_size=3),
    preloaded=st.none() | st.lists(tokens, max_size=60),
    share=st.booleans(),
)
def test_any_calls(data, depth, memory_mb, prompts, preloaded, share):
    preload = preloaded and Preload.of([([], preloaded)], 60)
    sizes = {"max_draft_tokens": depth, "memory_mb": memory_mb, "vocab_size": VOCAB_SIZE}
    twins = Twins(preload or None, share=share, **sizes)
    ids = st.sampled_from(range(len(prompts)))
    for request_id, prompt_ids in enumerate(prompts):
        twins.start(request_id, prompt_ids, data.draw(st.sampled_from(["", "a", Throwaway("a")])))
    for _ in range(4):
        asked = data.draw(st.lists(ids, min_size=1, max_size=3))
        drafts = twins.propose(
            asked,
            token_cost=data.draw(st.sampled_from([0, 0.02, 0.3])),
            max_tokens=depth - data.draw(st.integers(0, 1)),
        )
        for request_id, draft in zip(asked, drafts, strict=True):
            accepted = draft.tokens[: data.draw(st.integers(0, depth))]
            twins.extend(request_id, accepted + data.draw(st.lists(tokens, max_size=3)))
        if data.draw(st.booleans()):
            request_id = data.draw(ids)
            twins.finish(request_id)
            twins.start(request_id, data.draw(st.lists(tokens, max_size=9)))


@pytest.mark.parametrize("length", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_real_text(length):
    """Two requests edit the same code, so copies break and resume and the memory is shared."""
    vocabulary = {}
    source = prompt("code-edit")

    def encode(text):
        words = re.findall(r"\w+|\W", text)
        return [vocabulary.setdefault(word, len(vocabulary)) for word in words]

    twins = Twins(token_cost=0.05)
    edited = re.sub(r"\b\w{5}\b", "new name", source)
    left = {0: encode(edited)[:length], 1: encode(edited + prompt("list"))[40 : 40 + length]}
    twins.start(0, encode(source))
    twins.start(1, encode(prompt("prose")))
    accepted = 0
    while ids := [request_id for request_id, rest in left.items() if rest]:
        for request_id, draft in zip(ids, twins.propose(ids), strict=True):
            rest, count = left[request_id], 0
            while count < min(len(draft.tokens), len(rest)) and draft.tokens[count] == rest[count]:
                count += 1
            accepted += count
            twins.extend(request_id, rest[: count + 1])
            del rest[: count + 1]
    assert accepted > 0.8 * length


@pytest.mark.parametrize("history", [pytest.param(h, id=name) for name, h in hard_histories()])
def test_long_history(history):
    twins = Twins(max_draft_tokens=2, token_cost=0)
    twins.start(0, history)
    [draft] = twins.propose([0])
    assert draft.tokens


@pytest.mark.parametrize(
    "scopes", [[""], ["", Throwaway("a"), Throwaway("b")]], ids=["one", "mixed"]
)
def test_a_batch_that_fights_over_a_small_memory(scopes):
    """Its commits take several chunks, and each takes the clock hands round more than once."""
    rng = random.Random(1)
    twins = Twins(max_draft_tokens=2, memory_mb=0.002, token_cost=0.01, share=len(scopes) == 1)
    batch = range(m.FEATURE_DECAY_TOKENS // m.CHUNK_TOKENS + 2)
    for request_id in batch:
        twins.start(request_id, [1, 2, 1, 3, 1], scopes[request_id % len(scopes)])
    for _ in range(2):
        twins.propose(batch[:4])
        for request_id in batch:
            twins.extend(request_id, [rng.randrange(20) for _ in range(m.CHUNK_TOKENS + 3)])
    assert any(draft.tokens for draft in twins.propose(batch[:4]))


def test_a_crowded_context_in_a_server_that_has_run_for_long():
    rng = random.Random(2)
    twins = Twins(max_draft_tokens=2, token_cost=0.01)
    twins.set_counter("tokens", (1 << 40) - 150)
    twins.set_counter("recent_steps", 2 * m.SPEEDUP_STEPS - 3)
    twins.set_counter("recent_tokens", 5 * m.SPEEDUP_STEPS)
    twins.start(0, [])
    for _ in range(8):
        twins.extend(0, [token for _ in range(20) for token in (rng.randrange(1, 30), 0)])
        [draft] = twins.propose([0])
    assert draft.tokens


def test_preloaded_successors_mingle_with_a_scopes_own():
    """Few distinct tokens, so that sets are full, and the two texts share some successors."""
    source = random.Random(0)
    twins = Twins(Preload.of([([1], source.choices(range(12), k=400))], 400), max_draft_tokens=3)
    for scope in "ab":
        twins.start(scope, [1], scope)
    assert all(draft.tokens for draft in twins.propose(["a", "b"], token_cost=0))
    for _ in range(6):
        twins.extend("a", source.choices(range(6, 18), k=20))
        twins.extend("b", source.choices(range(3), k=2))
        twins.propose(["a", "b"], token_cost=0)
