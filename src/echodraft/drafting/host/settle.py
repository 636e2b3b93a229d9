"""Learn from the tokens that were committed since the last step, and remember them."""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.host.jit import entry_point, helper
from echodraft.drafting.host.memory import age, fill_keys, remember
from echodraft.drafting.host.mixer import add_gradients, apply_gradients, decay, score
from echodraft.drafting.host.simd import load_token
from echodraft.drafting.host.state import TOKEN_BYTES, Record, State
from echodraft.drafting.host.votes import RANKED, gather_votes, lanes_for, seen_index


@helper
def _note_seen(request: Record, first: int) -> None:
    for position in range(max(first, request.length - m.SEEN_SPAN), request.length):
        request.seen[seen_index(load_token(request.address + position * TOKEN_BYTES))] = (
            position + 1
        )


@entry_point
def open_request(
    requests: NDArray[np.void], slot: int, address: int, length: int, scope: int
) -> None:
    """Give a slot to a new request, whose prompt is the `length` tokens at `address`."""
    request = requests[slot]
    request.address = address
    request.length = request.prompt_length = request.settled = length
    request.scope = scope
    request.hits = request.copy_length = request.copy_target = 0
    request.scanned = -1
    request.seen[:] = 0
    _note_seen(request, length - m.SEEN_SPAN if length > m.SEEN_SPAN else 0)


@helper
def _learn(state: State, slot: int) -> None:
    """Predict the committed tokens as the last draft did, and add up the errors."""
    request, clocks = state.requests[slot], state.clocks[0]
    count = min(request.length - request.scanned, state.continuations.shape[1] + 1)
    clocks.recent_steps += 1
    clocks.recent_tokens += min(count, request.drafted + 1)
    clocks.recent_drafted += request.drafted
    lanes, hits = request.lanes, request.hits
    for depth in range(min(count, state.continuations.shape[1])):
        address = request.address + (request.scanned + depth) * TOKEN_BYTES
        token = load_token(address)
        if not 0 <= token < state.vocab_size:
            break
        gather_votes(state, slot, depth, lanes, address)
        score(state)
        add_gradients(state, token)
        best = lanes & RANKED & -lanes
        lanes &= lanes_for(state, slot, depth, token)
        hits = (hits << 1 | (lanes & best != 0)) & 0xFFFFFFFF
    request.hits = hits
    request.scanned = -1


@helper
def _remember_round(state: State, changes: NDArray[np.int64], updates: NDArray[np.void]) -> int:
    """Put the next tokens of each request into the memory. Returns how many there were."""
    keys = state.ballot[0].keys
    tokens = count = 0
    for slot in changes[:, 0]:
        request = state.requests[slot]
        first = request.settled
        request.settled = min(first + m.ROUND_TOKENS, request.length)
        tokens += request.settled - first
        for position in range(first, request.settled):
            address = request.address + position * TOKEN_BYTES
            token = load_token(address)
            if len(state.slots) and 0 <= token < state.vocab_size:
                fill_keys(state, request.scope, address, keys)
                for order in range(m.NUM_ORDERS):
                    updates[count].key = keys[order]
                    updates[count].value = token
                    count += 1
    remember(state, updates, count)
    return tokens


@entry_point
def settle(state: State, changes: NDArray[np.int64], updates: NDArray[np.void]) -> None:
    """Take in one step's commits. The result does not depend on their order.

    `changes` is [requests, 3]: a slot, and its tokens' address and length. `updates` is room for
    ROUND_TOKENS * NUM_ORDERS entries a request.
    """
    clocks = state.clocks[0]
    for index in range(len(changes)):
        slot = changes[index, 0]
        request = state.requests[slot]
        request.address, request.length = changes[index, 1], changes[index, 2]
        if request.scanned >= 0:
            _learn(state, slot)
        _note_seen(request, request.settled)
    apply_gradients(state)
    if clocks.recent_steps >= 2 * m.SPEEDUP_STEPS:
        clocks.recent_steps >>= 1
        clocks.recent_tokens >>= 1
        clocks.recent_drafted >>= 1

    while True:
        tokens = _remember_round(state, changes, updates)
        if tokens == 0:
            break
        age(state, clocks.tokens, clocks.tokens + tokens)
        decay(state, clocks.tokens, clocks.tokens + tokens)
        clocks.tokens += tokens
