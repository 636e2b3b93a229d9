"""Choose between a draft head's token and ours, and count how often each is right.

`head_model.py` has the tables. The head's tokens are staged in the history, past each request's
length, so that a second scan can look for a copy that begins within them.
"""

import triton
import triton.language as tl

from echodraft.drafting import head_model as h
from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.batch import load_row
from echodraft.kernels.drafter.integers import bit_length

_STRIDES = ["row_stride", "step_stride", "confidence_row_stride", "confidence_step_stride"]


@triton.jit(
    do_not_specialize=[*_STRIDES, "steps", "has_sampled", "has_verified", "max_length"],
    do_not_specialize_on_alignment=["tokens", "confidences", "sampled", "verified"],
)
def stage_head_kernel(
    batch,
    head_rows,
    requests,
    history,
    max_length,
    tokens,
    row_stride,
    step_stride,
    steps,
    confidences,
    confidence_row_stride,
    confidence_step_stride,
    sampled,
    has_sampled,
    verified,
    has_verified,
    vocab_size: tl.constexpr,
    max_draft_tokens: tl.constexpr,
):
    """Grid [rows]: take in a head's `tokens` [rows, steps], after `stage_kernel`.

    `confidences` is not read if its row stride is negative.
    """
    row, depth = tl.program_id(0), tl.arange(0, triton.next_power_of_2(max_draft_tokens))
    req_index, length, max_tokens = load_row(batch, row)
    steps = tl.minimum(tl.minimum(steps, max_tokens), max_length - length)
    token = tl.load(tokens + row * row_stride + depth * step_stride, mask=depth < steps, other=-1)
    steps = tl.min(tl.where((token >= 0) & (token < vocab_size), max_draft_tokens, depth))
    tl.store(history.tokens + req_index * history.stride + length + depth, token, depth < steps)

    given = depth < tl.where(confidence_row_stride >= 0, steps, 0)
    confidences += row * confidence_row_stride
    scaled = tl.load(confidences + depth * confidence_step_stride, given, 0) * h.CONFIDENCE_STEPS
    level = 1 + tl.minimum(tl.where(scaled > 0, scaled, 0), h.CONFIDENCE_STEPS - 1).to(tl.int32)
    fields = head_rows + row * (s.HEAD_CONFIDENCES + max_draft_tokens)
    tl.store(fields + s.HEAD_CONFIDENCES + depth, tl.where(given, level, 0), mask=depth < steps)
    tl.store(fields + s.HEAD_STEPS, steps)
    goes_on = (steps > 0) & (steps < max_tokens)
    tl.store(fields + s.LENGTH_AHEAD, tl.where(goes_on, length + steps, 0))
    is_sampled = tl.load(sampled + row, mask=has_sampled > 0, other=0)
    tl.store(fields + s.IS_SAMPLED, is_sampled)
    if (is_sampled != 0) & (has_verified > 0) & (max_tokens != s.NO_DRAFT):
        positions = requests + req_index * s.REQUEST_FIELDS + s.HEAD_POSITIONS
        tl.atomic_min(positions, tl.load(verified + row).to(tl.int64), sem="relaxed")


@triton.jit
def head_field(state, row, field):
    return tl.load(state.head_rows + row * (s.HEAD_CONFIDENCES + state.max_draft_tokens) + field)


@triton.jit
def _coarse(cell):
    return (cell - h.NUM_COARSE) // h.FINE_PER_COARSE


