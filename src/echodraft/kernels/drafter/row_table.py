"""The tables of recycled logits. `drafting/host/row_table.py` describes them."""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import mix


@triton.jit
def own_table(req_index):
    """Where a request's table begins in `state.row_tables`. The base begins at 0."""
    return s.FIRST_OWN_TABLE + req_index * m.OWN_WORDS


@triton.jit
def owns_table(request):
    """Triton 3.9's interpreter takes a compared scalar for an integer once it is broadcast."""
    return tl.where(tl.load(request + s.HAS_TABLE) != 0, True, False)


@triton.jit
def considered_table(state, req_index):
    return state.row_tables + own_table(req_index) + m.OWN_SET_WORDS


@triton.jit
def considered_index(token):
    return (token ^ token >> m.CONSIDERED_BITS) & s.CONSIDERED_SIZE - 1


@triton.jit
def view_key(view, context, position):
    """The key of the row that predicts `position`. `context` begins with the latest token."""
    seed, wide = tl.full((), 1, tl.int64), position.to(tl.int64)
    one = mix(seed, context[0])
    two = mix(one, context[1])
    key = tl.where(view == m.SKIP_ONE, mix(seed, context[1]), wide << 32 | wide)
    key = tl.where(view == m.LAST_THREE, mix(two, context[2]), key)
    return tl.where(view == m.LAST_ONE, one, tl.where(view == m.LAST_TWO, two, key))


@triton.jit
def set_offset(scale, view, key):
    """Where a key's set begins in its table."""
    first, sets = tl.zeros_like(view), tl.zeros_like(view)
    for each in tl.static_range(tl.constexpr(s.NUM_VIEWS)):
        first = tl.where(view == each, m.FIRST_SETS[each], first)
        sets = tl.where(view == each, m.VIEW_SETS[each], sets)
    return (first * scale + (key.to(tl.int32) & sets * scale - 1)) * m.SET_WORDS


@triton.jit
def _fingerprint(key):
    return tl.maximum(key >> 32 & m.TOKEN_MASK, 1).to(tl.int32)


@triton.jit
def _load_set(sets, word, mask):
    """A word of each of a set's two slots, and their headers."""
    first = tl.load(sets + word, mask=mask, other=0)
    second = tl.load(sets + m.SLOT_WORDS + word, mask=mask, other=0)
    headers = sets + m.SLOT_ENTRIES + tl.zeros_like(word)
    first_header = tl.load(headers, mask=mask, other=0)
    return first, second, first_header, tl.load(headers + m.SLOT_WORDS, mask=mask, other=0)


@triton.jit
def find_slots(state, req_index, has_table, context, position, cell):
    """The word `cell` of a position's NUM_LOOKUPS slots. A slot that is not there has zeros."""
    lookup = cell // m.SLOT_WORDS
    in_base = lookup > s.NUM_VIEWS
    view = tl.where(in_base, lookup - s.NUM_VIEWS - 1, tl.minimum(lookup, m.POSITION))
    key = view_key(view, context, position - (lookup == s.NUM_VIEWS).to(tl.int32))
    sets = state.row_tables + tl.where(in_base, 0, own_table(req_index))
    sets += set_offset(tl.where(in_base, m.BASE_SCALE, 1), view, key)
    exists = (lookup < m.NUM_LOOKUPS) & (in_base | has_table)
    first, second, first_header, second_header = _load_set(sets, cell % m.SLOT_WORDS, exists)
    words = tl.where(second_header & m.TOKEN_MASK == _fingerprint(key), second, 0)
    return tl.where(first_header & m.TOKEN_MASK == _fingerprint(key), first, words)


@triton.jit
def share_of(top, token):
    """The share that each row of `top` [..., TOP_K] gives its `token`, which is [..., 1]."""
    shares = tl.where(top & m.TOKEN_MASK == token, top >> m.TOKEN_BITS, 0)
    return tl.max(shares, len(shares.shape) - 1)


