"""How often a draft head's token and ours are right, as `drafting/head_model.py` has it."""

from echodraft.drafting import head_model as h
from echodraft.drafting import model as m
from echodraft.drafting.host.simd import bit_length, load_token
from echodraft.drafting.host.state import TOKEN_BYTES, State
from echodraft.jit.compile import helper


@helper
def cell_of(relation: int, ours: int, depth: int, confidence: int) -> int:
    """The fine cell of a position where our token has the Q15 probability `ours`."""
    level = 0
    for edge in h.LEVEL_EDGES:
        level += ours >= edge
    coarse = relation * h.NUM_LEVELS + level
    fine = min(depth, h.NUM_DEPTHS - 1) * h.NUM_CONFIDENCES + confidence
    return h.NUM_COARSE + coarse * h.FINE_PER_COARSE + fine


@helper
def _coarse(cell: int) -> int:
    return (cell - h.NUM_COARSE) // h.FINE_PER_COARSE


@helper
def _rate(state: State, cell: int, field: int, prior: int, weight: int) -> int:
    right = state.head_counts[cell, field] << m.PROBABILITY_BITS
    return (right + weight * prior) // (state.head_counts[cell, h.POSITIONS] + weight)


@helper
def _estimate(state: State, cell: int, field: int, prior: int) -> int:
    coarse = _rate(state, _coarse(cell), field, prior, h.COARSE_PRIOR_WEIGHT)
    return _rate(state, cell, field, coarse, h.FINE_PRIOR_WEIGHT)


@helper
def estimates(state: State, cell: int, relation: int, ours: int) -> tuple[int, int]:
    """The Q15 probabilities that the head's token is right, and that ours is."""
    head = max(h.HEAD_PRIOR, ours)
    if relation == h.AGREES:
        ours = head
    elif relation != h.SAMPLED:
        head = h.HEAD_PRIOR * (m.PROBABILITY_ONE - ours) >> m.PROBABILITY_BITS
        ours = ours * ours >> m.PROBABILITY_BITS
    return _estimate(state, cell, h.HEAD_RIGHT, head), _estimate(state, cell, h.OURS_RIGHT, ours)


@helper
def count_outcomes(state: State, req_index: int) -> None:
    """Compare the new tokens with the last draft's positions, as far as they follow the head."""
    request = state.requests[req_index]
    for depth in range(min(request.head_positions, request.length - request.scan_length)):
        position = state.head_positions[req_index, depth]
        token = load_token(request.address + (request.scan_length + depth) * TOKEN_BYTES)
        fine = int(position[h.CELL])
        for cell in fine + 0, _coarse(fine):
            state.head_counts[cell, h.POSITIONS] += 1
            state.head_counts[cell, h.HEAD_RIGHT] += token == position[h.HEAD_TOKEN]
            state.head_counts[cell, h.OURS_RIGHT] += token >= 0 and token == position[h.OUR_TOKEN]
        if token != position[h.HEAD_TOKEN]:
            break
    state.counters[0].head_positions += request.head_positions


@helper
def halve_counts(state: State) -> None:
    if state.counters[0].head_positions:  # so that a drafter with no head need not look
        state.counters[0].head_positions = 0
        for cell in range(h.NUM_CELLS):
            shift = max(bit_length(state.head_counts[cell, h.POSITIONS]) - h.COUNT_BITS, 0)
            for field in range(h.CELL_FIELDS):
                state.head_counts[cell, field] >>= shift
