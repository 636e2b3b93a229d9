"""Find the earlier places, in a request or a corpus, that resemble the request's last tokens."""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.host.corpus_search import MATCHES_PER_CORPUS, corpus_position, search_corpus
from echodraft.drafting.host.jit import helper
from echodraft.drafting.host.simd import (
    bit_count,
    bit_length,
    compare_tokens,
    find_token,
    load_token,
)
from echodraft.drafting.host.state import NO_TOKEN, TOKEN_BYTES, Record, State

_ALL = (1 << m.WINDOW) - 1
_WINDOW_BYTES = m.WINDOW * TOKEN_BYTES
_FAR = (1 << 31) - 1


@helper
def _resemblance(left: int, right: int) -> tuple[int, int]:
    """Compare the windows that end at two addresses: the match length, and the equal tokens."""
    equal = compare_tokens(left - _WINDOW_BYTES, right - _WINDOW_BYTES)
    recent = equal >> m.WINDOW - m.RECENT_TOKENS
    return m.WINDOW - bit_length(equal ^ _ALL), bit_count(equal) + bit_count(recent)


@helper
def _rank(ballot: Record, count: int, length: int, similarity: int, source: int) -> int:
    """Offer a match to the ranking, behind its equals. Returns the ranking's new size."""
    score = length << 8 | similarity
    if count == m.RANKED_LANES and score <= ballot.ranking[count - 1]:
        return count
    lane = min(count, m.RANKED_LANES - 1)
    while lane > 0 and ballot.ranking[lane - 1] < score:
        ballot.ranking[lane] = ballot.ranking[lane - 1]
        ballot.sources[lane] = ballot.sources[lane - 1]
        lane -= 1
    ballot.ranking[lane] = score
    ballot.sources[lane] = source
    return min(count + 1, m.RANKED_LANES)


@helper
def _rank_history(request: Record, ballot: Record) -> int:
    """Rank the request's own earlier positions by match length, similarity, then recency.

    Similarity counts only within SIMILARITY_SPAN. Further back a match must be longer than the
    last in the ranking to get in, which 32 positions can be tested for at once.
    """
    end = request.address + request.length * TOKEN_BYTES
    last = load_token(end - TOKEN_BYTES)
    near = end - m.SIMILARITY_SPAN * TOKEN_BYTES
    count = 0
    needed = 1
    # A block holds the last tokens of 32 possible matches. The request's own last is not one.
    block = end - TOKEN_BYTES
    while block > request.address:
        block -= _WINDOW_BYTES
        found = find_token(block, last)
        back = 1
        while found and back < needed:
            offset = back * TOKEN_BYTES
            found &= find_token(block - offset, load_token(end - TOKEN_BYTES - offset))
            back += 1
        while found:
            bit = bit_length(found) - 1
            found ^= 1 << bit
            source = block + (bit + 1) * TOKEN_BYTES
            length, similarity = _resemblance(source, end)
            count = _rank(ballot, count, length, similarity * (source >= near), source)
            if count == m.RANKED_LANES:
                needed = (ballot.ranking[count - 1] >> 8) + (source < near)
                if ballot.ranking[count - 1] >> 8 == m.WINDOW:
                    return count
    return count


@helper
def _rank_corpora(request: Record, ballot: Record, count: int, corpora: NDArray[np.int64]) -> int:
    end = request.address + request.length * TOKEN_BYTES
    for index in range(len(corpora)):
        first = search_corpus(corpora[index], end)
        for entry in range(first, min(first + MATCHES_PER_CORPUS, corpora[index, 2])):
            source = corpus_position(corpora[index], entry)
            length, similarity = _resemblance(source, end)
            if length > 1:
                count = _rank(ballot, count, length, similarity, source)
    return count


@helper
def _track_copy(request: Record, best_length: int, best_distance: int) -> None:
    """Follow the last long copy as far as it held, or take up a better one."""
    while request.copy_length and request.copy_target < request.length:
        source = load_token(request.address + request.copy_source * TOKEN_BYTES)
        if source != load_token(request.address + request.copy_target * TOKEN_BYTES):
            break
        request.copy_source += 1
        request.copy_target += 1
        request.copy_length = min(request.copy_length + 1, m.WINDOW)
    age = request.length - request.copy_target
    if age > m.MAX_COPY_AGE:
        request.copy_length = 0
    if best_length >= m.MIN_COPY and 2 * best_length + age > request.copy_length:
        request.copy_source = request.length - best_distance
        request.copy_target = request.length
        request.copy_length = best_length


@helper
def _resume_copy(request: Record, ballot: Record) -> int:
    """Point the two last lanes at where a broken copy may go on. Returns those in use."""
    age = request.length - request.copy_target
    if request.copy_length == 0 or age == 0:
        return 0
    end = request.address + request.length * TOKEN_BYTES
    ballot.sources[m.ALIGNED_LANE] = request.address + (request.copy_source + age) * TOKEN_BYTES
    lanes = 1 << m.ALIGNED_LANE
    longest = 0
    for position in range(request.copy_source + 1, min(request.copy_source + 33, request.length)):
        source = request.address + position * TOKEN_BYTES
        if load_token(source - TOKEN_BYTES) == load_token(end - TOKEN_BYTES):
            length, _ = _resemblance(source, end)
            if length > longest:
                longest = length
                ballot.sources[m.RESUMED_LANE] = source
                lanes |= 1 << m.RESUMED_LANE
    return lanes


@helper
def scan(state: State, slot: int, corpora: NDArray[np.int64]) -> None:
    """Fill a request's lanes: each with a match, and with the tokens that followed it."""
    request, ballot = state.requests[slot], state.ballot[0]
    end = request.address + request.length * TOKEN_BYTES
    count = _rank_history(request, ballot) if request.length else 0
    if count:
        _track_copy(request, ballot.ranking[0] >> 8, (end - ballot.sources[0]) // TOKEN_BYTES)
    else:
        _track_copy(request, count, count)
    count = _rank_corpora(request, ballot, count, corpora)
    request.lanes = ((1 << count) - 1) | _resume_copy(request, ballot)
    request.corpus_lanes = 0
    request.scanned = request.length

    continuations = state.continuations[slot]
    for lane in range(m.LANES):
        if not request.lanes >> lane & 1:
            continue
        start = source = ballot.sources[lane]
        length, similarity = _resemblance(source, end)
        request.match_length[lane] = length
        request.similarity[lane] = max(similarity - length - min(length, m.RECENT_TOKENS), 0)
        if request.address <= source < end:
            request.distance[lane] = (end - source) // TOKEN_BYTES
        else:
            request.distance[lane] = _FAR
            request.corpus_lanes |= 1 << lane
        for depth in range(len(continuations)):
            token = load_token(source)
            continuations[depth, lane] = token
            if token == NO_TOKEN:  # a corpus's document ends here
                break
            source += TOKEN_BYTES
            if source == end:  # the copy runs on into the draft, which repeats it
                source = start
