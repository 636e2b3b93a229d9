"""Find the matches of a request's suffix in its own history.

A match is known by its end, the position just after it. Its key orders it by length, similarity,
then recency, so the top matches are the same however the history is split among programs.
"""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.batch import load_row
from echodraft.kernels.drafter.head import head_field
from echodraft.kernels.drafter.integers import token_at
from echodraft.kernels.drafter.observe import observe


@triton.jit
def _compare_windows(tokens, length, match_ends):
    """The length and the similarity of the matches at `match_ends` [NUM_MATCHES]."""
    back = tl.arange(0, m.WINDOW)[None, :]
    last = token_at(tokens, length - 1 - back)
    equal = token_at(tokens, match_ends[:, None] - 1 - back) == last
    weight = tl.where(back < m.RECENT_TOKENS, 2, 1)
    return tl.min(tl.where(equal, m.WINDOW, back), 1), tl.sum(tl.where(equal, weight, 0), 1)


@triton.jit
def _key(length, match_ends, match_length, similarity):
    near = match_ends >= length - m.SIMILARITY_SPAN
    return (tl.where(near, similarity, 0) | match_length << 8).to(tl.int64) << 32 | match_ends


@triton.jit
def _merge(ranking, keys):
    """The top NUM_MATCHES of a descending `ranking` and `keys`, descending. Zero is no match."""
    place = tl.arange(0, m.NUM_MATCHES)
    beaten = (keys[None, :] > ranking[:, None]).to(tl.int32)
    old_place = place + tl.sum(beaten, 1)
    new_place = tl.sum(1 - beaten + (keys[:, None] > keys[None, :]).to(tl.int32), 0)
    old = tl.where(old_place[:, None] == place[None, :], ranking[:, None], 0)
    new = tl.where(new_place[:, None] == place[None, :], keys[:, None], 0)
    return tl.max(old | new, 0)


@triton.jit
def _rank_block(tokens, length, end, ranking):
    """Merge into `ranking` the matches that end in the SCAN_BLOCK positions before `end`."""
    column = tl.arange(0, m.NUM_MATCHES)
    tile_row = tl.arange(0, s.SCAN_BLOCK // m.NUM_MATCHES)[:, None]
    match_ends = end - s.SCAN_BLOCK + tile_row * m.NUM_MATCHES + column[None, :]
    threshold = tl.max(tl.where(column == m.RANKED_MATCHES - 1, ranking, 0))
    threshold_length = (threshold >> 40).to(tl.int32)
    most_similar: tl.constexpr = m.WINDOW + m.RECENT_TOKENS
    needed = threshold_length + (
        _key(length, end - 1, threshold_length, most_similar) < threshold
    ).to(tl.int32)

    # Filter first: few positions match as many tokens as the last in the ranking does.
    found = match_ends > 0
    remaining = (needed <= m.WINDOW).to(tl.int32)
    back = 0
    while (remaining > 0) & (back < tl.maximum(needed, 1)):
        back += 1
        found &= match_ends >= back
        earlier = tl.load(tokens + match_ends - back, mask=found, other=0)
        found &= earlier == token_at(tokens, length - back)
        remaining = tl.max(found.to(tl.int32))

    # Each pass takes the latest position that is left in each column of the tile.
    while remaining > 0:
        latest = tl.max(tl.where(found, match_ends, 0), 0)
        match_length, similarity = _compare_windows(tokens, length, latest)
        keys = _key(length, latest, match_length, similarity)
        ranking = _merge(ranking, tl.where(latest > 0, keys, 0))
        threshold = tl.max(tl.where(column == m.RANKED_MATCHES - 1, ranking, 0))
        can_improve = _key(length, latest, m.WINDOW, most_similar) > threshold
        found &= (match_ends < latest[None, :]) & can_improve[None, :]
        remaining = tl.max(found.to(tl.int32))
    return ranking


@triton.jit
def _rankings(state, row, scan):
    first = (2 * row + scan) * s.SCAN_SPLITS * m.NUM_MATCHES
    return state.rankings + first + tl.arange(0, m.NUM_MATCHES)


@triton.jit
def scan_kernel(state, snapshots, history):
    """Grid [rows, num_splits + 1, scans]: a program ranks every `num_splits`-th block.

    It takes the latest first. A row's last program observes its new tokens instead, which has no
    bearing on the ranking.
    """
    row, split, num_splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1) - 1
    req_index, length, max_tokens = load_row(state.batch, row)
    tokens = history.tokens + req_index * history.stride
    scan = 0
    if state.joint:
        scan = tl.program_id(2)
        length = tl.where(scan > 0, head_field(state, row, s.LENGTH_AHEAD), length)
    if split == num_splits:
        if (req_index != s.NO_REQUEST) & (scan == 0):
            observe(state, snapshots, row, req_index, tokens, length)
    elif max_tokens != s.NO_DRAFT:
        ranking = tl.full([m.NUM_MATCHES], 0, tl.int64)
        end = length - split * s.SCAN_BLOCK
        while end > 1:
            ranking = _rank_block(tokens, length, end, ranking)
            end -= num_splits * s.SCAN_BLOCK
        tl.store(_rankings(state, row, scan) + split * m.NUM_MATCHES, ranking)


