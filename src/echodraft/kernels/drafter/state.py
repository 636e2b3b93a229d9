"""The tensors that the kernels work on, and their layouts.

A request's `req_index` is its row in the token history, and indexes its state. Its `row` is its
place in one step's batch, and indexes that step's scratch.
"""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from echodraft.drafting import features as f
from echodraft.drafting import head_model as h
from echodraft.drafting import model as m

# The fields of a row of the batch. Rows that only pad it to a graph's size have no request.
REQ_INDEX, LENGTH, MAX_TOKENS, TOKEN_COST = range(4)
BATCH_FIELDS = 4
STAGE_BLOCK = 128  # the rows that one program fills
NO_REQUEST = -1  # as REQ_INDEX
NO_DRAFT = -1  # as MAX_TOKENS: the row's tokens are committed, and that is all

PAIRS_AT_ONCE = 64 * 64  # of a draft's tokens that one tile compares: more would not fit registers

# The fields of a request, as in `drafting/host/state.py`.
SCOPE, PROMPT_LENGTH, INSERTED, HITS, SCAN_LENGTH, DRAFTED = range(6)
COPY_SOURCE, COPY_TARGET, COPY_LENGTH = range(6, 9)
SCORED = 9  # only in a snapshot: how many of the new tokens the weights learn from
HEAD_POSITIONS = 10
HAS_TABLE, NUM_ROWS, ROWS_LENGTH, GRADED, SURPRISES = range(11, 16)  # of recycled logits
REQUEST_FIELDS = 16

# The fields of a draft head's row. A confidence for each of its tokens comes last.
# LENGTH_AHEAD is the request's length with the head's chain, or 0 if no draft can go on from there.
HEAD_STEPS, LENGTH_AHEAD, IS_SAMPLED, HEAD_CONFIDENCES = range(4)
HALVE_BLOCK = 256  # the cells of the head's counts that one program halves
HALVE_PROGRAMS = triton.cdiv(h.NUM_CELLS, HALVE_BLOCK)

# The fields of a match. A distance of zero marks one that is not in use.
DISTANCE, MATCH_LENGTH, SIMILARITY = (field * m.NUM_MATCHES for field in range(3))
MATCH_FIELDS = 3 * m.NUM_MATCHES

# The counters. SWEEP_FROM and SWEEP_TO are TOKENS before and after the last chunk, for ageing.
TOKENS, SWEEP_FROM, SWEEP_TO, RECENT_STEPS, RECENT_TOKENS, RECENT_DRAFTED = range(6)
# The same three, for those tokens that are in the throw-away part of the memory.
THROWAWAY_TOKENS, THROWAWAY_FROM, THROWAWAY_TO = range(6, 9)
NUM_COUNTERS = 9

# The fields of an online weight.
WEIGHT, GRADIENT, SQUARES = range(3)
WEIGHT_FIELDS = 4  # as on the host
APPLY_BLOCK = 4096  # the weights that one program looks through for gradients
APPLY_PROGRAMS = triton.cdiv(f.NUM_WEIGHTS, APPLY_BLOCK)

ORDER_TILE = triton.next_power_of_2(m.NUM_ORDERS)
MAX_ORDER = max(m.ORDERS)
ORDER_STARTS = (0, *m.ORDERS[:-1])  # the tokens that an order shares with the one before
UPDATE_FIELD = m.CHUNK_TOKENS * ORDER_TILE

# A request has two tables of recent tokens. The one for learning lacks the step's new tokens.
SEEN_SIZE = 1 << m.SEEN_BITS
SEEN_BY_DRAFTS, SEEN_BY_LEARNING = 0, SEEN_SIZE

