"""The memory that requests share. `drafting/host/memory.py` says why order does not matter."""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import mix


@triton.jit
def context_keys(state, scope, end, position, order):
    """Hash the contexts that end at the pointers `end`, at the indices `order` into ORDERS.

    `position` is how many tokens stand before `end`.
    """
    size = tl.load(state.tables + order)
    key = scope + tl.zeros_like(position + size)
    for back in tl.static_range(1, s.MAX_ORDER + 1):
        token = tl.load(end - back, mask=position >= back, other=m.PADDING_TOKEN)
        key = tl.where(size >= back, mix(key, token), key)
    return mix(key, order)


@triton.jit
def row_of(state, key):
    return (key & 0x7FFFFFFF) * state.memory_rows >> 31


@triton.jit
def fingerprint_of(key):
    return tl.maximum(key >> 36 & m.FINGERPRINT_MASK, 1)


@triton.jit
def overflow_index(state, key, token):
    """Where a successor that found its row full is counted. Token -1 stands for them all."""
    return row_of(state, mix(key, token + 2))


@triton.jit
def choose_slots(state, row, scope, tokens, first, end):
    """First pass, for the tokens from `first` to `end`: find or challenge a slot for each order."""
    entry = tl.arange(0, s.UPDATE_FIELD)
    order = entry % s.ORDER_TILE
    position = first + entry // s.ORDER_TILE
    token = tl.load(tokens + position, mask=position < end, other=-1)
    valid = (token >= 0) & (token < state.vocab_size) & (order < m.NUM_ORDERS)
    key = context_keys(state, scope, tokens + position, tl.where(valid, position, 0), order)
    identity = fingerprint_of(key) << m.TOKEN_BITS | token
    ways = row_of(state, key) * m.WAYS
    start = (mix(key, token) >> 40).to(tl.int32)

    step = tl.arange(0, m.WAYS)[None, :]
    way = (start[:, None] + step) & m.WAYS - 1
    held = tl.load(state.memory + ways[:, None] + way, mask=valid[:, None], other=0)
    count = (held >> m.COUNT_SHIFT).to(tl.int32)
    mine = held & m.IDENTITY_MASK == identity[:, None]
    # The successor's own slot sorts first, then the weakest.
    strength = tl.where(mine, -1, count + (held != 0).to(tl.int32))
    best = tl.min(strength * m.WAYS + step, 1)
    best_step = best & m.WAYS - 1
    raised = tl.minimum(tl.max(tl.where(mine, count, 0), 1) + 1, m.MAX_COUNT)
    contested = valid & (best >= 2 * m.WAYS)

    counter = overflow_index(state, key, token)
    tl.atomic_add(state.overflow + counter, 1, mask=contested, sem="relaxed")
    tl.atomic_add(state.overflow + overflow_index(state, key, -1), 1, mask=contested, sem="relaxed")
    update = state.updates + row * 3 * s.UPDATE_FIELD + entry
    tl.store(update, tl.where(valid, ways + ((start + best_step) & m.WAYS - 1), -1))
    new_count = tl.where(contested, 0, raised).to(tl.int64)
    tl.store(update + s.UPDATE_FIELD, new_count << m.COUNT_SHIFT | identity)
    tl.store(update + 2 * s.UPDATE_FIELD, counter)


@triton.jit
def claim_slots(state, row):
    """Second pass: the higher count keeps the slot."""
    update = state.updates + row * 3 * s.UPDATE_FIELD + tl.arange(0, s.UPDATE_FIELD)
    slot = tl.load(update)
    value = tl.load(update + s.UPDATE_FIELD)
    contested = (slot >= 0) & (value >> m.COUNT_SHIFT == 0)
    count = tl.load(state.overflow + tl.load(update + 2 * s.UPDATE_FIELD), mask=contested, other=0)
    value |= tl.minimum(count, m.MAX_COUNT).to(tl.int64) << m.COUNT_SHIFT
    tl.atomic_max(state.memory + slot, value, mask=slot >= 0, sem="relaxed")


@triton.jit
def sweep_span(size, period, before, after):
    """A sweep passes `size` entries every `period` tokens: its first between two times, and how
    many."""
    start = before % period
    first = start * size // period
    return first, (start + after - before) * size // period - first


@triton.jit
def age(state, before, after):
    """Halve the counts in this program's share of the rows that the sweep passes."""
    block: tl.constexpr = 128
    rows: tl.constexpr = state.memory_rows
    first, count = sweep_span(rows, min(m.HALF_LIFE, rows // 2 + 1), before, after)
    done = tl.program_id(0).to(tl.int64) * block
    while done < tl.minimum(count, rows):
        offset = done + tl.arange(0, block)
        passed = offset < tl.minimum(count, rows)
        row = (first + offset) % rows
        halvings = tl.minimum((count - offset + rows - 1) // rows, 31)
        slots = state.memory + row[:, None] * m.WAYS + tl.arange(0, m.WAYS)[None, :]
        held = tl.load(slots, mask=passed[:, None], other=0)
        overflow = tl.load(state.overflow + row, mask=passed, other=0)
        halved = held >> m.COUNT_SHIFT >> halvings[:, None] << m.COUNT_SHIFT
        tl.store(slots, halved | held & m.IDENTITY_MASK, mask=passed[:, None])
        tl.store(state.overflow + row, overflow >> halvings, mask=passed)
        done += tl.num_programs(0) * block
