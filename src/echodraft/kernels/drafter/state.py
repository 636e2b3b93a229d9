"""The tensors that the kernels work on, and their layouts.

A request's `req_index` is its row in the token history, and indexes its state. Its `row` is its
place in one step's batch, and indexes that step's scratch.
"""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from echodraft.kernels.drafter import features as f
from echodraft.kernels.drafter import model as m

# The fields of a request, as in `drafting/host/state.py`.
SCOPE, PROMPT_LENGTH, INSERTED, HITS, SCAN_LENGTH, DRAFTED = range(6)
COPY_SOURCE, COPY_TARGET, COPY_LENGTH = range(6, 9)
REQUEST_FIELDS = 16

# The fields of a match. A distance of zero marks one that is not in use.
DISTANCE, MATCH_LENGTH, SIMILARITY = (field * m.NUM_MATCHES for field in range(3))
MATCH_FIELDS = 3 * m.NUM_MATCHES

# The counters. SWEEP_FROM and SWEEP_TO are TOKENS before and after the last chunk, for ageing.
TOKENS, SWEEP_FROM, SWEEP_TO, RECENT_STEPS, RECENT_TOKENS, RECENT_DRAFTED, NUM_TOUCHED = range(7)
NUM_COUNTERS = 7

# The fields of an online weight.
WEIGHT, GRADIENT, SQUARES, TOUCHED = range(4)
WEIGHT_FIELDS = 4

ORDER_TILE = triton.next_power_of_2(m.NUM_ORDERS)
MAX_ORDER = max(m.ORDERS)
UPDATE_FIELD = m.CHUNK_TOKENS * ORDER_TILE

# A feature table is [CANDIDATES, COLUMNS]. A cell holds an index into the weights, or NO_VOTE: a
# candidate's features, then its two hashed token weights. The last row holds the features of the
# position. After the table come the candidates' tokens and their logits.
CANDIDATES = triton.next_power_of_2(f.MAX_CANDIDATES + 1)
TOKEN_WEIGHTS = f.NUM_CANDIDATE_FEATURES
COLUMNS = triton.next_power_of_2(max(TOKEN_WEIGHTS + 2, f.NUM_POSITION_FEATURES))
NO_VOTE = -1
POSITION_FEATURES = (CANDIDATES - 1) * COLUMNS
CANDIDATE_TOKENS = CANDIDATES * COLUMNS
LOGITS = CANDIDATE_TOKENS + CANDIDATES
TABLE_SIZE = LOGITS + CANDIDATES

SCAN_BLOCK = 2048  # positions that a program tests at once
SCAN_SPLITS = 16  # the most programs that scan one request

LAST_BUCKET = len(m.BUCKETS) - 1
LAST_EXP = len(m.EXP_TABLE) - 1

# Triton keys its cache by the kernels' text, which names these constants but does not hold them.
CONSTANTS_DIGEST = hashlib.sha256(
    b"".join(Path(file).read_bytes() for file in (m.__file__, f.__file__, __file__))
).hexdigest()[:12]


class History(NamedTuple):
    """The requests' tokens, where their owner keeps them. The kernels only read them."""

    tokens: torch.Tensor  # [max_num_reqs, stride] of int32
    lengths: torch.Tensor  # [max_num_reqs] of int32
    stride: int


class State(NamedTuple):
    """The drafter's state and scratch. K is the longest draft."""

    requests: torch.Tensor  # [max_num_reqs, REQUEST_FIELDS] of int64
    matches: torch.Tensor  # [max_num_reqs, MATCH_FIELDS] of int32: the matches of the last scan
    seen: torch.Tensor  # [max_num_reqs, 1 << SEEN_BITS] of int32
    memory: torch.Tensor  # [memory_sets, WAYS] of int64
    overflow: torch.Tensor  # [memory_sets] of int32
    weights: torch.Tensor  # [NUM_WEIGHTS, WEIGHT_FIELDS] of int32
    touched: torch.Tensor  # [NUM_WEIGHTS] of int32: the weights with a gradient, in any order
    counters: torch.Tensor  # [NUM_COUNTERS] of int64
    embeddings: torch.Tensor  # [NUM_FEATURES + 1, HIDDEN] of int16
    constants: torch.Tensor  # of int32: see CONSTANTS
    feature_tables: torch.Tensor  # [rows, TABLE_SIZE] of int32
    updates: torch.Tensor  # [rows, 3, UPDATE_FIELD] of int64: entry, value, overflow index
    rankings: torch.Tensor  # [rows, SCAN_SPLITS, NUM_MATCHES] of int64
    paths: torch.Tensor  # [rows, WINDOW + K] of int32: the last tokens, then the draft
    # These are `tl.constexpr`.
    memory_sets: Any
    vocab_size: Any
    max_draft_tokens: Any
    preloaded: Any
    constants_digest: Any


CONSTANTS = [*m.ORDERS, *[0] * (ORDER_TILE - m.NUM_ORDERS), *m.BUCKETS, *m.EXP_TABLE, *m.RATE_TABLE]
BUCKET_TABLE = ORDER_TILE
EXP_TABLE = BUCKET_TABLE + len(m.BUCKETS)
RATE_TABLE = EXP_TABLE + len(m.EXP_TABLE)
