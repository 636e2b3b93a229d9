"""Grow each request's tree in rounds, as `drafting/host/grow.py` does.

A round is one launch, in which each lane scores one node on a warp of its own. Every lane first
ranks what the last round scored and chooses this round's nodes, all with the same result, so that
no program waits for another. The host follows a copy one node at a time. Here its nodes are scored
at once, and one that the host would not have reached is too unlikely to add a token.
"""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.batch import load_row
from echodraft.kernels.drafter.grow import break_even, score_position
from echodraft.kernels.drafter.integers import mask_of, token_at
from echodraft.kernels.drafter.memory import extend_context, load_context
from echodraft.kernels.drafter.votes import load_scan


@triton.jit
def _probability(ranked):
    return (ranked >> m.PROBABILITY_SHIFT).to(tl.int32)


@triton.jit
def _field(ranked, shift: tl.constexpr, mask: tl.constexpr):
    """One of a ranked token's inverted fields."""
    return (~ranked >> shift & mask).to(tl.int32)


@triton.jit
def _places(state):
    return tl.arange(0, triton.next_power_of_2(state.max_draft_tokens))


@triton.jit
def _half(state, growth, tree, round_index):
    """What a round writes: its ranking, its own fields, and its lanes."""
    half, place = 2 * tree + round_index % 2, _places(state)
    lanes = growth.lanes + half * growth.num_lanes * s.LANE_FIELDS
    ranking = growth.rankings + half * 2 * place.shape[0] + place
    return ranking, growth.rounds + half * s.ROUND_FIELDS, lanes


@triton.jit
def _node(growth, tree, index):
    return growth.nodes + (tree * m.ROUNDS * growth.num_lanes + index) * s.NODE_FIELDS


@triton.jit
def _insert(ranking, reached, new, new_reached):
    """A ranking is in no order. A free place holds its own index, and an unusable one a maximum."""
    best, least = tl.max(new), tl.min(ranking)
    while best > least:
        reached = tl.where(ranking == least, new_reached, reached)
        ranking = tl.where(ranking == least, best, ranking)
        new = tl.where(new == best, 0, new)
        best, least = tl.max(new), tl.min(ranking)
    return ranking, reached


@triton.jit
def _rank_round(state, growth, tree, round_index, cutoff):
    """The ranking with a round's successors in it, and the probability of each one's parent."""
    stored, fields, lanes = _half(state, growth, tree, round_index)
    ranking, reached = tl.load(stored), tl.load(stored + stored.shape[0]).to(tl.int32)
    chosen, used = tl.load(fields + s.CHOSEN), tl.load(fields + s.USED)
    candidate = tl.arange(0, state.groups * s.GROUP)
    lane, copy_reached = 0, 0
    while lane < used:
        scored = lanes + lane * s.LANE_FIELDS
        real = candidate < tl.load(scored + s.LANE_COUNT)
        tokens = tl.load(scored + s.LANE_TOKENS + candidate, mask=real, other=0).to(tl.int64)
        scores = tl.load(scored + s.LANE_PROBABILITIES + candidate, mask=real, other=0)
        own = tl.where(lane < chosen, tl.load(scored + s.LANE_REACHED), copy_reached)
        probabilities = own * scores >> m.PROBABILITY_BITS
        origin = tl.load(scored + s.LANE_DEPTH).to(tl.int64) << m.DEPTH_SHIFT
        origin |= tl.load(scored + s.LANE_NODE) << m.NODE_BITS
        new = (origin | tokens << m.TOKEN_SHIFT) ^ m.INVERTED
        new |= probabilities.to(tl.int64) << m.PROBABILITY_SHIFT
        onward = tl.where(lane == 0, chosen, lane + 1)  # the lane of the copy's next token
        if ((lane == 0) | (lane >= chosen)) & (onward < used):
            child = lanes + onward * s.LANE_FIELDS
            is_child = tokens == tl.load(child + s.LANE_TOKEN)
            new |= tl.where(is_child, tl.load(child + s.LANE_NODE), 0)
            copy_reached = tl.max(tl.where(is_child, probabilities, 0))
        ranking, reached = _insert(ranking, reached, tl.where(probabilities > cutoff, new, 0), own)
        lane += 1
    return ranking, reached


@triton.jit
def _predicted(copies, depth):
    """Each match's token at `depth`. An overlapping copy repeats, as in LZ77."""
    end, distance = copies
    return tl.load(end - distance + depth % tl.maximum(distance, 1), mask=distance > 0, other=-1)


@triton.jit
def _live_matches(node):
    return tl.load(node + s.NODE_MATCHES) >> tl.arange(0, m.NUM_MATCHES) & 1 != 0


@triton.jit
def _guess_copy(guess, confidence, copied, probability, room):
    """Give the copy a lane for each of its tokens that is probably likelier than `probability`."""
    while (guess > probability) & (copied < room):
        copied += 1
        guess = guess * confidence >> m.PROBABILITY_BITS
    return guess, copied


