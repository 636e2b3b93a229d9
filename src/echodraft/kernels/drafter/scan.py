"""Find the earlier places in a request that resemble its last tokens.

A source is the position just after a match. Its key orders it by match length, similarity, then
recency, so the best sources are the same however the history is split among programs.
"""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import token_at


@triton.jit
def _resemblance(tokens, length, sources):
    """Compare the windows before `sources` [LANES] with the last: match lengths, equal tokens."""
    back = tl.arange(0, m.WINDOW)[None, :]
    last = token_at(tokens, length - 1 - back)
    equal = token_at(tokens, sources[:, None] - 1 - back) == last
    weight = tl.where(back < m.RECENT_TOKENS, 2, 1)
    return tl.min(tl.where(equal, m.WINDOW, back), 1), tl.sum(tl.where(equal, weight, 0), 1)


@triton.jit
def _key(length, sources, match_length, similarity):
    near = sources >= length - m.SIMILARITY_SPAN
    return (tl.where(near, similarity, 0) | match_length << 8).to(tl.int64) << 32 | sources


@triton.jit
def _merge(ranking, keys):
    """The best LANES of a descending `ranking` and `keys`, descending. Zero stands for none."""
    place = tl.arange(0, m.LANES)
    beaten = (keys[None, :] > ranking[:, None]).to(tl.int32)
    old_place = place + tl.sum(beaten, 1)
    new_place = tl.sum(1 - beaten + (keys[:, None] > keys[None, :]).to(tl.int32), 0)
    old = tl.where(old_place[:, None] == place[None, :], ranking[:, None], 0)
    new = tl.where(new_place[:, None] == place[None, :], keys[:, None], 0)
    return tl.max(old | new, 0)


@triton.jit
def _rank_block(tokens, length, end, ranking):
    """Offer the SCAN_BLOCK sources before `end` to the ranking."""
    lane = tl.arange(0, m.LANES)
    line = tl.arange(0, s.SCAN_BLOCK // m.LANES)[:, None]
    sources = end - s.SCAN_BLOCK + line * m.LANES + lane[None, :]
    bar = tl.max(tl.where(lane == m.RANKED_LANES - 1, ranking, 0))
    bar_length = (bar >> 40).to(tl.int32)
    most_similar: tl.constexpr = m.WINDOW + m.RECENT_TOKENS
    needed = bar_length + (_key(length, end - 1, bar_length, most_similar) < bar).to(tl.int32)

    # Few sources match as many tokens as the last in the ranking does.
    found = sources > 0
    remaining = (needed <= m.WINDOW).to(tl.int32)
    back = 0
    while (remaining > 0) & (back < tl.maximum(needed, 1)):
        back += 1
        found &= sources >= back
        earlier = tl.load(tokens + sources - back, mask=found, other=0)
        found &= earlier == token_at(tokens, length - back)
        remaining = tl.max(found.to(tl.int32))

    # Each lane takes the latest of its own that are left.
    while remaining > 0:
        latest = tl.max(tl.where(found, sources, 0), 0)
        match_length, similarity = _resemblance(tokens, length, latest)
        keys = _key(length, latest, match_length, similarity)
        ranking = _merge(ranking, tl.where(latest > 0, keys, 0))
        bar = tl.max(tl.where(lane == m.RANKED_LANES - 1, ranking, 0))
        hopeful = _key(length, latest, m.WINDOW, most_similar) > bar
        found &= (sources < latest[None, :]) & hopeful[None, :]
        remaining = tl.max(found.to(tl.int32))
    return ranking


@triton.jit
def scan_kernel(state, history, slots, wanted):
    """Grid [rows, parts]: each part ranks every `parts`-th block of a request, latest first."""
    row, part = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    tokens = history.tokens + slot * history.stride
    length = tl.where(tl.load(wanted + row) > 0, tl.load(history.lengths + slot), 0)
    ranking = tl.full([m.LANES], 0, tl.int64)
    end = length - part * s.SCAN_BLOCK
    while end > 1:
        ranking = _rank_block(tokens, length, end, ranking)
        end -= tl.num_programs(1) * s.SCAN_BLOCK
    tl.store(
        state.rankings + (row * s.SCAN_PARTS + part) * m.LANES + tl.arange(0, m.LANES), ranking
    )


@triton.jit
def _track_copy(request, tokens, length, best):
    """Follow the last long copy as far as it held, or take up the one with the key `best`."""
    source = tl.load(request + s.COPY_SOURCE).to(tl.int32)
    target = tl.load(request + s.COPY_TARGET).to(tl.int32)
    strength = tl.load(request + s.COPY_LENGTH).to(tl.int32)
    ahead = tl.arange(0, m.WINDOW)
    run = tl.where(strength > 0, m.WINDOW, 0)
    while run == m.WINDOW:
        inside = target + ahead < length
        read = tl.load(tokens + source + ahead, mask=inside, other=0)
        written = tl.load(tokens + target + ahead, mask=inside, other=1)
        run = tl.min(tl.where(read == written, m.WINDOW, ahead))
        source += run
        target += run
        strength = tl.minimum(strength + run, m.WINDOW)
    age = length - target
    strength = tl.where(age > m.MAX_COPY_AGE, 0, strength)
    best_length = (best >> 40).to(tl.int32)
    if (best_length >= m.MIN_COPY) & (2 * best_length + age > strength):
        source = best.to(tl.int32)
        target = length
        strength = best_length
    # Every warp has read the old values before one of them writes the new.
    tl.debug_barrier()
    tl.store(request + s.COPY_SOURCE, source)
    tl.store(request + s.COPY_TARGET, target)
    tl.store(request + s.COPY_LENGTH, strength)
    return source, tl.where(strength > 0, length - target, 0)


@triton.jit
def fill_lanes(state, row, slot, tokens, length, parts):
    """Join the rankings of a request's parts, and give each of its lanes a match."""
    lane = tl.arange(0, m.LANES)
    rankings = state.rankings + row * s.SCAN_PARTS * m.LANES + lane
    ranking = tl.load(rankings)
    part = 1
    while (part < parts) & (part * s.SCAN_BLOCK < length):
        ranking = _merge(ranking, tl.load(rankings + part * m.LANES))
        part += 1
    sources = tl.where(lane < m.RANKED_LANES, ranking.to(tl.int32), 0)

    request = state.requests + slot * s.REQUEST_FIELDS
    copy_source, age = _track_copy(request, tokens, length, tl.max(ranking))
    if age > 0:
        onward = copy_source + 1 + lane
        lengths, _ = _resemblance(tokens, length, tl.minimum(onward, length))
        lengths = tl.where(onward < length, lengths, 0)
        longest = tl.max(lengths)
        resumed = tl.min(tl.where(lengths == longest, onward, length))
        sources = tl.where(lane == m.ALIGNED_LANE, copy_source + age, sources)
        sources = tl.where((lane == m.RESUMED_LANE) & (longest > 0), resumed, sources)

    match_length, similarity = _resemblance(tokens, length, sources)
    beyond_match = similarity - match_length - tl.minimum(match_length, m.RECENT_TOKENS)
    lanes = state.lanes + slot * s.LANE_FIELDS + lane
    tl.store(lanes + s.DISTANCE, tl.where(sources > 0, length - sources, 0))
    tl.store(lanes + s.MATCH_LENGTH, match_length)
    tl.store(lanes + s.SIMILARITY, tl.maximum(beyond_match, 0))
    tl.store(request + s.SCANNED, length)
    tl.debug_barrier()
