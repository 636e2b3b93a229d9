"""Gather the candidates for one position, each with the features of the votes that it got."""

from echodraft.drafting.host.jit import helper
from echodraft.drafting.host.memory import fill_keys, fingerprint_of, overflow_total, set_of
from echodraft.drafting.host.simd import (
    bit_count,
    bit_length,
    find_token,
    load_token,
    lowest_bit,
    mix,
)
from echodraft.drafting.host.state import TOKEN_BYTES, Record, State
from echodraft.kernels.drafter import model as m

RANKED = (1 << m.RANKED_MATCHES) - 1


@helper
def _bucket(value: int) -> int:
    return m.BUCKETS[min(value, len(m.BUCKETS) - 1)]


@helper
def _octave(value: int) -> int:
    return min(bit_length(value), m.NUM_DISTANCES - 1)


@helper
def _share(split: int, whole: int) -> int:
    return split * (m.NUM_SHARES - 1) // whole


@helper
def seen_index(token: int) -> int:
    return (token ^ token >> m.SEEN_BITS) & (1 << m.SEEN_BITS) - 1


@helper
def matches_for(state: State, req_index: int, depth: int, token: int) -> int:
    """The matches whose match goes on with `token` at `depth`."""
    return find_token(state.continuations[req_index, depth].ctypes.data, token)


@helper
def _vote(candidates: Record, candidate: int, feature: int) -> None:
    candidates.vote_candidates[candidates.num_votes] = candidate
    candidates.vote_features[candidates.num_votes] = feature
    candidates.num_votes += 1


@helper
def _candidate(candidates: Record, token: int) -> int:
    """The index of `token` among the candidates, which it joins if it is new."""
    count = candidates.num_candidates
    for first in range(0, count, 32):
        index = first + lowest_bit(
            find_token(candidates.tokens.ctypes.data + first * TOKEN_BYTES, token)
        )
        if index < min(count, first + 32):
            return index
    candidates.tokens[count] = token
    candidates.num_candidates = count + 1
    return count


@helper
def _vote_distance(
    request: Record, candidates: Record, candidate: int, first: int, distance: int
) -> None:
    in_output = distance <= request.scan_length - request.prompt_length
    _vote(candidates, candidate, first + in_output * m.NUM_DISTANCES + _octave(distance))


@helper
def _history_votes(state: State, req_index: int, depth: int, matches: int) -> None:
    request, candidates = state.requests[req_index], state.candidates[0]
    live = matches & RANKED
    best_matches = best_length = best_similarity = 0
    if live:
        best_length = request.match_length[lowest_bit(live)]
        for match in range(m.RANKED_MATCHES):
            best_matches |= (request.match_length[match] == best_length) << match
        best_matches &= live
        best_length += depth
        best_similarity = request.similarity[lowest_bit(live)]
    candidates.position_features[3] = m.F_BEST_MATCH + _bucket(best_length)
    candidates.position_features[4] = m.F_LIVE_MATCHES + _bucket(bit_count(live))
    candidates.position_features[5] = m.F_BEST_MATCHES + _bucket(bit_count(best_matches))
    candidates.position_features[6] = m.F_BEST_SIMILARITY + _bucket(best_similarity)

    remaining = live
    while remaining:
        match = lowest_bit(remaining)
        token = state.continuations[req_index, depth, match]
        voters = matches_for(state, req_index, depth, token) & live
        rank = 0 if remaining == live else 1 if voters & best_matches else 2
        remaining ^= voters
        if not 0 <= token < state.vocab_size:
            continue
        candidate = candidates.num_candidates
        candidates.tokens[candidate] = token
        candidates.num_candidates += 1
        votes, length = bit_count(voters), _bucket(request.match_length[match] + depth)
        _vote(candidates, candidate, m.F_MATCH_LENGTH + rank * m.NUM_BUCKETS + length)
        share = _share(votes, bit_count(live))
        _vote(candidates, candidate, m.F_MATCH_VOTES + _bucket(votes) * m.NUM_SHARES + share)
        share = _share(bit_count(voters & best_matches), bit_count(best_matches))
        _vote(candidates, candidate, m.F_BEST_VOTES + share)
        _vote(candidates, candidate, m.F_SIMILARITY + _bucket(request.similarity[match]))
        nearest = request.distance[match]
        _vote_distance(request, candidates, candidate, m.F_DISTANCE, nearest)
        if voters & request.corpus_matches:
            _vote(candidates, candidate, m.F_CORPUS + length)
        if votes > 1:
            while voters:
                nearest = min(nearest, request.distance[lowest_bit(voters)])
                voters &= voters - 1
            _vote_distance(request, candidates, candidate, m.F_NEAREST, nearest)


@helper
def _copy_votes(state: State, req_index: int, depth: int, matches: int) -> None:
    request, candidates = state.requests[req_index], state.candidates[0]
    strength = request.copy_length if matches >> m.RANKED_MATCHES else 0
    candidates.position_features[9] = m.F_COPY_STATE + _bucket(strength)
    for match in range(m.RANKED_MATCHES, m.NUM_MATCHES):
        token = state.continuations[req_index, depth, match]
        if not (matches >> match & 1 and 0 <= token < state.vocab_size):
            continue
        candidate = _candidate(candidates, token)
        first = m.F_ALIGNED if match == m.ALIGNED_MATCH else m.F_RESUMED
        _vote(candidates, candidate, first + _bucket(request.match_length[match] + depth))
        age = _bucket(request.scan_length - request.copy_target)
        _vote(
            candidates, candidate, m.F_COPY_AGE + (match - m.RANKED_MATCHES) * m.NUM_BUCKETS + age
        )


