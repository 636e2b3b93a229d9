"""The vote sources: each adds candidate tokens for one position, and sets their features."""

import triton
import triton.language as tl

from echodraft.kernels.drafter import features as f
from echodraft.kernels.drafter import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.candidates import set_position_feature, vote
from echodraft.kernels.drafter.integers import bit_length, bucket, mix, octave, seen_index
from echodraft.kernels.drafter.memory import context_keys, fingerprint_of, overflow_index, set_of


@triton.jit
def continuations(tokens, scan_length, distance, depth):
    """Each match's token at `depth`: [NUM_MATCHES]. An overlapping copy repeats, as in LZ77."""
    position = scan_length - distance + depth % tl.maximum(distance, 1)
    return tl.load(tokens + position, mask=distance > 0, other=-1)


@triton.jit
def _share(split, whole):
    return split * (m.NUM_SHARES - 1) // tl.maximum(whole, 1)


@triton.jit
def _vote_distance(table, candidate, feature: tl.constexpr, distance, output_length, mask):
    in_output = (distance <= output_length).to(tl.int32)
    vote(table, candidate, feature, octave(distance), in_output, mask)


@triton.jit
def _number_candidates(token, valid):
    """Number the distinct valid tokens from 0. Returns each one's number, and how many."""
    index = tl.arange(0, token.shape[0])
    same = (token[:, None] == token[None, :]) & valid[None, :]
    first = tl.min(tl.where(same, index[None, :], token.shape[0]), 1)
    is_first = first == index
    number = tl.sum((is_first[None, :] & (index[None, :] < first[:, None])).to(tl.int32), 1)
    return number, tl.sum(is_first.to(tl.int32))


@triton.jit
def _history_votes(state, table, matches, candidate, token, valid, alive, depth, output_length):
    """The votes of the ranked matches. Of those that agree, the first sets the features."""
    match = tl.arange(0, m.NUM_MATCHES)
    distance = tl.load(matches + s.DISTANCE)
    match_length = tl.load(matches + s.MATCH_LENGTH)
    similarity = bucket(state, tl.load(matches + s.SIMILARITY))
    live = alive & (match < m.RANKED_MATCHES)
    leads = match == tl.min(tl.where(live, match, m.NUM_MATCHES))
    best = live & (match_length == tl.max(tl.where(leads, match_length, 0)))
    num_live, num_best = tl.sum(live.to(tl.int32)), tl.sum(best.to(tl.int32))
    length = bucket(state, match_length + depth)
    set_position_feature(table, f.BEST_MATCH, tl.max(tl.where(leads, length, 0)))
    set_position_feature(table, f.LIVE_MATCHES, bucket(state, num_live))
    set_position_feature(table, f.BEST_MATCHES, bucket(state, num_best))
    set_position_feature(table, f.BEST_SIMILARITY, tl.max(tl.where(leads, similarity, 0)))

    voters = (token[:, None] == token[None, :]) & live[None, :]
    first = valid & (tl.min(tl.where(voters, match[None, :], m.NUM_MATCHES), 1) == match)
    votes = tl.sum(voters.to(tl.int32), 1)
    best_votes = tl.sum((voters & best[None, :]).to(tl.int32), 1)
    nearest = tl.min(tl.where(voters, distance[None, :], distance[:, None]), 1)
    rank = tl.where(leads, 0, tl.where(best_votes > 0, 1, 2))
    vote(table, candidate, f.MATCH_LENGTH, length, rank, first)
    vote(table, candidate, f.MATCH_VOTES, _share(votes, num_live), bucket(state, votes), first)
    vote(table, candidate, f.BEST_VOTES, _share(best_votes, num_best), mask=first)
    vote(table, candidate, f.SIMILARITY, similarity, mask=first)
    _vote_distance(table, candidate, f.DISTANCE, distance, output_length, first)
    _vote_distance(table, candidate, f.NEAREST, nearest, output_length, first & (votes > 1))
    return length