@triton.jit
def _choose(growth, tree, copies, ranking, reached, limit, first_node):
    """Give this round's nodes their indices. Returns the ranking, how many nodes were chosen by
    rank, how many follow a copy from the first of them, and the ranked token for this lane."""
    lanes = (limit + m.ROUNDS - 3) // (m.ROUNDS - 1)
    probability, least = _probability(ranking), _probability(tl.min(ranking))
    depth = _field(ranking, m.DEPTH_SHIFT, m.DEPTH_MASK) + 1
    is_open = (probability > 0) & (ranking & m.NODE_MASK == 0) & (depth < limit)
    probability = tl.where(is_open, probability, m.PROBABILITY_ONE)
    confidences = (probability << m.PROBABILITY_BITS) // tl.where(is_open, reached, probability)
    sureness = confidences // 2 + m.PROBABILITY_ONE // 8
    wanted = tl.where(is_open & (probability * sureness >> m.PROBABILITY_BITS >= least), ranking, 0)

    best = tl.max(wanted)
    own, first_depth = best, _field(best, m.DEPTH_SHIFT, m.DEPTH_MASK)
    chosen, copied, guess, confidence = 0, 0, 0, 0
    while best > 0:
        guess, copied = _guess_copy(guess, confidence, copied, _probability(best), lanes - chosen)
        if chosen + copied == lanes:
            best = tl.zeros_like(best)
        else:
            if chosen == 0:
                alive = _live_matches(_node(growth, tree, _field(best, m.NODE_BITS, m.NODE_MASK)))
                alive &= _predicted(copies, first_depth) == _field(
                    best, m.TOKEN_SHIFT, m.TOKEN_MASK
                )
                confidence = tl.max(tl.where(ranking == best, confidences, 0))
                confidence *= tl.max(alive.to(tl.int32))
                guess = _probability(best) * confidence >> m.PROBABILITY_BITS
            own = tl.where(chosen == tl.program_id(1), best, own)
            ranking = tl.where(ranking == best, best | first_node + chosen, ranking)
            best = tl.max(tl.where(wanted < best, wanted, 0))
            chosen += 1
    guess, copied = _guess_copy(guess, confidence, copied, tl.min(probability), lanes - chosen)
    copied = tl.where(guess > least, lanes - chosen, copied)
    return ranking, chosen, tl.maximum(tl.minimum(copied, limit - 2 - first_depth), 0), own


@triton.jit
def _descend(node, copies, depth, token, steps):
    """From a node at `depth`, go to its child `token`, and on along the best live match."""
    context, alive = load_context(node, s.MAX_ORDER), _live_matches(node)
    match, end = tl.arange(0, m.NUM_MATCHES), depth + steps
    predicted, last = _predicted(copies, depth), token
    while depth < end:
        context, last = extend_context(context, token), token
        alive &= predicted == token
        depth += 1
        predicted = _predicted(copies, depth)
        leads = match == tl.min(tl.where(alive, match, m.NUM_MATCHES))
        token = tl.sum(tl.where(leads, predicted, 0))
    return context, alive, predicted, last


@triton.jit
def _grow_round(state, growth, tokens, row, round_index):
    tree, lane = tl.program_id(0), tl.program_id(1)
    req_index, length, limit = load_row(state.batch, row)
    request = state.requests + req_index * s.REQUEST_FIELDS
    scan, distance = load_scan(state, request, state.matches + req_index * s.MATCH_FIELDS)
    copies, place = (tokens + length, distance), _places(state)
    first_node = tl.maximum(1 + (round_index - 1) * growth.num_lanes, 0)
    if round_index == 0:
        ranking = tl.where(place < limit, place.to(tl.int64), (1 << 63) - 1)
        reached, chosen, copied = tl.zeros_like(place), 1, 0
        own = tl.full((), m.PROBABILITY_ONE << m.PROBABILITY_SHIFT | m.INVERTED, tl.int64)
        if lane == 0:
            back, root = tl.arange(0, s.MAX_ORDER), _node(growth, tree, 0)
            tl.store(root + back, token_at(tokens, length - s.MAX_ORDER + back))
            tl.store(root + s.NODE_MATCHES, mask_of(distance > 0).to(tl.int32))
            tl.debug_barrier()
    else:
        ranking, reached = _rank_round(state, growth, tree, round_index - 1, break_even(state, row))
        ranking, chosen, copied, own = _choose(
            growth, tree, copies, ranking, reached, limit, first_node
        )
    stored, fields, lanes = _half(state, growth, tree, round_index)
    if lane == 0:
        tl.store(stored, ranking)
        tl.store(stored + stored.shape[0], reached)
        tl.store(fields + s.CHOSEN, chosen)
        tl.store(fields + s.USED, chosen + copied)

    if lane < chosen + copied:
        steps = tl.where(round_index == 0, 0, 1 + tl.maximum(lane - chosen + 1, 0))
        parent = _node(growth, tree, _field(own, m.NODE_BITS, m.NODE_MASK))
        depth = _field(own, m.DEPTH_SHIFT, m.DEPTH_MASK)
        context, alive, predicted, token = _descend(
            parent, copies, depth, _field(own, m.TOKEN_SHIFT, m.TOKEN_MASK), steps
        )
        if round_index > 0:
            node = _node(growth, tree, first_node + lane)
            for age in tl.static_range(tl.constexpr(s.MAX_ORDER)):
                tl.store(node + s.MAX_ORDER - 1 - age, context[age])
            tl.store(node + s.NODE_MATCHES, mask_of(alive).to(tl.int32))
        table = growth.feature_tables + (tree * growth.num_lanes + lane) * s.TABLE_SIZE
        candidates, scores, count = score_position(
            state, table, req_index, scan, depth + steps, predicted, alive, context
        )
        scored = lanes + lane * s.LANE_FIELDS
        candidate = tl.arange(0, state.groups)[:, None] * s.GROUP + tl.arange(0, s.GROUP)[None, :]
        tl.store(scored + s.LANE_TOKENS + candidate, candidates, mask=candidate < count)
        tl.store(scored + s.LANE_PROBABILITIES + candidate, scores, mask=candidate < count)
        tl.store(scored + s.LANE_NODE, first_node + lane)
        tl.store(scored + s.LANE_DEPTH, depth + steps)
        tl.store(scored + s.LANE_TOKEN, token)
        tl.store(scored + s.LANE_REACHED, _probability(own))
        tl.store(scored + s.LANE_COUNT, count)


