"""Grow each request's draft, likeliest token first, until the next would not pay."""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.host.jit import entry_point, helper
from echodraft.drafting.host.mixer import score
from echodraft.drafting.host.scan import scan
from echodraft.drafting.host.simd import load_token
from echodraft.drafting.host.state import TOKEN_BYTES, State
from echodraft.drafting.host.votes import gather_votes, lanes_for


@helper
def _cutoff(state: State, token_cost: int) -> int:
    """The chance at which a token gains as much as its cost would have: cost x recent speed-up."""
    clocks = state.clocks[0]
    steps, tokens = clocks.recent_steps + m.PLAIN_STEPS, clocks.recent_tokens + m.PLAIN_STEPS
    time = (steps << m.PROBABILITY_BITS) + token_cost * clocks.recent_drafted
    return (token_cost * tokens << m.PROBABILITY_BITS) // time


@helper
def _expand(state: State, slot: int, node: int, cutoff: int, end: int) -> int:
    """Append a node's likely children to the frontier, which ends at `end`. Returns its new end."""
    nodes, ballot = state.nodes, state.ballot[0]
    parent = nodes[node]
    ancestor = node
    while ancestor:
        state.path[m.WINDOW + nodes[ancestor].depth - 1] = nodes[ancestor].token
        ancestor = nodes[ancestor].parent
    text_end = state.path.ctypes.data + (m.WINDOW + parent.depth) * TOKEN_BYTES
    gather_votes(state, slot, parent.depth, parent.lanes, text_end)
    score(state)
    for candidate in range(ballot.num_candidates):
        probability = parent.probability * ballot.probabilities[candidate] >> m.PROBABILITY_BITS
        if probability > cutoff:
            child = nodes[end]
            child.token, child.parent, child.probability = (
                ballot.tokens[candidate],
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
def _grow(state: State, slot: int, limit: int, cutoff: int, tree: bool) -> int:
    """Leave the draft in nodes 1 and up, with node 0 as its root. Returns its size."""
    request, nodes = state.requests[slot], state.nodes
    for index in range(m.WINDOW):
        state.path[index] = load_token(
            request.address + (request.length - m.WINDOW + index) * TOKEN_BYTES
        )
    root = nodes[0]
    root.depth, root.probability, root.lanes = 0, m.PROBABILITY_ONE, request.lanes
    first = end = state.continuations.shape[1] + 1
    for size in range(limit):
        end = _expand(state, slot, size, cutoff, end if tree else first)
        if end == first:
            return size
        best = _likeliest(state, first, end)
        nodes[size + 1] = nodes[best]
        end -= 1
        nodes[best] = nodes[end]
        node = nodes[size + 1]
        parent = nodes[node.parent]
        node.depth = parent.depth + 1
        node.lanes = parent.lanes & lanes_for(state, slot, parent.depth, node.token)
    return limit


@entry_point
def propose(
    state: State,
    slots: NDArray[np.int64],
    corpora: NDArray[np.int64],
    token_cost: int,
    tree: bool,
    lengths: NDArray[np.int32],
    drafts: NDArray[np.int32],
) -> None:
    """Draft for each of `slots`, at a Q15 token cost.

    Fills `lengths` [requests] and `drafts` [3, requests, most tokens]: tokens, parents and Q15
    probabilities. Entries past a draft's length are left as they were.
    """
    cutoff = _cutoff(state, token_cost)
    for row in range(len(slots)):
        scan(state, slots[row], corpora)
        size = _grow(state, slots[row], drafts.shape[2], cutoff, tree)
        lengths[row] = state.requests[slots[row]].drafted = size
        for index in range(size):
            node = state.nodes[index + 1]
            drafts[0, row, index] = node.token
            drafts[1, row, index] = node.parent - 1
            drafts[2, row, index] = node.probability
