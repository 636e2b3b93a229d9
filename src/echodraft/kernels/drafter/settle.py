"""Learn from the tokens that were committed since the last step, and remember them.

Each kernel has one program for each row. It reads nothing that another of its programs writes,
and what they share they change only by sums and maxima, so they may run in any order.
"""

import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import seen_index
from echodraft.kernels.drafter.memory import age, choose_slots, claim_slots
from echodraft.kernels.drafter.mixer import add_gradients, apply_gradients, decay, score
from echodraft.kernels.drafter.votes import continuations, gather_votes


@triton.jit
def _note_seen(state, slot, tokens, first, length, block: tl.constexpr):
    done = tl.maximum(first, length - m.SEEN_SPAN)
    while done < length:
        position = done + tl.arange(0, block)
        token = tl.load(tokens + position, mask=position < length, other=0)
        entry = state.seen + (slot << m.SEEN_BITS) + seen_index(token)
        tl.atomic_max(entry, position + 1, mask=position < length, sem="relaxed")
        done += block


@triton.jit(do_not_specialize=["slot", "length", "scope_low", "scope_high"])
def open_kernel(state, history, slot, length, scope_low, scope_high):
    """Give a slot to a new request, whose prompt is its first `length` tokens."""
    slot = slot.to(tl.int64)
    scope = scope_high.to(tl.int64) << 32 | scope_low.to(tl.int64) & 0xFFFFFFFF
    field = tl.arange(0, s.REQUEST_FIELDS)
    fields = tl.where((field == s.PROMPT_LENGTH) | (field == s.SETTLED), length, 0)
    fields = tl.where(field == s.SCOPE, scope, tl.where(field == s.SCANNED, -1, fields))
    tl.store(state.requests + slot * s.REQUEST_FIELDS + field, fields)
    tl.store(state.seen + (slot << m.SEEN_BITS) + tl.arange(0, 1 << m.SEEN_BITS), 0)
    tl.debug_barrier()
    _note_seen(state, slot, history.tokens + slot * history.stride, 0, length, 1024)


@triton.jit
def _learn(state, row, slot, tokens, scanned, length):
    """Predict the committed tokens as the last draft did, and add up the errors."""
    request = state.requests + slot * s.REQUEST_FIELDS
    drafted = tl.load(request + s.DRAFTED)
    committed = tl.minimum(length - scanned, drafted + 1)
    tl.atomic_add(state.clocks + s.RECENT_STEPS, 1, sem="relaxed")
    tl.atomic_add(state.clocks + s.RECENT_TOKENS, committed, sem="relaxed")
    tl.atomic_add(state.clocks + s.RECENT_DRAFTED, drafted, sem="relaxed")

    ballot = state.ballots + row * s.BALLOT_SIZE
    lane = tl.arange(0, m.LANES)
    distance = tl.load(state.lanes + slot * s.LANE_FIELDS + s.DISTANCE + lane)
    alive = distance > 0
    hits = tl.load(request + s.HITS)
    depth = tl.zeros_like(length)
    limit = tl.minimum(length - scanned, state.max_draft_tokens)
    while depth < limit:
        end = tokens + scanned + depth
        token = tl.load(end)
        if (token >= 0) & (token < state.vocab_size):
            foretold = continuations(tokens, scanned, distance, depth)
            count, candidates, weight = gather_votes(
                state, ballot, slot, depth, foretold, alive, end
            )
            right = (candidates == token) & (tl.arange(0, s.CANDIDATES) < count)
            errors = tl.where(right, m.PROBABILITY_ONE, 0) - score(state, ballot, count, weight)
            add_gradients(state, ballot, count, weight, errors)
            best = lane == tl.min(tl.where(alive & (lane < m.RANKED_LANES), lane, m.LANES))
            alive &= foretold == token
            hits = (hits << 1 | tl.max((alive & best).to(tl.int32))) & 0xFFFFFFFF
            depth += 1
        else:
            limit = depth
    tl.debug_barrier()
    tl.store(request + s.HITS, hits)
    tl.store(request + s.SCANNED, -1)


@triton.jit
def learn_kernel(state, history, slots):
    """Add up what the new tokens teach. The memory and the weights are only read."""
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    tokens = history.tokens + slot * history.stride
    length = tl.load(history.lengths + slot)
    request = state.requests + slot * s.REQUEST_FIELDS
    settled = tl.load(request + s.SETTLED).to(tl.int32)
    scanned = tl.load(request + s.SCANNED).to(tl.int32)
    if (scanned >= 0) & (length > scanned):
        _learn(state, row, slot, tokens, scanned, length)
    _note_seen(state, slot, tokens, settled, length, m.ROUND_TOKENS)


@triton.jit
def choose_kernel(state, history, slots):
    """Apply the gradients, and choose the memory's slots for a round of the new tokens."""
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    request = state.requests + slot * s.REQUEST_FIELDS
    first = tl.load(request + s.SETTLED).to(tl.int32)
    end = tl.minimum(first + m.ROUND_TOKENS, tl.load(history.lengths + slot))
    if state.memory_rows > 0:
        tokens = history.tokens + slot * history.stride
        choose_slots(state, row, tl.load(request + s.SCOPE), tokens, first, end)
    tl.atomic_add(state.clocks + s.TOKENS, (end - first).to(tl.int64), sem="relaxed")
    apply_gradients(state)
    tl.debug_barrier()
    tl.store(request + s.SETTLED, end)


@triton.jit(do_not_specialize=["round_index"])
def claim_kernel(state, round_index):
    """Write a round into the memory. The first program also moves the clocks on."""
    if state.memory_rows > 0:
        claim_slots(state, tl.program_id(0))
    if tl.program_id(0) == 0:
        before = tl.load(state.clocks + s.SWEEP_TO)
        after = tl.load(state.clocks + s.TOKENS)
        steps = tl.load(state.clocks + s.RECENT_STEPS)
        tokens = tl.load(state.clocks + s.RECENT_TOKENS)
        drafted = tl.load(state.clocks + s.RECENT_DRAFTED)
        tl.debug_barrier()
        tl.store(state.clocks + s.SWEEP_FROM, before)
        tl.store(state.clocks + s.SWEEP_TO, after)
        tl.store(state.clocks + s.NUM_TOUCHED, 0)
        if (round_index == 0) & (after > before) & (steps >= 2 * m.SPEEDUP_STEPS):
            tl.store(state.clocks + s.RECENT_STEPS, steps >> 1)
            tl.store(state.clocks + s.RECENT_TOKENS, tokens >> 1)
            tl.store(state.clocks + s.RECENT_DRAFTED, drafted >> 1)


@triton.jit
def sweep_kernel(state):
    """Age the memory and decay the weights by a round's tokens, on any number of programs."""
    before = tl.load(state.clocks + s.SWEEP_FROM)
    after = tl.load(state.clocks + s.SWEEP_TO)
    if state.memory_rows > 0:
        age(state, before, after)
    decay(state, before, after)