@triton.jit(do_not_specialize=["first_row", "round_index"])
def round_kernel(state, growth, history, first_row, round_index):
    """Grid [trees, lanes]: one round for the rows of the batch from `first_row` on."""
    row = first_row + tl.program_id(0)
    req_index, _length, limit = load_row(state.batch, row)
    if limit > 0:
        _grow_round(state, growth, history.tokens + req_index * history.stride, row, round_index)


@triton.jit
def _sort(ranking):
    """Each token's index in the draft, and the probability of the token just ahead of it."""
    size: tl.constexpr = ranking.shape[0]
    block: tl.constexpr = min(size, s.PAIRS_AT_ONCE // size)
    order, before = tl.zeros((size,), tl.int32), tl.full((size,), m.PROBABILITY_ONE, tl.int32)
    for first in range(0, size, block):
        others = tl.gather(ranking, first + tl.arange(0, block), 0)[:, None]
        is_ahead = others > ranking[None, :]
        order += tl.sum(is_ahead.to(tl.int32), 0)
        before = tl.min(tl.where(is_ahead, tl.minimum(_probability(others), before), before), 0)
    return order, before


@triton.jit
def _find_parents(node, origin, order):
    """For each token, the index in the draft of the one whose `node` is its `origin`, or -1."""
    size: tl.constexpr = node.shape[0]
    block: tl.constexpr = min(size, s.PAIRS_AT_ONCE // size)
    parent = tl.full((size,), -1, tl.int32)
    for first in range(0, size, block):
        other = first + tl.arange(0, block)
        is_parent = tl.gather(node, other, 0)[:, None] == origin[None, :]
        parent = tl.max(tl.where(is_parent, tl.gather(order, other, 0)[:, None], parent), 0)
    return parent


@triton.jit(do_not_specialize=["first_row", "last_round"])
def tree_kernel(state, growth, drafts, first_row, last_round):
    """Grid [trees]: rank the last round's successors, and write the drafts, likeliest first."""
    row, place = first_row + tl.program_id(0), _places(state)
    req_index, _length, limit = load_row(state.batch, row)
    ranking = place.to(tl.int64)
    if limit > 0:
        ranked, _ = _rank_round(state, growth, tl.program_id(0), last_round, break_even(state, row))
        ranking = tl.where(place < limit, ranked, ranking)
    probability = _probability(ranking)
    real, node = probability > 0, (ranking & m.NODE_MASK).to(tl.int32)
    order, before = _sort(ranking)
    origin = _field(ranking, m.NODE_BITS, m.NODE_MASK)
    parent = _find_parents(tl.where(real & (node > 0), node, -1), origin, order)
    token = _field(ranking, m.TOKEN_SHIFT, m.TOKEN_MASK)
    confidence = tl.div_rn(probability.to(tl.float32), tl.maximum(before, 1).to(tl.float32))

    cells, inside = row * state.max_draft_tokens + order, order < state.max_draft_tokens
    tl.store(drafts.tokens + cells, tl.where(real, token, 0), mask=inside)
    tl.store(drafts.parents + cells, tl.where(real, parent, 0), mask=inside)
    tl.store(drafts.probabilities + cells, probability, mask=inside)
    tl.store(drafts.confidences + cells, confidence, mask=inside)
    size = tl.sum(real.to(tl.int32))
    tl.store(drafts.lengths + row, size)
    if limit != s.NO_DRAFT:
        tl.store(state.requests + req_index * s.REQUEST_FIELDS + s.DRAFTED, size)