# A feature table has a row for each candidate: its features, its two hashed token weights, and then
# its token. All but the token are an index into the weights, or NO_VOTE. Its features from recycled
# logits are in a second such block, and the features of the position come last. Candidates are
# scored in groups, one on each thread of a warp.
GROUP = 32
GROUPS = triton.cdiv(f.MAX_CANDIDATES, GROUP)
TOKEN_WEIGHTS = f.NUM_TEXT_CANDIDATE_FEATURES
COLUMN_BLOCK = 4  # the cells that a thread loads at once
COLUMN_BLOCKS = triton.cdiv(TOKEN_WEIGHTS + 2, COLUMN_BLOCK)
TOKEN_COLUMN = COLUMN_BLOCKS * COLUMN_BLOCK
COLUMNS = triton.next_power_of_2(max(TOKEN_COLUMN + 1, f.NUM_TEXT_POSITION_FEATURES))
RECYCLED_BLOCKS = triton.cdiv(f.NUM_CANDIDATE_FEATURES - TOKEN_WEIGHTS, COLUMN_BLOCK)
RECYCLED_COLUMNS = triton.next_power_of_2(RECYCLED_BLOCKS * COLUMN_BLOCK)
RECYCLED_POSITION_FEATURES = f.NUM_POSITION_FEATURES - f.NUM_TEXT_POSITION_FEATURES
NO_VOTE = -1
MAX_LABEL = triton.next_power_of_2(GROUPS * GROUP)  # above any number that shares a token's int32
RECYCLED_CELLS = GROUPS * GROUP * COLUMNS
POSITION_FEATURES = RECYCLED_CELLS + GROUPS * GROUP * RECYCLED_COLUMNS
TABLE_SIZE = POSITION_FEATURES + 2 * COLUMNS

# Recycled logits. A verified row is its top entries, its token and its parent's row.
ROW_TOKEN, ROW_PARENT = m.TOP_K, m.TOP_K + 1
ROW_FIELDS = 12
# All tables are in one tensor: the base, a word that says whether it is in use, then the requests'.
HAS_BASE = m.BASE_WORDS
FIRST_OWN_TABLE = m.BASE_WORDS + 32  # on a cache line
NUM_VIEWS = len(m.VIEW_SETS)
LOOKUP_TILE = triton.next_power_of_2(m.NUM_LOOKUPS)
POSITION_SLOT_WORDS = m.NUM_LOOKUPS * m.SLOT_WORDS  # the slots that one position finds
ENTRY_TILE = triton.next_power_of_2(m.NUM_LOOKUPS * m.SLOT_ENTRIES)
CONSIDERED_SIZE = 1 << m.CONSIDERED_BITS
# The least share at each level, which spares a load.
LEVEL_SHARES = tuple(8 * int((level >= m.LEVELS).sum()) for level in range(m.NUM_LEVELS))

# Trees. A round scores its nodes in lanes, and leaves its results for the next round.
TREE_ROWS = 64  # the trees that grow at once
NODE_MATCHES = MAX_ORDER  # a node is the tokens up to it, and then a mask of its live matches
NODE_FIELDS = 32
CHOSEN, USED = range(2)  # a round's lanes that it chose by rank, and those with a copy's too
ROUND_FIELDS = 2
LANE_NODE, LANE_DEPTH, LANE_TOKEN, LANE_REACHED, LANE_COUNT = range(5)
LANE_TOKENS, LANE_PROBABILITIES = GROUP, GROUP + GROUPS * GROUP  # of its candidates
LANE_FIELDS = GROUP + 2 * GROUPS * GROUP

# The embeddings hold two hidden units in each int32, as `low + (high << 16)`, so that one addition
# serves both. After the features' rows come a row of zeros, for NO_VOTE, and the output layer.
PAIRS = m.HIDDEN // 2
ZERO_ROW, OUTPUT_ROW = f.NUM_FEATURES, f.NUM_FEATURES + 1

SCAN_BLOCK = 2048  # positions that a program tests at once
SCAN_SPLITS = 16  # the most programs that scan one request

LAST_BUCKET = len(m.BUCKETS) - 1
LAST_EXP = len(m.EXP_TABLE) - 1

# Triton keys its cache by the kernels' text, which names these constants but does not hold them.
CONSTANTS_DIGEST = hashlib.sha256(
    b"".join(Path(file).read_bytes() for file in (m.__file__, f.__file__, h.__file__, __file__))
).hexdigest()[:12]


class History(NamedTuple):
    """The requests' tokens, where their owner keeps them. The kernels only read them."""

    tokens: torch.Tensor  # [max_num_reqs, stride] of int32
    lengths: torch.Tensor  # [max_num_reqs] of int32
    stride: int


