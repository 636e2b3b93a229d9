"""Look up a context's successors in the memory: an entry for each way of each order."""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.memory import context_keys, fingerprint_of, overflow_index, set_of


@triton.jit
def sum_ways(values):
    """For each entry, the sum of `values` over the ways of its order."""
    sums = tl.sum(tl.reshape(values, (s.ORDER_TILE, m.WAYS)), 1)
    return tl.reshape(tl.broadcast_to(sums[:, None], (s.ORDER_TILE, m.WAYS)), values.shape)


@triton.jit
def _look_up(state, scope, context):
    """Each order's ways: which hold a successor, its token and count, and the order's total."""
    entry = tl.arange(0, s.ORDER_TILE * m.WAYS)
    order = entry // m.WAYS
    key = context_keys(scope, context, order)
    stored = tl.load(state.memory + set_of(state, scope, key) * m.WAYS + entry % m.WAYS)
    # Only a crowded set needs it, but to find that out first would take another round of loads.
    overflow = tl.load(state.overflow + overflow_index(state, scope, key, -1))
    hit = (order < m.NUM_ORDERS) & (
        stored >> m.TOKEN_BITS & m.FINGERPRINT_MASK == fingerprint_of(key)
    )
    counts = (stored >> m.COUNT_SHIFT).to(tl.int32)
    crowded = sum_ways(hit.to(tl.int32)) >= m.WAYS - 2
    total = sum_ways(tl.where(hit, tl.maximum(2 * counts, 1), 0))
    total += tl.where(crowded, 2 * overflow, 0)
    return hit, (stored & m.TOKEN_MASK).to(tl.int32), counts, total


@triton.jit
def _add_preloaded(state, context, hit, token, counts, total):
    """A successor that the scope knows adds its count. A new one joins if its way is free."""
    scope = tl.full((), m.PRELOAD_SEED, tl.int64)
    found, found_token, found_counts, found_total = _look_up(state, scope, context)
    tile: tl.constexpr = (s.ORDER_TILE, m.WAYS)
    own = tl.reshape(tl.where(hit, token, -1), tile)
    same = own[:, :, None] == tl.reshape(tl.where(found, found_token, -2), tile)[:, None, :]
    added = tl.sum(tl.where(same, tl.reshape(found_counts, tile)[:, None, :], 0), 2)
    known = tl.reshape(tl.max(same.to(tl.int32), 1), token.shape) > 0
    counts = tl.minimum(counts + tl.reshape(added, token.shape), m.MAX_COUNT)
    return (
        hit | found & ~known,
        tl.where(hit, token, found_token),
        tl.where(hit, counts, found_counts),
        total + found_total,
    )


@triton.jit
def find_successors(state, scope, context):
    """Whether each entry holds a successor, its token and count, and its order's total.

    Each is [ORDER_TILE * WAYS].
    """
    if state.memory_sets == 0:
        token = tl.zeros((s.ORDER_TILE * m.WAYS,), tl.int32)
        hit, counts, total = token != 0, token, token
    else:
        hit, token, counts, total = _look_up(state, scope, context)
        if state.preloaded:
            hit, token, counts, total = _add_preloaded(state, context, hit, token, counts, total)
    return hit, token, counts, total