@triton.jit
def _times(share, rate):
    return share * rate + (1 << m.BLEND_BITS - 1) >> m.BLEND_BITS


@triton.jit
def _blend(slots, top, rate):
    """Move each slot's mean towards its row, and keep the largest entries of both: [rows, 8]."""
    word = tl.arange(0, m.SLOT_WORDS)[None, :]
    is_entry = word < m.SLOT_ENTRIES
    tokens = tl.where(is_entry, slots & m.TOKEN_MASK, -1)
    wanted = share_of(top[:, None, :], tokens[:, :, None])
    slots += _times(wanted - (slots >> m.TOKEN_BITS), rate) << m.TOKEN_BITS
    is_known = tl.max((tokens[:, :, None] == (top & m.TOKEN_MASK)[:, None, :]).to(tl.int32), 1)
    scaled = _times(top >> m.TOKEN_BITS, rate) << m.TOKEN_BITS | top & m.TOKEN_MASK
    unknown = tl.where(is_known > 0, -1, scaled)
    goes_on = rate >= 0
    for rank in tl.static_range(tl.constexpr(m.TOP_K)):  # from the likeliest down
        entry = tl.sum(tl.where(word == rank, unknown, 0), 1, keep_dims=True)
        keyed = tl.where(is_entry, slots.to(tl.int64) << 8 | word, 1 << 62)
        least = tl.min(keyed, 1, keep_dims=True)
        goes_on &= (entry < 0) | (entry >> m.TOKEN_BITS > least >> 8 + m.TOKEN_BITS)
        slots = tl.where(goes_on & (entry >= 0) & (keyed == least), entry, slots)
    return slots


@triton.jit
def _add_to_sets(sets, key, top, weight, max_weight, mask):
    """Add rows whose sets all differ. All but `top` [rows, TOP_K] are [rows, 1]."""
    word = tl.arange(0, m.SLOT_WORDS)[None, :]
    first, second, first_header, second_header = _load_set(sets, word, mask)
    in_first = first_header & m.TOKEN_MASK == _fingerprint(key)
    in_second = second_header & m.TOKEN_MASK == _fingerprint(key)
    found = in_first | in_second
    is_lighter = second_header >> m.TOKEN_BITS < first_header >> m.TOKEN_BITS
    takes_second = tl.where(found, ~in_first, is_lighter)
    held = tl.where(found, tl.where(takes_second, second_header, first_header) >> m.TOKEN_BITS, 0)
    total = weight + tl.max(held, 1, keep_dims=True)
    blended = _blend(tl.where(takes_second, second, first), top, (weight << m.BLEND_BITS) // total)
    header = tl.minimum(total, max_weight) << m.TOKEN_BITS | _fingerprint(key)
    words = tl.where(word == m.SLOT_ENTRIES, header, tl.where(found, blended, top))
    tl.debug_barrier()
    tl.store(sets + tl.where(takes_second, m.SLOT_WORDS, 0) + word, words, mask=mask)
    tl.debug_barrier()


@triton.jit
def add_rows(table, offset, key, top, weight, max_weight, num_rows):
    """Add the first `num_rows` rows to the sets at `offset`, as if one after the other.

    Only rows of one set must take turns. So each wave adds the next row of every set.
    """
    row = tl.arange(0, key.shape[0])
    block: tl.constexpr = min(key.shape[0], s.PAIRS_AT_ONCE // key.shape[0])
    turn = tl.zeros_like(row)
    for first in range(0, key.shape[0], block):
        other = first + tl.arange(0, block)
        in_set = tl.gather(offset, other, 0)[:, None] == offset[None, :]
        turn += tl.sum((in_set & (other[:, None] < row[None, :])).to(tl.int32), 0)
    turn = tl.where(row < num_rows, turn, -1)
    wave, last = 0, tl.max(turn)
    while wave <= last:
        rows = (table + offset)[:, None], key[:, None], top, weight[:, None]
        _add_to_sets(*rows, max_weight, (turn == wave)[:, None])
        wave += 1
