"""Grow each request's draft best-first, while tokens exceed the break-even probability."""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.host.mixer import score
from echodraft.drafting.host.scan import scan
from echodraft.drafting.host.simd import load_token
from echodraft.drafting.host.state import TOKEN_BYTES, Record, State
from echodraft.drafting.host.votes import gather_votes, matches_for
from echodraft.jit.compile import entry_point, helper


@helper
def break_even(state: State, token_cost: int) -> int:
    """The break-even acceptance probability, Q15: token cost x recent speed-up."""
    counters = state.counters[0]
    steps, tokens = counters.recent_steps + m.PLAIN_STEPS, counters.recent_tokens + m.PLAIN_STEPS
    time = (steps << m.PROBABILITY_BITS) + token_cost * counters.recent_drafted
    return (token_cost * tokens << m.PROBABILITY_BITS) // time


@helper
def load_path(state: State, request: Record) -> None:
    for index in range(m.WINDOW):
        state.path[index] = load_token(
            request.address + (request.length - m.WINDOW + index) * TOKEN_BYTES
        )


@helper
def _expand(state: State, req_index: int, node: int, cutoff: int, end: int) -> int:
    """Append a node's likely children to the frontier, which ends at `end`. Returns its new end."""
    nodes, candidates = state.nodes, state.candidates[0]
    parent = nodes[node]
    ancestor = node
    while ancestor:
        state.path[m.WINDOW + nodes[ancestor].depth - 1] = nodes[ancestor].token
        ancestor = nodes[ancestor].parent
    text_end = state.path.ctypes.data + (m.WINDOW + parent.depth) * TOKEN_BYTES
    gather_votes(state, req_index, parent.depth, parent.matches, text_end)
    score(state)
    for candidate in range(candidates.num_candidates):
        probability = parent.probability * candidates.probabilities[candidate] >> m.PROBABILITY_BITS
        if probability > cutoff:
            child = nodes[end]
            child.token, child.parent, child.probability = (
                candidates.tokens[candidate],
                node,
                probability,
            )
            end += 1
    return end


@helper
def _likeliest(state: State, first: int, end: int) -> int:
    """Ties go to the lower token id, then to the earlier parent, never to a place in a list."""
    best, best_key = first, -1
    for index in range(first, end):
        node = state.nodes[index]
        key = (
            node.probability << m.TOKEN_BITS | m.TOKEN_MASK - node.token
        ) << 16 | 0xFFFF - node.parent
        if key > best_key:
            best, best_key = index, key
    return best


@helper
def _grow(state: State, req_index: int, limit: int, cutoff: int, tree: bool) -> int:
    """Leave the draft in nodes 1 and up, with node 0 as its root. Returns its size."""
    request, nodes = state.requests[req_index], state.nodes
    load_path(state, request)
    root = nodes[0]
    root.depth, root.probability, root.matches = 0, m.PROBABILITY_ONE, request.matches
    first = end = state.continuations.shape[1] + 1
    for size in range(limit):
        end = _expand(state, req_index, size, cutoff, end if tree else first)
        if end == first:
            return size
        best = _likeliest(state, first, end)
        nodes[size + 1] = nodes[best]
        end -= 1
        nodes[best] = nodes[end]
        node = nodes[size + 1]
        parent = nodes[node.parent]
        node.depth = parent.depth + 1
        node.matches = parent.matches & matches_for(state, req_index, parent.depth, node.token)
    return limit


@entry_point
def propose(
    state: State,
    req_indices: NDArray[np.int64],
    corpora: NDArray[np.int64],
    token_cost: int,
    tree: bool,
    lengths: NDArray[np.int32],
    drafts: NDArray[np.int32],
) -> None:
    """Draft for each of `req_indices`, at a Q15 token cost.

    Fills `lengths` [requests] and `drafts` [3, requests, max_tokens]: tokens, parents and Q15
    probabilities. Entries past a draft's length are left as they were.
    """
    cutoff = break_even(state, token_cost)
    for row in range(len(req_indices)):
        scan(state, req_indices[row], corpora)
        size = _grow(state, req_indices[row], drafts.shape[2], cutoff, tree)
        lengths[row] = state.requests[req_indices[row]].drafted = size
        for index in range(size):
            node = state.nodes[index + 1]
            drafts[0, row, index] = node.token
            drafts[1, row, index] = node.parent - 1
            drafts[2, row, index] = node.probability
