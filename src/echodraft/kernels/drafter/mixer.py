"""Score the candidates for a position, and update the online weights from its true token."""

import triton
import triton.language as tl

from echodraft.kernels.drafter import features as f
from echodraft.kernels.drafter import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import bit_length
from echodraft.kernels.drafter.memory import sweep_span


@triton.jit
def _exp(state, logit):
    """e to a power that is at most zero, from Q16 to Q24."""
    step = ((1 << m.EXP_SHIFT - 1) - logit) >> m.EXP_SHIFT
    return tl.load(state.constants + s.EXP_TABLE + tl.minimum(step, s.LAST_EXP)).to(tl.int64)


@triton.jit
def score(state, table, count, position_weight):
    """The Q15 probability of each of a feature table's `count` candidates: [CANDIDATES]."""
    group: tl.constexpr = 8
    column = tl.arange(0, s.COLUMNS)
    unit = tl.arange(0, m.HIDDEN)
    features = tl.load(table + s.POSITION_FEATURES + column)[:, None]
    shared = tl.load(state.embeddings + features * m.HIDDEN + unit, mask=features >= 0, other=0)
    shared = tl.sum(shared.to(tl.int32), 0)
    output_layer = tl.load(state.embeddings + f.NUM_FEATURES * m.HIDDEN + unit).to(tl.int32)
    bias = tl.load(state.weights + position_weight * s.WEIGHT_FIELDS)

    done = 0
    while done < count:
        members = done + tl.arange(0, group)
        votes = tl.load(table + members[:, None] * s.COLUMNS + column)
        weights = tl.load(state.weights + votes * s.WEIGHT_FIELDS, mask=votes >= 0, other=0)
        fitted = ((votes >= 0) & (votes < f.NUM_FEATURES))[:, :, None]
        inputs = tl.load(state.embeddings + votes[:, :, None] * m.HIDDEN + unit, fitted, other=0)
        hidden = (tl.sum(inputs.to(tl.int32), 1) + shared).to(tl.int16)
        prior = tl.sum(tl.maximum(hidden.to(tl.int32), 0) * output_layer, 1)
        tl.store(table + s.LOGITS + members, bias + tl.sum(weights, 1) + prior)
        done += group
    tl.debug_barrier()

    candidate = tl.arange(0, s.CANDIDATES)
    logits = tl.load(table + s.LOGITS + candidate, mask=candidate < count, other=0).to(tl.int64)
    top = tl.max(logits)  # the last is always 0, the logit of "none of them"
    odds = tl.where(candidate < count, _exp(state, logits - top), 0)
    scale = (1 << 32 + m.PROBABILITY_BITS) // (tl.sum(odds) + _exp(state, -top))
    return (odds * scale >> 32).to(tl.int32)


@triton.jit
def _add_gradient(state, index, gradient, mask):
    weight = state.weights + index * s.WEIGHT_FIELDS
    zero = tl.zeros_like(index)
    tl.atomic_add(weight + s.GRADIENT, gradient + zero, mask=mask, sem="relaxed")
    first = mask & (tl.atomic_max(weight + s.TOUCHED, zero + 1, mask=mask, sem="relaxed") == 0)
    place = tl.atomic_add(state.counters + s.NUM_TOUCHED + zero, 1, mask=first, sem="relaxed")
    tl.store(state.touched + place, index, mask=first)


@triton.jit
def add_gradients(state, table, count, position_weight, gradients):
    """Accumulate `gradients` [CANDIDATES], those of the logits, for each candidate's weights."""
    group: tl.constexpr = 16
    _add_gradient(state, position_weight, tl.sum(gradients), position_weight >= 0)
    tl.debug_barrier()
    tl.store(table + s.LOGITS + tl.arange(0, s.CANDIDATES), gradients)
    tl.debug_barrier()
    done = 0
    while done < count:
        members = done + tl.arange(0, group)[:, None]
        gradient = tl.load(table + s.LOGITS + members)
        votes = tl.load(table + members * s.COLUMNS + tl.arange(0, s.COLUMNS))
        _add_gradient(state, votes, gradient, (votes >= 0) & (tl.abs(gradient) >= m.MIN_GRADIENT))
        done += group


@triton.jit
def apply_gradients(state):
    """One Adagrad step for this program's share of the weights that have a gradient."""
    block: tl.constexpr = 256
    count = tl.load(state.counters + s.NUM_TOUCHED)
    done = tl.program_id(0) * block
    while done < count:
        entry = done + tl.arange(0, block)
        mask = entry < count
        index = tl.load(state.touched + entry, mask=mask, other=0)
        learned = state.weights + index * s.WEIGHT_FIELDS
        gradient = tl.load(learned + s.GRADIENT, mask=mask, other=0).to(tl.int64)
        squares = tl.load(learned + s.SQUARES, mask=mask, other=0)
        squares = tl.minimum(squares + (gradient * gradient >> m.PROBABILITY_BITS), (1 << 31) - 1)
        step = gradient * tl.load(state.constants + s.RATE_TABLE + bit_length(squares))
        step *= tl.where(index >= f.NUM_FEATURES, m.TOKEN_RATE, 1)
        weight = tl.load(learned + s.WEIGHT, mask=mask, other=0)
        moved = weight + (step + m.PROBABILITY_ONE // 2 >> m.PROBABILITY_BITS)
        moved = tl.maximum(tl.minimum(moved, m.MAX_WEIGHT), -m.MAX_WEIGHT)
        tl.debug_barrier()
        tl.store(learned + s.WEIGHT, moved, mask=mask)
        tl.store(learned + s.SQUARES, squares, mask=mask)
        tl.store(learned + s.GRADIENT, 0, mask=mask)
        tl.store(learned + s.TOUCHED, 0, mask=mask)
        done += tl.num_programs(0) * block


@triton.jit
def _decay_range(weights, size, period, before, after):
    block: tl.constexpr = 256
    first, count = sweep_span(size, period, before, after)
    done = tl.program_id(0).to(tl.int64) * block
    while done < tl.minimum(count, size):
        offset = done + tl.arange(0, block)
        passed = offset < tl.minimum(count, size)
        learned = weights + (first + offset) % size * s.WEIGHT_FIELDS
        weight = tl.load(learned + s.WEIGHT, mask=passed, other=0)
        squares = tl.load(learned + s.SQUARES, mask=passed, other=0)
        left = count
        while left > done:  # a large batch takes the clock hand round more than once
            pull = weight + (1 << m.DECAY_SHIFT - 1) >> m.DECAY_SHIFT
            weight -= tl.where(offset < left, pull, 0)
            squares -= tl.where(offset < left, squares >> m.DECAY_SHIFT, 0)
            left -= size
        tl.store(learned + s.WEIGHT, weight, mask=passed)
        tl.store(learned + s.SQUARES, squares, mask=passed)
        done += tl.num_programs(0) * block


@triton.jit
def decay(state, before, after):
    """Decay towards zero this program's share of the online weights that the clock hand passes."""
    _decay_range(state.weights, f.NUM_FEATURES, m.FEATURE_DECAY_TOKENS, before, after)
    token_weights = state.weights + f.NUM_FEATURES * s.WEIGHT_FIELDS
    _decay_range(token_weights, 1 << m.TOKEN_WEIGHT_BITS, m.TOKEN_DECAY_TOKENS, before, after)
