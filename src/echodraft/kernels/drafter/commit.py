"""Commit a step's new tokens: update the online weights, and insert them into the memory.

Each kernel has one program for each row. It reads nothing that another of its programs writes,
and what they share they change only by sums and maxima, so they may run in any order.
"""

import triton
import triton.language as tl

from echodraft.kernels.drafter import model as m
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.integers import seen_index
from echodraft.kernels.drafter.memory import age, probe_entries, write_entries
from echodraft.kernels.drafter.mixer import add_gradients, apply_gradients, decay, score
from echodraft.kernels.drafter.votes import continuations, gather_votes


@triton.jit
def _update_seen(state, req_index, tokens, first, length, block: tl.constexpr):
    done = tl.maximum(first, length - m.SEEN_SPAN)
    while done < length:
        position = done + tl.arange(0, block)
        token = tl.load(tokens + position, mask=position < length, other=0)
        entry = state.seen + (req_index << m.SEEN_BITS) + seen_index(token)
        tl.atomic_max(entry, position + 1, mask=position < length, sem="relaxed")
        done += block


@triton.jit(do_not_specialize=["req_index", "length", "scope_low", "scope_high"])
def start_kernel(state, history, req_index, length, scope_low, scope_high):
    """Grid [1]: reset a request's state. Its prompt is its first `length` tokens."""
    req_index = req_index.to(tl.int64)
    scope = scope_high.to(tl.int64) << 32 | scope_low.to(tl.int64) & 0xFFFFFFFF
    field = tl.arange(0, s.REQUEST_FIELDS)
    fields = tl.where((field == s.PROMPT_LENGTH) | (field == s.INSERTED), length, 0)
    fields = tl.where(field == s.SCOPE, scope, tl.where(field == s.SCAN_LENGTH, -1, fields))
    tl.store(state.requests + req_index * s.REQUEST_FIELDS + field, fields)
    tl.store(state.seen + (req_index << m.SEEN_BITS) + tl.arange(0, 1 << m.SEEN_BITS), 0)
    tl.debug_barrier()
    _update_seen(state, req_index, history.tokens + req_index * history.stride, 0, length, 1024)


@triton.jit
def _learn(state, row, req_index, tokens, scan_length, length):
    """Score the new tokens' positions as the last draft did, and accumulate the gradients."""
    request = state.requests + req_index * s.REQUEST_FIELDS
    drafted = tl.load(request + s.DRAFTED)
    committed = tl.minimum(length - scan_length, drafted + 1)
    tl.atomic_add(state.counters + s.RECENT_STEPS, 1, sem="relaxed")
    tl.atomic_add(state.counters + s.RECENT_TOKENS, committed, sem="relaxed")
    tl.atomic_add(state.counters + s.RECENT_DRAFTED, drafted, sem="relaxed")

    table = state.feature_tables + row * s.TABLE_SIZE
    match = tl.arange(0, m.NUM_MATCHES)
    distance = tl.load(state.matches + req_index * s.MATCH_FIELDS + s.DISTANCE + match)
    alive = distance > 0
    hits = tl.load(request + s.HITS)
    depth = tl.zeros_like(length)
    limit = tl.minimum(length - scan_length, state.max_draft_tokens)
    while depth < limit:
        end = tokens + scan_length + depth
        token = tl.load(end)
        if (token >= 0) & (token < state.vocab_size):
            predicted = continuations(tokens, scan_length, distance, depth)
            count, candidates, weight = gather_votes(
                state, table, req_index, depth, predicted, alive, end
            )
            right = (candidates == token) & (tl.arange(0, s.CANDIDATES) < count)
            errors = tl.where(right, m.PROBABILITY_ONE, 0) - score(state, table, count, weight)
            add_gradients(state, table, count, weight, errors)
            best = match == tl.min(
                tl.where(alive & (match < m.RANKED_MATCHES), match, m.NUM_MATCHES)
            )
            alive &= predicted == token
            hits = (hits << 1 | tl.max((alive & best).to(tl.int32))) & 0xFFFFFFFF
            depth += 1
        else:
            limit = depth
    tl.debug_barrier()
    tl.store(request + s.HITS, hits)
    tl.store(request + s.SCAN_LENGTH, -1)


@triton.jit
def learn_kernel(state, history, req_indices):
    """Accumulate the new tokens' gradients. The memory and the weights are only read."""
    row = tl.program_id(0)
    req_index = tl.load(req_indices + row).to(tl.int64)
    tokens = history.tokens + req_index * history.stride
    length = tl.load(history.lengths + req_index)
    request = state.requests + req_index * s.REQUEST_FIELDS
    inserted = tl.load(request + s.INSERTED).to(tl.int32)
    scan_length = tl.load(request + s.SCAN_LENGTH).to(tl.int32)
    if (scan_length >= 0) & (length > scan_length):
        _learn(state, row, req_index, tokens, scan_length, length)
    _update_seen(state, req_index, tokens, inserted, length, m.CHUNK_TOKENS)


@triton.jit
def probe_kernel(state, history, req_indices):
    """Apply the gradients, and pick the memory entries for the next chunk of new tokens."""
    row = tl.program_id(0)
    req_index = tl.load(req_indices + row).to(tl.int64)
    request = state.requests + req_index * s.REQUEST_FIELDS
    first = tl.load(request + s.INSERTED).to(tl.int32)
    end = tl.minimum(first + m.CHUNK_TOKENS, tl.load(history.lengths + req_index))
    if state.memory_sets > 0:
        tokens = history.tokens + req_index * history.stride
        probe_entries(state, row, tl.load(request + s.SCOPE), tokens, first, end)
    tl.atomic_add(state.counters + s.TOKENS, (end - first).to(tl.int64), sem="relaxed")
    apply_gradients(state)
    tl.debug_barrier()
    tl.store(request + s.INSERTED, end)


@triton.jit(do_not_specialize=["chunk_index"])
def insert_kernel(state, chunk_index):
    """Write a chunk into the memory. The first program also advances the counters."""
    if state.memory_sets > 0:
        write_entries(state, tl.program_id(0))
    if tl.program_id(0) == 0:
        before = tl.load(state.counters + s.SWEEP_TO)
        after = tl.load(state.counters + s.TOKENS)
        steps = tl.load(state.counters + s.RECENT_STEPS)
        tokens = tl.load(state.counters + s.RECENT_TOKENS)
        drafted = tl.load(state.counters + s.RECENT_DRAFTED)
        tl.debug_barrier()
        tl.store(state.counters + s.SWEEP_FROM, before)
        tl.store(state.counters + s.SWEEP_TO, after)
        tl.store(state.counters + s.NUM_TOUCHED, 0)
        if (chunk_index == 0) & (after > before) & (steps >= 2 * m.SPEEDUP_STEPS):
            tl.store(state.counters + s.RECENT_STEPS, steps >> 1)
            tl.store(state.counters + s.RECENT_TOKENS, tokens >> 1)
            tl.store(state.counters + s.RECENT_DRAFTED, drafted >> 1)


@triton.jit
def decay_kernel(state):
    """Age the memory and decay the weights by a chunk's tokens, on any number of programs."""
    before = tl.load(state.counters + s.SWEEP_FROM)
    after = tl.load(state.counters + s.SWEEP_TO)
    if state.memory_sets > 0:
        age(state, before, after)
    decay(state, before, after)