class Snapshots(NamedTuple):
    """Each row as its last draft saw it, and its new tokens: all that learning reads of a request.

    The next draft overwrites the originals, and the history's owner may, while learning still runs.
    """

    requests: torch.Tensor  # [rows, REQUEST_FIELDS] of int64
    matches: torch.Tensor  # [rows, MATCH_FIELDS] of int32
    continuations: torch.Tensor  # [rows, K, NUM_MATCHES] of int32: what each match predicted
    text: torch.Tensor  # [rows, MAX_ORDER + snapshot_tokens] of int32: context, then new tokens
    slots: torch.Tensor  # [rows, K, POSITION_SLOT_WORDS] of int32: what each new token's keys found
    considered: torch.Tensor  # [rows, CONSIDERED_SIZE] of int32


class Growth(NamedTuple):
    """The scratch of T trees with L lanes. A round reads the half that the one before it wrote."""

    rankings: torch.Tensor  # [T, 2, 2, tile] of int64: ranked tokens, their parents' probabilities
    rounds: torch.Tensor  # [T, 2, ROUND_FIELDS] of int32
    lanes: torch.Tensor  # [T, 2, L, LANE_FIELDS] of int32
    nodes: torch.Tensor  # [T, ROUNDS * L, NODE_FIELDS] of int32
    feature_tables: torch.Tensor  # [T, L, TABLE_SIZE] of int32
    num_lanes: Any  # a `tl.constexpr`


class State(NamedTuple):
    """The drafter's state and scratch. K is the longest draft."""

    requests: torch.Tensor  # [max_num_reqs, REQUEST_FIELDS] of int64
    matches: torch.Tensor  # [max_num_reqs, MATCH_FIELDS] of int32: the matches of the last scan
    seen: torch.Tensor  # [max_num_reqs, 2, SEEN_SIZE] of int32
    memory: torch.Tensor  # [memory_sets, WAYS] of int64
    overflow: torch.Tensor  # [memory_sets] of int32
    weights: torch.Tensor  # [NUM_WEIGHTS, WEIGHT_FIELDS] of int32
    counters: torch.Tensor  # [NUM_COUNTERS] of int64
    embeddings: torch.Tensor  # [NUM_FEATURES + 2, PAIRS] of int32
    constants: torch.Tensor  # of int32: see CONSTANTS
    batch: torch.Tensor  # [rows, BATCH_FIELDS] of int32: the step's arguments
    feature_tables: torch.Tensor  # [rows, TABLE_SIZE] of int32
    updates: torch.Tensor  # [rows, 3, UPDATE_FIELD] of int64: entry, value, overflow index
    rankings: torch.Tensor  # [rows, 2, SCAN_SPLITS, NUM_MATCHES] of int64: for each scan
    # For joint drafting. A second scan looks ahead, from the end of the head's chain.
    head_counts: torch.Tensor  # [NUM_CELLS, CELL_FIELDS] of int32: see `head_model.py`
    head_positions: torch.Tensor  # [max_num_reqs, K, POSITION_FIELDS] of int32
    head_rows: torch.Tensor  # [rows, HEAD_CONFIDENCES + K] of int32: the step's arguments
    requests_ahead: torch.Tensor  # [rows, REQUEST_FIELDS] of int64
    matches_ahead: torch.Tensor  # [rows, MATCH_FIELDS] of int32
    # For recycled logits.
    verified_rows: torch.Tensor  # [max_num_reqs, 1 + K, ROW_FIELDS] of int32
    row_tables: torch.Tensor  # [FIRST_OWN_TABLE + max_num_reqs * OWN_WORDS] of int32
    # These are `tl.constexpr`.
    memory_sets: Any
    throwaway_sets: Any  # the last of those sets
    vocab_size: Any
    max_draft_tokens: Any
    snapshot_tokens: Any  # the new tokens that a snapshot holds: whole chunks, and more than K
    preloaded: Any
    joint: Any
    recycles: Any
    groups: Any  # of candidates that a position may have, rounded up to a power of two
    batches_loads: Any  # whether a barrier ends each batch of loads, which makes them larger
    constants_digest: Any


CONSTANTS = [*m.EXP_TABLE, *m.RATE_TABLE, *m.ROW_WEIGHTS]
EXP_TABLE, RATE_TABLE, ROW_WEIGHTS = 0, len(m.EXP_TABLE), len(m.EXP_TABLE) + len(m.RATE_TABLE)
