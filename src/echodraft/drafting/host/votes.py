"""Gather the candidates for one position, each with the features of the votes that it got."""

from echodraft.drafting import model as m
from echodraft.drafting.host.jit import helper
from echodraft.drafting.host.memory import fill_keys, fingerprint_of, overflow_total, row_of
from echodraft.drafting.host.simd import (
    bit_count,
    bit_length,
    find_token,
    load_token,
    lowest_bit,
    mix,
)
from echodraft.drafting.host.state import TOKEN_BYTES, Record, State

RANKED = (1 << m.RANKED_LANES) - 1


@helper
def _bucket(value: int) -> int:
    return m.BUCKETS[min(value, len(m.BUCKETS) - 1)]


@helper
def _octave(value: int) -> int:
    return min(bit_length(value), m.NUM_DISTANCES - 1)


@helper
def _share(part: int, whole: int) -> int:
    return part * (m.NUM_SHARES - 1) // whole


@helper
def seen_index(token: int) -> int:
    return (token ^ token >> m.SEEN_BITS) & (1 << m.SEEN_BITS) - 1


@helper
def lanes_for(state: State, slot: int, depth: int, token: int) -> int:
    """The lanes whose match goes on with `token` at `depth`."""
    return find_token(state.continuations[slot, depth].ctypes.data, token)


@helper
def _vote(ballot: Record, candidate: int, feature: int) -> None:
    ballot.vote_candidates[ballot.num_votes] = candidate
    ballot.vote_features[ballot.num_votes] = feature
    ballot.num_votes += 1


@helper
def _candidate(ballot: Record, token: int) -> int:
    """The index of `token` among the candidates, which it joins if it is new."""
    count = ballot.num_candidates
    for first in range(0, count, 32):
        index = first + lowest_bit(
            find_token(ballot.tokens.ctypes.data + first * TOKEN_BYTES, token)
        )
        if index < min(count, first + 32):
            return index
    ballot.tokens[count] = token
    ballot.num_candidates = count + 1
    return count


@helper
def _vote_distance(
    request: Record, ballot: Record, candidate: int, first: int, distance: int
) -> None:
    in_output = distance <= request.scanned - request.prompt_length
    _vote(ballot, candidate, first + in_output * m.NUM_DISTANCES + _octave(distance))


@helper
def _history_votes(state: State, slot: int, depth: int, lanes: int) -> None:
    request, ballot = state.requests[slot], state.ballot[0]
    live = lanes & RANKED
    best_lanes = best_length = best_similarity = 0
    if live:
        best_length = request.match_length[lowest_bit(live)]
        for lane in range(m.RANKED_LANES):
            best_lanes |= (request.match_length[lane] == best_length) << lane
        best_lanes &= live
        best_length += depth
        best_similarity = request.similarity[lowest_bit(live)]
    ballot.position_features[3] = m.F_BEST_MATCH + _bucket(best_length)
    ballot.position_features[4] = m.F_LIVE_MATCHES + _bucket(bit_count(live))
    ballot.position_features[5] = m.F_BEST_MATCHES + _bucket(bit_count(best_lanes))
    ballot.position_features[6] = m.F_BEST_SIMILARITY + _bucket(best_similarity)

    remaining = live
    while remaining:
        lane = lowest_bit(remaining)
        token = state.continuations[slot, depth, lane]
        voters = lanes_for(state, slot, depth, token) & live
        rank = 0 if remaining == live else 1 if voters & best_lanes else 2
        remaining ^= voters
        if not 0 <= token < state.vocab_size:
            continue
        candidate = ballot.num_candidates
        ballot.tokens[candidate] = token
        ballot.num_candidates += 1
        votes, length = bit_count(voters), _bucket(request.match_length[lane] + depth)
        _vote(ballot, candidate, m.F_MATCH_LENGTH + rank * m.NUM_BUCKETS + length)
        share = _share(votes, bit_count(live))
        _vote(ballot, candidate, m.F_MATCH_VOTES + _bucket(votes) * m.NUM_SHARES + share)
        share = _share(bit_count(voters & best_lanes), bit_count(best_lanes))
        _vote(ballot, candidate, m.F_BEST_VOTES + share)
        _vote(ballot, candidate, m.F_SIMILARITY + _bucket(request.similarity[lane]))
        nearest = request.distance[lane]
        _vote_distance(request, ballot, candidate, m.F_DISTANCE, nearest)
        if voters & request.corpus_lanes:
            _vote(ballot, candidate, m.F_CORPUS + length)
        if votes > 1:
            while voters:
                nearest = min(nearest, request.distance[lowest_bit(voters)])
                voters &= voters - 1
            _vote_distance(request, ballot, candidate, m.F_NEAREST, nearest)


@helper
def _copy_votes(state: State, slot: int, depth: int, lanes: int) -> None:
    request, ballot = state.requests[slot], state.ballot[0]
    strength = request.copy_length if lanes >> m.RANKED_LANES else 0
    ballot.position_features[9] = m.F_COPY_STATE + _bucket(strength)
    for lane in range(m.RANKED_LANES, m.LANES):
        token = state.continuations[slot, depth, lane]
        if not (lanes >> lane & 1 and 0 <= token < state.vocab_size):
            continue
        candidate = _candidate(ballot, token)
        first = m.F_ALIGNED if lane == m.ALIGNED_LANE else m.F_RESUMED
        _vote(ballot, candidate, first + _bucket(request.match_length[lane] + depth))
        age = _bucket(request.scanned - request.copy_target)
        _vote(ballot, candidate, m.F_COPY_AGE + (lane - m.RANKED_LANES) * m.NUM_BUCKETS + age)