@triton.jit
def _track_copy(request, tokens, length, best):
    """Follow the last long copy while it keeps matching, or switch to the match keyed `best`."""
    source = tl.load(request + s.COPY_SOURCE).to(tl.int32)
    target = tl.load(request + s.COPY_TARGET).to(tl.int32)
    copy_length = tl.load(request + s.COPY_LENGTH).to(tl.int32)
    ahead = tl.arange(0, m.WINDOW)
    run = tl.where(copy_length > 0, m.WINDOW, 0)
    while run == m.WINDOW:
        inside = target + ahead < length
        read = tl.load(tokens + source + ahead, mask=inside, other=0)
        written = tl.load(tokens + target + ahead, mask=inside, other=1)
        run = tl.min(tl.where(read == written, m.WINDOW, ahead))
        source += run
        target += run
        copy_length = tl.minimum(copy_length + run, m.WINDOW)
    age = length - target
    copy_length = tl.where(age > m.MAX_COPY_AGE, 0, copy_length)
    best_length = (best >> 40).to(tl.int32)
    if (best_length >= m.MIN_COPY) & (2 * best_length + age > copy_length):
        source = best.to(tl.int32)
        target = length
        copy_length = best_length
    # Every warp has read the old values before one of them writes the new.
    tl.debug_barrier()
    tl.store(request + s.COPY_SOURCE, source)
    tl.store(request + s.COPY_TARGET, target)
    tl.store(request + s.COPY_LENGTH, copy_length)
    return source, tl.where(copy_length > 0, length - target, 0)


@triton.jit
def _fill_matches(rankings, request, matches, tokens, length, num_splits):
    """Merge the splits' rankings, add the two copy matches, and store all in the state."""
    match = tl.arange(0, m.NUM_MATCHES)
    ranking = tl.load(rankings)
    split = 1
    while (split < num_splits) & (split * s.SCAN_BLOCK < length):
        ranking = _merge(ranking, tl.load(rankings + split * m.NUM_MATCHES))
        split += 1
    match_ends = tl.where(match < m.RANKED_MATCHES, ranking.to(tl.int32), 0)

    copy_source, age = _track_copy(request, tokens, length, tl.max(ranking))
    if age > 0:
        onward = copy_source + 1 + match
        lengths, _ = _compare_windows(tokens, length, tl.minimum(onward, length))
        lengths = tl.where(onward < length, lengths, 0)
        longest = tl.max(lengths)
        resumed = tl.min(tl.where(lengths == longest, onward, length))
        match_ends = tl.where(match == m.ALIGNED_MATCH, copy_source + age, match_ends)
        match_ends = tl.where((match == m.RESUMED_MATCH) & (longest > 0), resumed, match_ends)

    match_length, similarity = _compare_windows(tokens, length, match_ends)
    beyond_match = similarity - match_length - tl.minimum(match_length, m.RECENT_TOKENS)
    matches += match
    tl.store(matches + s.DISTANCE, tl.where(match_ends > 0, length - match_ends, 0))
    tl.store(matches + s.MATCH_LENGTH, match_length)
    tl.store(matches + s.SIMILARITY, tl.maximum(beyond_match, 0))
    tl.store(request + s.SCAN_LENGTH, length)


@triton.jit(do_not_specialize=["num_splits"])
def match_kernel(state, history, num_splits):
    """Grid [rows]: make each request's matches from the scan's `num_splits` rankings."""
    row = tl.program_id(0)
    req_index, length, max_tokens = load_row(state.batch, row)
    if max_tokens != s.NO_DRAFT:
        tokens = history.tokens + req_index * history.stride
        request = state.requests + req_index * s.REQUEST_FIELDS
        matches = state.matches + req_index * s.MATCH_FIELDS
        _fill_matches(_rankings(state, row, 0), request, matches, tokens, length, num_splits)
        if state.joint:
            length_ahead = head_field(state, row, s.LENGTH_AHEAD)
            if length_ahead > 0:
                field, copy = tl.arange(0, s.REQUEST_FIELDS), row * s.REQUEST_FIELDS
                tl.debug_barrier()
                tl.store(state.requests_ahead + copy + field, tl.load(request + field))
                tl.debug_barrier()
                _fill_matches(
                    _rankings(state, row, 1),
                    state.requests_ahead + copy,
                    state.matches_ahead + row * s.MATCH_FIELDS,
                    tokens,
                    length_ahead,
                    num_splits,
                )