@triton.jit
def _copy_votes(state, table, request, candidate, valid, alive, length, scan_length):
    match = tl.arange(0, m.NUM_MATCHES)
    copy = match - m.RANKED_MATCHES
    copy_length = tl.max(tl.where(alive & (copy >= 0), tl.load(request + s.COPY_LENGTH), 0))
    set_position_feature(table, f.COPY_STATE, bucket(state, copy_length))
    vote(table, candidate, f.ALIGNED, length, mask=valid & (match == m.ALIGNED_MATCH))
    vote(table, candidate, f.RESUMED, length, mask=valid & (match == m.RESUMED_MATCH))
    age = bucket(state, scan_length - tl.load(request + s.COPY_TARGET))
    vote(table, candidate, f.COPY_AGE, age, copy, valid & (copy >= 0))


@triton.jit
def _sum_ways(values):
    """For each entry, the sum of `values` over the ways of its order."""
    sums = tl.sum(tl.reshape(values, (s.ORDER_TILE, m.WAYS)), 1)
    return tl.reshape(tl.broadcast_to(sums[:, None], (s.ORDER_TILE, m.WAYS)), values.shape)


@triton.jit
def _look_up(state, key):
    """Each order's ways: which hold a successor, its token and count, and the order's total."""
    entry = tl.arange(0, s.ORDER_TILE * m.WAYS)
    order = entry // m.WAYS
    stored = tl.load(state.memory + set_of(state, key) * m.WAYS + entry % m.WAYS)
    hit = (order < m.NUM_ORDERS) & (
        stored >> m.TOKEN_BITS & m.FINGERPRINT_MASK == fingerprint_of(key)
    )
    counts = (stored >> m.COUNT_SHIFT).to(tl.int32)
    crowded = _sum_ways(hit.to(tl.int32)) >= m.WAYS - 2
    overflow = tl.load(state.overflow + overflow_index(state, key, -1), mask=crowded, other=0)
    total = _sum_ways(tl.where(hit, tl.maximum(2 * counts, 1), 0)) + 2 * overflow
    return hit, (stored & m.TOKEN_MASK).to(tl.int32), counts, total


