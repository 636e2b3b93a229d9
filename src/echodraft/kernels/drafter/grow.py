"""Grow each request's chain, until the next token would not pay."""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import token_at
from echodraft.kernels.drafter.mixer import score
from echodraft.kernels.drafter.scan import fill_lanes
from echodraft.kernels.drafter.votes import continuations, gather_votes


@triton.jit
def _cutoff(state, token_cost):
    """The chance at which a token gains as much as its cost would have: cost x recent speed-up."""
    steps = tl.load(state.clocks + s.RECENT_STEPS) + m.PLAIN_STEPS
    tokens = tl.load(state.clocks + s.RECENT_TOKENS) + m.PLAIN_STEPS
    time = (steps << m.PROBABILITY_BITS) + token_cost * tl.load(state.clocks + s.RECENT_DRAFTED)
    return (token_cost * tokens << m.PROBABILITY_BITS) // time


@triton.jit
def _grow(state, row, slot, tokens, length, drafts, cutoff, limit):
    """Write a draft to `drafts`, and return its length."""
    ballot = state.ballots + row * s.BALLOT_SIZE
    path = state.paths + row * (m.WINDOW + state.max_draft_tokens) + m.WINDOW
    back = tl.arange(0, m.WINDOW) - m.WINDOW
    tl.store(path + back, token_at(tokens, length + back))
    distance = tl.load(state.lanes + slot * s.LANE_FIELDS + s.DISTANCE + tl.arange(0, m.LANES))
    alive = distance > 0
    depth = tl.zeros_like(length)
    reached = depth + m.PROBABILITY_ONE
    while depth < limit:
        foretold = continuations(tokens, length, distance, depth)
        count, candidates, weight = gather_votes(
            state, ballot, slot, depth, foretold, alive, path + depth
        )
        chances = reached * score(state, ballot, count, weight) >> m.PROBABILITY_BITS
        chance = tl.max(chances)
        if chance > cutoff:
            token = tl.min(tl.where(chances == chance, candidates, m.TOKEN_MASK))
            place = row * state.max_draft_tokens + depth
            confidence = tl.div_rn(chance.to(tl.float32), reached.to(tl.float32))
            tl.store(path + depth, token)
            tl.store(drafts.tokens + place, token)
            tl.store(drafts.probabilities + place, chance)
            tl.store(drafts.confidences + place, confidence)
            alive &= foretold == token
            reached = chance
            depth += 1
        else:
            limit = depth
    tl.store(state.requests + slot * s.REQUEST_FIELDS + s.DRAFTED, depth)
    return depth


@triton.jit(do_not_specialize=["parts", "token_cost", "max_tokens"])
def grow_kernel(state, history, slots, wanted, drafts, parts, token_cost, max_tokens):
    """Grid [rows]: draft from the rankings of `parts` scanning programs, at a Q15 token cost."""
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    length = tl.load(history.lengths + slot)
    size = tl.zeros_like(length)
    if tl.load(wanted + row) > 0:
        tokens = history.tokens + slot * history.stride
        fill_lanes(state, row, slot, tokens, length, parts)
        cutoff = _cutoff(state, token_cost)
        size = _grow(state, row, slot, tokens, length, drafts, cutoff, max_tokens)
    tl.store(drafts.lengths + row, size)

    depth = tl.arange(0, triton.next_power_of_2(state.max_draft_tokens))
    places = row * state.max_draft_tokens + depth
    unused = (depth >= size) & (depth < state.max_draft_tokens)
    tl.store(drafts.tokens + places, 0, mask=unused)
    tl.store(drafts.probabilities + places, 0, mask=unused)
    tl.store(drafts.confidences + places, 0.0, mask=unused)