@helper
def _look_up(state: State, key: int) -> tuple[int, int]:
    """The ways that hold a context's successors, and their total.

    It is in half counts, so that a successor aged down to zero keeps a share.
    """
    row, fingerprint = set_of(state, key), fingerprint_of(key)
    ways = total = 0
    for way in range(m.WAYS):
        stored = state.memory[row, way]
        hit = stored >> m.TOKEN_BITS & m.FINGERPRINT_MASK == fingerprint
        ways |= hit << way
        total += hit * max(2 * (stored >> m.COUNT_SHIFT), 1)
    if bit_count(ways) >= m.WAYS - 2:
        total += 2 * overflow_total(state, key)
    return ways, total


@helper
def _add_preloaded(state: State, key: int, ways: int, total: int) -> tuple[int, int]:
    """Add the preloaded text's successors to a scope's own, which are on the candidates.

    One that the scope knows adds its count. A new one joins if its way is free.
    """
    successors, row, own = state.candidates[0].successors, set_of(state, key), ways
    found, found_total = _look_up(state, key)
    total += found_total
    while found:
        way = lowest_bit(found)
        found &= found - 1
        stored = state.memory[row, way]
        known = 0
        for other in range(m.WAYS):
            known |= ((successors[other] ^ stored) & m.TOKEN_MASK == 0) << other
        if known & own:
            place = lowest_bit(known & own)
            count = (successors[place] >> m.COUNT_SHIFT) + (stored >> m.COUNT_SHIFT)
            successors[place] = min(count, m.MAX_COUNT) << m.COUNT_SHIFT | stored & m.TOKEN_MASK
        elif not own >> way & 1:
            successors[way] = stored
            ways |= 1 << way
    return ways, total


@helper
def _memory_votes(state: State, order: int) -> None:
    candidates = state.candidates[0]
    ways = total = 0
    if len(state.memory):
        ways, total = _look_up(state, candidates.keys[order])
        row = set_of(state, candidates.keys[order])
        for way in range(m.WAYS):
            candidates.successors[way] = state.memory[row, way]
        if state.preloaded:
            ways, total = _add_preloaded(state, candidates.preload_keys[order], ways, total)
    size = _bucket(total) + min(bit_length(total >> 7), 4)
    candidates.position_features[10 + 2 * order] = (
        m.F_ORDER_TOTAL + order * (m.NUM_BUCKETS + 4) + size
    )
    candidates.position_features[11 + 2 * order] = (
        m.F_ORDER_SPREAD + order * (m.WAYS + 1) + bit_count(ways)
    )
    while ways:
        stored = candidates.successors[lowest_bit(ways)]
        ways &= ways - 1
        candidate = _candidate(candidates, stored & m.TOKEN_MASK)
        count = stored >> m.COUNT_SHIFT
        _vote(candidates, candidate, m.F_ORDER_COUNT + order * m.NUM_BUCKETS + _bucket(count))
        share = _bucket(max(2 * count, 1) * 64 // total)
        _vote(candidates, candidate, m.F_ORDER_SHARE + order * m.NUM_BUCKETS + share)


@helper
def _token_weight(scope: int, kind: int, token: int) -> int:
    index = mix(mix(scope, kind), token) >> 32 & (1 << m.TOKEN_WEIGHT_BITS) - 1
    return m.NUM_FEATURES + index


@helper
def gather_votes(state: State, req_index: int, depth: int, matches: int, end: int) -> None:
    """Fill the candidates for the token `depth` places past a request's last scan.

    `matches` are the matches that agree with the `depth` tokens between, and `end` is the address
    just past a copy of the text up to the position.
    """
    request, candidates = state.requests[req_index], state.candidates[0]
    fill_keys(state, request.scope, end, candidates.keys)
    if state.preloaded:
        fill_keys(state, m.PRELOAD_SEED, end, candidates.preload_keys)
    candidates.num_candidates = candidates.num_votes = 0
    position = request.scan_length + depth
    candidates.position_features[0] = m.F_DEPTH + _bucket(depth)
    candidates.position_features[1] = m.F_OUTPUT_LENGTH + _octave(position - request.prompt_length)
    candidates.position_features[2] = m.F_HISTORY_LENGTH + _octave(position)
    candidates.position_features[7] = m.F_LAST_HITS + (request.hits & 15)
    candidates.position_features[8] = m.F_HIT_COUNT + bit_count(request.hits) // 2
    _history_votes(state, req_index, depth, matches)
    _copy_votes(state, req_index, depth, matches)
    from_history = candidates.num_candidates
    for order in range(m.NUM_ORDERS):
        _memory_votes(state, order)

    previous = load_token(end - TOKEN_BYTES)
    candidates.position_weight = _token_weight(request.scope, 0, previous)
    for candidate in range(candidates.num_candidates):
        token = candidates.tokens[candidate]
        seen = request.seen[seen_index(token)]
        gap = request.scan_length - seen + 1 if seen else m.SEEN_SPAN
        _vote(candidates, candidate, m.F_SEEN + _octave(min(gap, m.SEEN_SPAN)))
        source = candidate < from_history
        candidates.token_weights[candidate, 0] = _token_weight(request.scope, 1 + source, token)
        candidates.token_weights[candidate, 1] = _token_weight(request.scope, 3 + source, previous)