@triton.jit
def _add_preloaded(state, key, hit, token, counts, total):
    """A successor that the scope knows adds its count. A new one joins if its way is free."""
    found, found_token, found_counts, found_total = _look_up(state, key)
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
def _memory_votes(state, table, scope, end, position, match_token, match_number, from_history):
    """The votes of each order's successors. Returns the new number of candidates."""
    entry = tl.arange(0, s.ORDER_TILE * m.WAYS)
    order = entry // m.WAYS
    used = order < m.NUM_ORDERS
    total = tl.zeros_like(entry)
    spread = tl.zeros_like(entry)
    count = from_history
    if state.memory_sets > 0:
        if state.preloaded:
            # One pass hashes both seeds, in different ways. Two would not fit the registers.
            way = entry % m.WAYS
            seeds = tl.where(way == 0, scope, tl.full((), m.PRELOAD_SEED, tl.int64))
            keys = context_keys(state, seeds, end, position, order)
            hit, token, counts, total = _look_up(state, _sum_ways(tl.where(way == 0, keys, 0)))
            key = _sum_ways(tl.where(way == 1, keys, 0))
            hit, token, counts, total = _add_preloaded(state, key, hit, token, counts, total)
        else:
            key = context_keys(state, scope, end, position, order)
            hit, token, counts, total = _look_up(state, key)
        spread = _sum_ways(hit.to(tl.int32))
        known = tl.max(
            tl.where(token[:, None] == match_token[None, :], match_number[None, :], -1), 1
        )
        fresh, num_fresh = _number_candidates(token, hit & (known < 0))
        number = tl.where(known < 0, from_history + fresh, known)
        count += num_fresh
        tl.store(table + s.CANDIDATE_TOKENS + number, token, mask=hit)
        share = bucket(state, tl.maximum(2 * counts, 1) * 64 // tl.maximum(total, 1))
        vote(table, number, f.ORDER_COUNT, bucket(state, counts), order, hit)
        vote(table, number, f.ORDER_SHARE, share, order, hit)

    size = bucket(state, total) + tl.minimum(bit_length(total >> 7), 4)
    set_position_feature(table, f.ORDER_TOTAL, size, order, used)
    set_position_feature(table, f.ORDER_SPREAD, spread, order, used)
    return count


@triton.jit
def _token_weight(scope, kind, token):
    """The index of an online weight that is hashed from a token."""
    index = mix(mix(scope, kind), token) >> 32 & (1 << m.TOKEN_WEIGHT_BITS) - 1
    return f.NUM_FEATURES + index.to(tl.int32)


@triton.jit
def gather_votes(state, table, req_index, depth, token, alive, end):
    """Fill the feature `table` for the position `depth` tokens past a request's last scan.

    `token` [NUM_MATCHES] is what each match predicts, and `alive` [NUM_MATCHES] whether it has been
    right so far. `end` points just past a copy of the text up to the position. Returns the number
    of candidates, their tokens [CANDIDATES], and the index of the position's own weight.
    """
    request = state.requests + req_index * s.REQUEST_FIELDS
    scope = tl.load(request + s.SCOPE)
    hits = tl.load(request + s.HITS)
    scan_length = tl.load(request + s.SCAN_LENGTH).to(tl.int32)
    output_length = scan_length - tl.load(request + s.PROMPT_LENGTH).to(tl.int32)
    position = scan_length + depth

    # A program's warps exchange values through the table, hence the barriers.
    tl.debug_barrier()
    tl.store(table + tl.arange(0, s.CANDIDATES * s.COLUMNS), s.NO_VOTE)
    tl.debug_barrier()
    set_position_feature(table, f.DEPTH, bucket(state, depth))
    set_position_feature(table, f.OUTPUT_LENGTH, octave(output_length + depth))
    set_position_feature(table, f.HISTORY_LENGTH, octave(position))
    set_position_feature(table, f.LAST_HITS, hits & 15)
    set_position_feature(table, f.HIT_COUNT, tl.sum(hits >> tl.arange(0, 32) & 1) // 2)

    valid = alive & (token >= 0) & (token < state.vocab_size)
    number, from_history = _number_candidates(token, valid)
    tl.store(table + s.CANDIDATE_TOKENS + number, token, mask=valid)
    matches = state.matches + req_index * s.MATCH_FIELDS + tl.arange(0, m.NUM_MATCHES)
    length = _history_votes(
        state, table, matches, number, token, valid, alive, depth, output_length
    )
    _copy_votes(state, table, request, number, valid, alive, length, scan_length)
    number = tl.where(valid, number, -1)
    count = _memory_votes(state, table, scope, end, position, token, number, from_history)
    tl.debug_barrier()

    candidate = tl.arange(0, s.CANDIDATES)
    real = candidate < count
    tokens = tl.load(table + s.CANDIDATE_TOKENS + candidate, mask=real, other=0)
    previous = tl.load(end - 1, mask=position > 0, other=m.PADDING_TOKEN)
    seen = tl.load(state.seen + (req_index << m.SEEN_BITS) + seen_index(tokens))
    gap = tl.where(seen > 0, tl.minimum(scan_length - seen + 1, m.SEEN_SPAN), m.SEEN_SPAN)
    source = (candidate < from_history).to(tl.int32)
    vote(table, candidate, f.SEEN, octave(gap), mask=real)
    weights = table + candidate * s.COLUMNS + s.TOKEN_WEIGHTS
    tl.store(weights, _token_weight(scope, 1 + source, tokens), mask=real)
    tl.store(weights + 1, _token_weight(scope, 3 + source, previous), mask=real)
    tl.debug_barrier()
    return count, tokens, _token_weight(scope, 0, previous)
