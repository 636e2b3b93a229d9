"""The memory, a cross-request n-gram cache. `drafting/host/memory.py` describes it."""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import mix, token_at


@triton.jit
def load_context(tokens, position):
    """The MAX_ORDER tokens before `position`, as a tuple that begins with the latest."""
    context = ()
    for back in tl.static_range(1, s.MAX_ORDER + 1):
        context += (token_at(tokens, position - back),)  # type: ignore[assignment]
    return context


@triton.jit
def extend_context(context, token):
    extended = (token,)
    for back in tl.static_range(s.MAX_ORDER - 1):
        extended += (context[back],)  # type: ignore[assignment]
    return extended


@triton.jit
def context_keys(scope, context, order):
    """Hash a context, to the lengths at the indices `order` into ORDERS."""
    key = scope
    keys = tl.zeros(order.shape, tl.int64)
    for index in tl.static_range(tl.constexpr(m.NUM_ORDERS)):
        for back in tl.static_range(
            tl.constexpr(s.ORDER_STARTS[index]), tl.constexpr(m.ORDERS[index])
        ):
            key = mix(key, context[back])
        keys = tl.where(order == index, key, keys)
    return mix(keys, order)


@triton.jit
def set_of(state, scope, key):
    lasting: tl.constexpr = state.memory_sets - state.throwaway_sets
    first, sets = 0, lasting
    if state.throwaway_sets > 0:
        throwaway = scope & m.THROWAWAY_BIT != 0
        first = tl.where(throwaway, lasting, 0)
        sets = tl.where(throwaway, state.throwaway_sets, lasting)
    return first + ((key & 0x7FFFFFFF) * sets >> 31)


@triton.jit
def fingerprint_of(key):
    return tl.maximum(key >> 36 & m.FINGERPRINT_MASK, 1)


@triton.jit
def overflow_index(state, scope, key, token):
    """Where a successor that found its set full is counted. Token -1 stands for them all."""
    return set_of(state, scope, mix(key, token + 2))


@triton.jit
def probe_entries(state, row, scope, tokens, first, end):
    """First pass, for the tokens from `first` to `end`: pick an entry for each order."""
    entry = tl.arange(0, s.UPDATE_FIELD)
    order = entry % s.ORDER_TILE
    position = first + entry // s.ORDER_TILE
    token = tl.load(tokens + position, mask=position < end, other=-1)
    valid = (token >= 0) & (token < state.vocab_size) & (order < m.NUM_ORDERS)
    key = context_keys(scope, load_context(tokens, tl.where(valid, position, 0)), order)
    identity = fingerprint_of(key) << m.TOKEN_BITS | token
    ways = set_of(state, scope, key) * m.WAYS
    start = (mix(key, token) >> 40).to(tl.int32)

    step = tl.arange(0, m.WAYS)[None, :]
    way = (start[:, None] + step) & m.WAYS - 1
    stored = tl.load(state.memory + ways[:, None] + way, mask=valid[:, None], other=0)
    count = (stored >> m.COUNT_SHIFT).to(tl.int32)
    hit = stored & m.IDENTITY_MASK == identity[:, None]
    # The successor's own entry sorts first, then the least frequent.
    priority = tl.where(hit, -1, count + (stored != 0).to(tl.int32))
    best = tl.min(priority * m.WAYS + step, 1)
    best_step = best & m.WAYS - 1
    raised = tl.minimum(tl.max(tl.where(hit, count, 0), 1) + 1, m.MAX_COUNT)
    overflowed = valid & (best >= 2 * m.WAYS)

    counter = overflow_index(state, scope, key, token)
    tl.atomic_add(state.overflow + counter, 1, mask=overflowed, sem="relaxed")
    tl.atomic_add(
        state.overflow + overflow_index(state, scope, key, -1), 1, mask=overflowed, sem="relaxed"
    )
    update = state.updates + row * 3 * s.UPDATE_FIELD + entry
    tl.store(update, tl.where(valid, ways + ((start + best_step) & m.WAYS - 1), -1))
    new_count = tl.where(overflowed, 0, raised).to(tl.int64)
    tl.store(update + s.UPDATE_FIELD, new_count << m.COUNT_SHIFT | identity)
    tl.store(update + 2 * s.UPDATE_FIELD, counter)


@triton.jit
def write_entries(state, row):
    """Second pass: the higher count keeps the entry."""
    update = state.updates + row * 3 * s.UPDATE_FIELD + tl.arange(0, s.UPDATE_FIELD)
    entry = tl.load(update)
    value = tl.load(update + s.UPDATE_FIELD)
    overflowed = (entry >= 0) & (value >> m.COUNT_SHIFT == 0)
    count = tl.load(state.overflow + tl.load(update + 2 * s.UPDATE_FIELD), mask=overflowed, other=0)
    value |= tl.minimum(count, m.MAX_COUNT).to(tl.int64) << m.COUNT_SHIFT
    tl.atomic_max(state.memory + entry, value, mask=entry >= 0, sem="relaxed")


@triton.jit
def sweep_span(size, period, before, after):
    """The first index and the count that a clock hand passes between two token counts.

    It goes round `size` entries once in `period` tokens.
    """
    start = before % period
    first = start * size // period
    return first, (start + after - before) * size // period - first


@triton.jit
def age(state, part: tl.constexpr, sets: tl.constexpr, before, after):
    """Halve the counts in this program's share of the sets that a part's clock hand passes.

    The part is the `sets` sets from the index `part` on.
    """
    block: tl.constexpr = 128
    first, count = sweep_span(sets, min(m.HALF_LIFE, sets // 2 + 1), before, after)
    done = tl.program_id(0).to(tl.int64) * block
    while done < tl.minimum(count, sets):
        offset = done + tl.arange(0, block)
        passed = offset < tl.minimum(count, sets)
        set_index = part + (first + offset) % sets
        halvings = tl.minimum((count - offset + sets - 1) // sets, 31)
        entries = state.memory + set_index[:, None] * m.WAYS + tl.arange(0, m.WAYS)[None, :]
        stored = tl.load(entries, mask=passed[:, None], other=0)
        overflow = tl.load(state.overflow + set_index, mask=passed, other=0)
        halved = stored >> m.COUNT_SHIFT >> halvings[:, None] << m.COUNT_SHIFT
        tl.debug_barrier()
        tl.store(entries, halved | stored & m.IDENTITY_MASK, mask=passed[:, None])
        tl.store(state.overflow + set_index, overflow >> halvings, mask=passed)
        done += tl.num_programs(0) * block
