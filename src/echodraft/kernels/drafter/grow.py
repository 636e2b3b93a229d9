"""Grow each request's chain, while tokens exceed the break-even probability."""

import triton
import triton.language as tl

from echodraft.kernels.drafter import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import token_at
from echodraft.kernels.drafter.mixer import score
from echodraft.kernels.drafter.scan import fill_matches
from echodraft.kernels.drafter.votes import continuations, gather_votes


@triton.jit
def _cutoff(state, token_cost):
    """The break-even acceptance probability, Q15: token cost x recent speed-up."""
    steps = tl.load(state.counters + s.RECENT_STEPS) + m.PLAIN_STEPS
    tokens = tl.load(state.counters + s.RECENT_TOKENS) + m.PLAIN_STEPS
    time = (steps << m.PROBABILITY_BITS) + token_cost * tl.load(state.counters + s.RECENT_DRAFTED)
    return (token_cost * tokens << m.PROBABILITY_BITS) // time


@triton.jit
def _grow(state, row, req_index, tokens, length, drafts, cutoff, limit):
    """Write a draft to `drafts`, and return its length."""
    table = state.feature_tables + row * s.TABLE_SIZE
    path = state.paths + row * (m.WINDOW + state.max_draft_tokens) + m.WINDOW
    back = tl.arange(0, m.WINDOW) - m.WINDOW
    tl.store(path + back, token_at(tokens, length + back))
    distance = tl.load(
        state.matches + req_index * s.MATCH_FIELDS + s.DISTANCE + tl.arange(0, m.NUM_MATCHES)
    )
    alive = distance > 0
    depth = tl.zeros_like(length)
    reached = depth + m.PROBABILITY_ONE
    while depth < limit:
        predicted = continuations(tokens, length, distance, depth)
        count, candidates, weight = gather_votes(
            state, table, req_index, depth, predicted, alive, path + depth
        )
        probabilities = reached * score(state, table, count, weight) >> m.PROBABILITY_BITS
        probability = tl.max(probabilities)
        if probability > cutoff:
            token = tl.min(tl.where(probabilities == probability, candidates, m.TOKEN_MASK))
            place = row * state.max_draft_tokens + depth
            confidence = tl.div_rn(probability.to(tl.float32), reached.to(tl.float32))
            tl.store(path + depth, token)
            tl.store(drafts.tokens + place, token)
            tl.store(drafts.probabilities + place, probability)
            tl.store(drafts.confidences + place, confidence)
            alive &= predicted == token
            reached = probability
            depth += 1
        else:
            limit = depth
    tl.store(state.requests + req_index * s.REQUEST_FIELDS + s.DRAFTED, depth)
    return depth


@triton.jit(do_not_specialize=["num_splits", "token_cost", "max_tokens"])
def grow_kernel(
    state, history, req_indices, num_sampled, drafts, num_splits, token_cost, max_tokens
):
    """Grid [rows]: draft from the scan's `num_splits` rankings, at a Q15 token cost.

    `drafts` holds `lengths` [rows], and `tokens`, `probabilities` (cumulative, Q15) and
    `confidences` (conditional), each [rows, max_draft_tokens].
    """
    row = tl.program_id(0)
    req_index = tl.load(req_indices + row).to(tl.int64)
    length = tl.load(history.lengths + req_index)
    size = tl.zeros_like(length)
    if tl.load(num_sampled + row) > 0:
        tokens = history.tokens + req_index * history.stride
        fill_matches(state, row, req_index, tokens, length, num_splits)
        cutoff = _cutoff(state, token_cost)
        size = _grow(state, row, req_index, tokens, length, drafts, cutoff, max_tokens)
    tl.store(drafts.lengths + row, size)

    depth = tl.arange(0, triton.next_power_of_2(state.max_draft_tokens))
    places = row * state.max_draft_tokens + depth
    unused = (depth >= size) & (depth < state.max_draft_tokens)
    tl.store(drafts.tokens + places, 0, mask=unused)
    tl.store(drafts.probabilities + places, 0, mask=unused)
    tl.store(drafts.confidences + places, 0.0, mask=unused)