@triton.jit
def _rate(state, cell, field: tl.constexpr, prior, weight: tl.constexpr):
    counts = state.head_counts + cell * h.CELL_FIELDS
    right = tl.load(counts + field).to(tl.int64) << m.PROBABILITY_BITS
    return ((right + weight * prior) // (tl.load(counts + h.POSITIONS) + weight)).to(tl.int32)


@triton.jit
def _estimate(state, cell, field: tl.constexpr, prior):
    coarse = _rate(state, _coarse(cell), field, prior, h.COARSE_PRIOR_WEIGHT)
    return _rate(state, cell, field, coarse, h.FINE_PRIOR_WEIGHT)


@triton.jit
def _estimates(state, cell, relation, ours):
    """The Q15 probabilities that the head's token is right, and that ours is."""
    disagrees = (relation == h.RUNNER_UP) | (relation == h.DISAGREES)
    head = tl.maximum(h.HEAD_PRIOR, ours)
    head = tl.where(
        disagrees, h.HEAD_PRIOR * (m.PROBABILITY_ONE - ours) >> m.PROBABILITY_BITS, head
    )
    ours = tl.where(disagrees, ours * ours >> m.PROBABILITY_BITS, ours)
    ours = tl.where(relation == h.AGREES, head, ours)
    return _estimate(state, cell, h.HEAD_RIGHT, head), _estimate(state, cell, h.OURS_RIGHT, ours)


@triton.jit
def choose(state, row, req_index, depth, head_token, likeliest, candidates, probabilities):
    """The likelier of the head's token and ours, its probability, and whether it is the head's."""
    our_token, ours = likeliest
    our_token = tl.where(ours > 0, our_token, h.NO_TOKEN)
    seconds = tl.max(tl.where(candidates == head_token, probabilities, 0))
    relation = tl.where(seconds >= h.RUNNER_UP_PROBABILITY, h.RUNNER_UP, h.DISAGREES)
    relation = tl.where(head_token == our_token, h.AGREES, relation)
    relation = tl.where(head_field(state, row, s.IS_SAMPLED) > 0, h.SAMPLED, relation)
    coarse = relation * h.NUM_LEVELS
    for edge in tl.static_range(tl.constexpr(h.NUM_LEVELS - 1)):
        coarse += (ours >= h.LEVEL_EDGES[edge]).to(tl.int32)
    confidence = head_field(state, row, s.HEAD_CONFIDENCES + depth)
    fine = tl.minimum(depth, h.NUM_DEPTHS - 1) * h.NUM_CONFIDENCES + confidence
    cell = h.NUM_COARSE + coarse * h.FINE_PER_COARSE + fine

    position = _head_positions(state, req_index, depth)
    tl.store(position + h.CELL, cell)
    tl.store(position + h.HEAD_TOKEN, head_token)
    tl.store(position + h.OUR_TOKEN, our_token)
    head, ours = _estimates(state, cell, relation, ours)
    lead = tl.where(relation == h.SAMPLED, 2 * ours - m.PROBABILITY_ONE, m.PROBABILITY_ONE)
    is_head = (our_token == h.NO_TOKEN) | (head >= ours * lead >> m.PROBABILITY_BITS)
    return tl.where(is_head, head_token, our_token), tl.where(is_head, head, ours), is_head


@triton.jit
def _head_positions(state, req_index, depth):
    return state.head_positions + (req_index * state.max_draft_tokens + depth) * h.POSITION_FIELDS


@triton.jit
def _count(counts, reached, head_is_right, ours_is_right):
    tl.atomic_add(counts + h.POSITIONS, 1, mask=reached, sem="relaxed")
    tl.atomic_add(counts + h.HEAD_RIGHT, 1, mask=reached & head_is_right, sem="relaxed")
    tl.atomic_add(counts + h.OURS_RIGHT, 1, mask=reached & ours_is_right, sem="relaxed")


@triton.jit
def count_outcomes(state, req_index, new_tokens, count):
    """Compare `count` new tokens with the last draft's positions, while they follow the head."""
    depth = tl.arange(0, triton.next_power_of_2(state.max_draft_tokens))
    positions, known = _head_positions(state, req_index, depth), depth < count
    token = tl.load(new_tokens + depth, mask=known, other=0)
    cell = tl.load(positions + h.CELL, mask=known, other=h.NUM_COARSE)
    head = token == tl.load(positions + h.HEAD_TOKEN, mask=known, other=0)
    ours = (token == tl.load(positions + h.OUR_TOKEN, mask=known, other=0)) & (token >= 0)
    reached = known & (depth <= tl.min(tl.where(head, count, depth)))
    _count(state.head_counts + cell * h.CELL_FIELDS, reached, head, ours)
    _count(state.head_counts + _coarse(cell) * h.CELL_FIELDS, reached, head, ours)


@triton.jit
def halve_kernel(head_counts):
    """Grid [HALVE_PROGRAMS]: bring each cell's counts back within COUNT_BITS."""
    cell = tl.program_id(0) * s.HALVE_BLOCK + tl.arange(0, s.HALVE_BLOCK)[:, None]
    counts = head_counts + cell * h.CELL_FIELDS
    shift = bit_length(tl.load(counts + h.POSITIONS, cell < h.NUM_CELLS, 0)) - h.COUNT_BITS
    fields = counts + tl.arange(0, h.CELL_FIELDS)[None, :]
    halved = tl.load(fields, mask=shift > 0, other=0) >> tl.maximum(shift, 0)
    tl.debug_barrier()
    tl.store(fields, halved, mask=shift > 0)