@helper
def _look_up(state: State, key: int) -> tuple[int, int]:
    """The ways that hold a context's successors, and their total.

    It is in half counts, so that a successor aged down to zero keeps a share.
    """
    row, fingerprint = row_of(state, key), fingerprint_of(key)
    ways = total = 0
    for way in range(m.WAYS):
        held = state.slots[row, way]
        mine = held >> m.TOKEN_BITS & m.FINGERPRINT_MASK == fingerprint
        ways |= mine << way
        total += mine * max(2 * (held >> m.COUNT_SHIFT), 1)
    if bit_count(ways) >= m.WAYS - 2:
        total += 2 * overflow_total(state, key)
    return ways, total


@helper
def _add_preloaded(state: State, key: int, ways: int, total: int) -> tuple[int, int]:
    """Add the preloaded text's successors to a scope's own, which are on the ballot.

    One that the scope knows adds its count. A new one joins if its way is free.
    """
    successors, row, own = state.ballot[0].successors, row_of(state, key), ways
    found, found_total = _look_up(state, key)
    total += found_total
    while found:
        way = lowest_bit(found)
        found &= found - 1
        held = state.slots[row, way]
        known = 0
        for other in range(m.WAYS):
            known |= ((successors[other] ^ held) & m.TOKEN_MASK == 0) << other
        if known & own:
            place = lowest_bit(known & own)
            count = (successors[place] >> m.COUNT_SHIFT) + (held >> m.COUNT_SHIFT)
            successors[place] = min(count, m.MAX_COUNT) << m.COUNT_SHIFT | held & m.TOKEN_MASK
        elif not own >> way & 1:
            successors[way] = held
            ways |= 1 << way
    return ways, total


@helper
def _memory_votes(state: State, order: int) -> None:
    ballot = state.ballot[0]
    ways = total = 0
    if len(state.slots):
        ways, total = _look_up(state, ballot.keys[order])
        row = row_of(state, ballot.keys[order])
        for way in range(m.WAYS):
            ballot.successors[way] = state.slots[row, way]
        if state.preloaded:
            ways, total = _add_preloaded(state, ballot.preload_keys[order], ways, total)
    size = _bucket(total) + min(bit_length(total >> 7), 4)
    ballot.position_features[10 + 2 * order] = m.F_ORDER_TOTAL + order * (m.NUM_BUCKETS + 4) + size
    ballot.position_features[11 + 2 * order] = (
        m.F_ORDER_SPREAD + order * (m.WAYS + 1) + bit_count(ways)
    )
    while ways:
        held = ballot.successors[lowest_bit(ways)]
        ways &= ways - 1
        candidate = _candidate(ballot, held & m.TOKEN_MASK)
        count = held >> m.COUNT_SHIFT
        _vote(ballot, candidate, m.F_ORDER_COUNT + order * m.NUM_BUCKETS + _bucket(count))
        share = _bucket(max(2 * count, 1) * 64 // total)
        _vote(ballot, candidate, m.F_ORDER_SHARE + order * m.NUM_BUCKETS + share)


@helper
def _token_weight(scope: int, kind: int, token: int) -> int:
    index = mix(mix(scope, kind), token) >> 32 & (1 << m.TOKEN_WEIGHT_BITS) - 1
    return m.NUM_FEATURES + index


@helper
def gather_votes(state: State, slot: int, depth: int, lanes: int, end: int) -> None:
    """Fill the ballot for the token `depth` places past a request's last scan.

    `lanes` are the matches that agree with the `depth` tokens between, and `end` is the address
    just past a copy of the text up to the position.
    """
    request, ballot = state.requests[slot], state.ballot[0]
    fill_keys(state, request.scope, end, ballot.keys)
    if state.preloaded:
        fill_keys(state, m.PRELOAD_SEED, end, ballot.preload_keys)
    ballot.num_candidates = ballot.num_votes = 0
    position = request.scanned + depth
    ballot.position_features[0] = m.F_DEPTH + _bucket(depth)
    ballot.position_features[1] = m.F_OUTPUT_LENGTH + _octave(position - request.prompt_length)
    ballot.position_features[2] = m.F_HISTORY_LENGTH + _octave(position)
    ballot.position_features[7] = m.F_LAST_HITS + (request.hits & 15)
    ballot.position_features[8] = m.F_HIT_COUNT + bit_count(request.hits) // 2
    _history_votes(state, slot, depth, lanes)
    _copy_votes(state, slot, depth, lanes)
    from_history = ballot.num_candidates
    for order in range(m.NUM_ORDERS):
        _memory_votes(state, order)

    previous = load_token(end - TOKEN_BYTES)
    ballot.position_weight = _token_weight(request.scope, 0, previous)
    for candidate in range(ballot.num_candidates):
        token = ballot.tokens[candidate]
        seen = request.seen[seen_index(token)]
        gap = request.scanned - seen + 1 if seen else m.SEEN_SPAN
        _vote(ballot, candidate, m.F_SEEN + _octave(min(gap, m.SEEN_SPAN)))
        source = candidate < from_history
        ballot.token_weights[candidate, 0] = _token_weight(request.scope, 1 + source, token)
        ballot.token_weights[candidate, 1] = _token_weight(request.scope, 3 + source, previous)
