"""The memory that requests share: for each recent context, its most frequent successors.

A context's key picks a row and a fingerprint. An update takes two passes, and neither depends on
the order of its entries: the first reads the slots and only adds to the overflow counts, the
second reads the overflow counts and only raises slots to a maximum.
"""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.host.jit import helper
from echodraft.drafting.host.simd import load_token, mix, prefetch
from echodraft.drafting.host.state import TOKEN_BYTES, Record, State

_ORDERS = np.array(m.ORDERS)
_ROW_BYTES = m.WAYS * 8
_TOTAL = -1  # in place of a token: all successors of a context
_CONTESTED = 0  # in place of a count: take it from the overflow counts


@helper
def row_of(state: State, key: int) -> int:
    return (key & 0x7FFFFFFF) * len(state.slots) >> 31


@helper
def fingerprint_of(key: int) -> int:
    """Never zero, which is what an empty slot holds."""
    return max(key >> 36 & m.FINGERPRINT_MASK, 1)


@helper
def fill_keys(state: State, scope: int, end: int, keys: NDArray[np.int64]) -> None:
    """Hash the contexts that end at an address, one for each order, and fetch their rows."""
    key = scope
    back = 0
    for index in range(m.NUM_ORDERS):
        while back < _ORDERS[index]:
            back += 1
            key = mix(key, load_token(end - back * TOKEN_BYTES))
        keys[index] = mix(key, index)
        prefetch(state.slots.ctypes.data + row_of(state, keys[index]) * _ROW_BYTES)


@helper
def _overflow_index(state: State, key: int, token: int) -> int:
    return row_of(state, mix(key, token + 2))


@helper
def overflow_total(state: State, key: int) -> int:
    """How many successors of a context found its row full."""
    return state.overflow[_overflow_index(state, key, _TOTAL)]


@helper
def _choose_slot(state: State, update: Record) -> None:
    """First pass: find the successor's slot, or else the weakest, which it then challenges."""
    token = update.value
    row = row_of(state, update.key)
    identity = fingerprint_of(update.key) << m.TOKEN_BITS | token
    # Newcomers start from different ways, so that they seldom pick the same empty slot.
    start = mix(update.key, token) >> 40
    weakest = 1 << 20
    for step in range(m.WAYS):
        way = (start + step) & (m.WAYS - 1)
        held = state.slots[row, way]
        count = held >> m.COUNT_SHIFT
        if held & m.IDENTITY_MASK == identity:
            update.slot = row * m.WAYS + way
            update.value = min(count + 1, m.MAX_COUNT) << m.COUNT_SHIFT | identity
            return
        strength = count + (held != 0)
        if strength < weakest:
            weakest = strength
            update.slot = row * m.WAYS + way
    if weakest <= 1:  # empty, or aged down to a count of zero
        update.value = 1 << m.COUNT_SHIFT | identity
    else:
        update.value = _CONTESTED << m.COUNT_SHIFT | identity
        state.overflow[_overflow_index(state, update.key, token)] += 1
        state.overflow[_overflow_index(state, update.key, _TOTAL)] += 1


@helper
def _claim_slot(state: State, update: Record) -> None:
    """Second pass: the higher count keeps the slot."""
    value = update.value
    if value >> m.COUNT_SHIFT == _CONTESTED:
        count = state.overflow[_overflow_index(state, update.key, value & m.TOKEN_MASK)]
        value |= min(count, m.MAX_COUNT) << m.COUNT_SHIFT
    row, way = update.slot // m.WAYS, update.slot % m.WAYS
    state.slots[row, way] = max(state.slots[row, way], value)


@helper
def remember(state: State, updates: NDArray[np.void], count: int) -> None:
    """Apply the first `count` updates, each a context's key with a successor as its value."""
    for index in range(count):
        _choose_slot(state, updates[index])
    for index in range(count):
        _claim_slot(state, updates[index])


@helper
def age(state: State, tokens_before: int, tokens_after: int) -> None:
    """Halve the counts in the rows that a rolling sweep passes between two times.

    A successor whose count reaches zero still votes, but any newcomer may take its slot.
    """
    rows = len(state.slots)
    # A table too small for a half-life's tokens ages faster, or it would stay full of old text.
    half_life = min(m.HALF_LIFE, rows // 2 + 1)
    start = tokens_before % half_life
    first = start * rows // half_life
    row = first
    for _ in range((start + tokens_after - tokens_before) * rows // half_life - first):
        for way in range(m.WAYS):
            held = state.slots[row, way]
            state.slots[row, way] = (
                held >> m.COUNT_SHIFT + 1 << m.COUNT_SHIFT | held & m.IDENTITY_MASK
            )
        state.overflow[row] >>= 1
        row = row + 1 if row + 1 < rows else 0
