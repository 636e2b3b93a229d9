"""The Triton backend: it owns the drafter's tensors and launches its kernels.

A step launches these kernels of `kernels/drafter/`. The first four run on the caller's stream, and
the rest on a side stream, during the model's next step.

    stage_kernel     Copies the step's arguments to a fixed address
    scan_kernel      Ranks the earlier occurrences of each suffix, and takes a snapshot
    match_kernel     Merges the rankings, and follows an interrupted copy
    grow_kernel      Grows each chain until a token would not pay
    learn_kernel     Scores the new tokens' positions from the snapshot, and sums the gradients
    apply_kernel     Applies the gradients
    probe_kernel     Picks a memory entry for each new token and order
    insert_kernel    Writes those entries
    decay_kernel     Ages the memory and decays the weights

The last three run once for every 32 new tokens, and a new request takes one `start_kernel`. With
recycling, `take_kernel` keeps the rows, and `rows_kernel` adds them to each request's table after
the scan. For trees, launches of `round_kernel` and then `tree_kernel` replace `grow_kernel`. Beside
a draft head, `stage_head_kernel` stages the head's tokens, `grow_kernel` merges, and `halve_kernel`
ages the counts.

The side stream reads only a snapshot of each request: its last matches, what they predicted, and
its new tokens. So the engine may append to the history, or reuse a row, as soon as `propose`
returns. The next call makes its stream wait for the learning. A snapshot holds one token more than
the longest draft, rounded up to 32. If a request may have gained more, as after steps that did not
draft, that step learns on the caller's stream.

`capture` compiles every kernel. Where torch has CUDA graphs, it also captures the drafting and the
learning for each power of two of requests, for short contexts and for long ones. A step is then one
launch and two replays. Nothing is captured while serving, and without `capture` the kernels launch
eagerly. The graphs allocate nothing, so they use no engine's graph pool. `propose` must not be
called inside another capture.

The state takes `memory_mb`, 2.1 MiB of weights, and 44 KiB for each request at 8 draft tokens.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
import triton.language as tl
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.backend import (
    COUNTERS,
    DeviceBatch,
    DeviceDrafts,
    HeadDrafts,
    Learned,
    TokenHistory,
    VerifiedRows,
)
from echodraft.drafting.config import DraftConfig, memory_sets
from echodraft.drafting.device import tensors
from echodraft.drafting.device.streams import Streams, Work
from echodraft.drafting.preload import Preload
from echodraft.drafting.scopes import scope_seed
from echodraft.drafting.tokens import TokenIds
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.batch import stage_kernel
from echodraft.kernels.drafter.commit import decay_kernel, insert_kernel, learn_kernel, probe_kernel
from echodraft.kernels.drafter.grow import grow_kernel
from echodraft.kernels.drafter.head import halve_kernel, stage_head_kernel
from echodraft.kernels.drafter.mixer import apply_kernel
from echodraft.kernels.drafter.observe import start_kernel
from echodraft.kernels.drafter.recycle import base_kernel, rows_kernel, take_kernel
from echodraft.kernels.drafter.scan import match_kernel, scan_kernel
from echodraft.kernels.drafter.tree import round_kernel, tree_kernel

_ROWS_PER_DECAY_PROGRAM = 4
_FEW_SPLITS = 4  # contexts that need no more programs than this have graphs of their own


def _num_splits(seq_len: int) -> int:
    return min(max(-(-seq_len // s.SCAN_BLOCK), 1), s.SCAN_SPLITS)


class TritonBackend:
    """A `DeviceBackend` that reads the history in place. A step neither allocates nor waits.

    It drafts on the caller's stream, and then learns on a side stream.
    """

    state: s.State
    _graphs: dict[tuple[int, int, bool], tuple[Work, Work]]  # by rows, splits and `trees`

    def __init__(
        self,
        config: DraftConfig,
        history: TokenHistory,
        preload: Preload | None,
        joint: bool,
        recycles: bool = False,
    ) -> None:
        self.trees = config.shape == "tree"
        self._is_warming_up = False
        self._config, self._preload = config, preload
        self._device = history.tokens.device
        self._streams = Streams(self._device)
        self._waiting: dict[int, tuple[int, str]] = {}  # prompt length and scope, until a batch
        self._snapshot_chunks = tensors.snapshot_tokens(config) // m.CHUNK_TOKENS
        stream = self._streams.join()
        shared = tensors.shared_state(config, preload is not None, joint, recycles, self._device)
        self._allocate(history, shared)
        self._insert_preload()
        self._streams.fork(stream)

    def __getstate__(self) -> dict[str, Any]:
        """Streams, graphs and views belong to the original."""
        self._streams.join()
        return vars(self) | {"_streams": None, "_graphs": {}, "_views": {}}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._streams = Streams(self._device)
        self._streams.share(self._tensors())
        self._streams.fork(self._streams.join())

    @property
    def device_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def resize(self, history: TokenHistory) -> None:
        """Follow the history to larger tensors. The graphs go, with the addresses in them."""
        self._reallocate(history, self.state._asdict())

    def make_recycling(self) -> None:
        """Take logits from now on. The graphs go."""
        if not self.state.recycles:
            history = TokenHistory(*self._history[:2])
            self._reallocate(history, self.state._asdict() | tensors.recycling_constants(True))

    def make_joint(self) -> None:
        """Take a head's drafts from now on. Graphs that were captured without one go."""
        if not self.state.joint:
            self.state, self._graphs = self.state._replace(joint=tl.constexpr(True)), {}

    def capture(self) -> None:
        if self._graphs:
            return
        # A step with no request compiles and loads every kernel, which a capture may not do.
        stream = self._streams.join()
        indices = [self.drafts.lengths, self.drafts.tokens]  # int32 and int64
        for req_indices, num_sampled in product(indices, indices):
            self._launch_stage(req_indices, num_sampled, 0, 0, 0)
        for tokens in self.state.head_rows, self.drafts.tokens:
            self._launch_stage_head(HeadDrafts(tokens), 0)
        start_kernel[(0,)](self.state, self._history, 0, 0, 0, 0)
        if self.state.recycles:
            self._launch_take(0, self.drafts.tokens, *[self.drafts.lengths] * 6)
            self._launch_base(0)
        shapes = {False, self._growth is not None}
        for trees in shapes:
            self._launch_draft(1, 1, trees)
        self._launch_learning(1, 1)
        self._streams.fork(stream)
        if not self._streams.has_graphs:
            return
        for rows in sorted({self._padded(rows + 1) for rows in range(self._max_rows)}):
            learn = self._streams.capture(
                partial(self._launch_learning, rows, self._snapshot_chunks)
            )
            for splits, trees in product({self._padded_splits(1), self._max_splits}, shapes):
                if not trees or rows <= s.TREE_ROWS:
                    draft = self._streams.capture(partial(self._launch_draft, rows, splits, trees))
                    self._graphs[rows, splits, trees] = draft, learn

    def start(self, req_index: int, prompt_ids: TokenIds, scope: str) -> None:
        # An engine may write the prompt to the history only after it has announced the request.
        self._waiting[req_index] = len(prompt_ids), scope

    def recycle(self, rows: VerifiedRows) -> None:
        if not self.state.recycles:
            raise ValueError("only a backend that was made to recycle takes logits")
        stream = self._streams.join()
        self._start_waiting(rows.req_indices_np)
        self._launch_take(len(rows.req_indices_np), rows.req_indices, *rows[2:])
        self._streams.fork(stream)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        self.make_recycling()
        stream = self._streams.join()
        self.state.row_tables[s.HAS_BASE].fill_(1)
        self._streams.fork(stream)
        self._is_warming_up = True
        try:
            yield
        finally:
            self.clear_memory()
            self._is_warming_up = False

    def propose(
        self, batch: DeviceBatch, token_cost: float, max_tokens: int, head: HeadDrafts | None = None
    ) -> DeviceDrafts:
        if head is not None and not self.state.joint:
            raise ValueError("only a backend that was made joint takes a head's drafts")
        if self.trees and (head is not None or self._growth is None):
            raise ValueError("only a backend that was made for trees drafts them, and with no head")
        rows = len(batch.req_indices_np)
        if rows:
            self._step(batch, rows, round(token_cost * m.PROBABILITY_ONE), max_tokens, head)
        if rows not in self._views:
            self._views[rows] = DeviceDrafts(*(field[:rows] for field in self.drafts))
        return self._views[rows]

    def finish(self, req_index: int) -> None:
        self._waiting.pop(req_index, None)

    def set_corpora(self, corpora: Sequence[object]) -> None:
        if corpora:
            raise ValueError("the 'triton' backend reads no external corpus: use 'host' for one")

    def clear_memory(self) -> None:
        state, stream = self.state, self._streams.join()
        if self._preload is not None and not state.counters.any():
            return  # nothing has changed, and a large preload takes seconds
        for tensor in (
            state.memory,
            state.overflow,
            state.weights,
            state.head_counts,
            state.counters,
        ):
            tensor.zero_()
        self._insert_preload()
        self._streams.fork(stream)

    def export_memory(self) -> Learned:
        self._streams.join()
        state, sets = self.state, memory_sets(self._config.memory_mb)
        parts = state.memory[:sets], state.overflow[:sets], state.weights, state.head_counts
        memory, overflow, weights, head = (part.to("cpu", copy=True).numpy() for part in parts)
        counters = {name: int(state.counters[getattr(s, name.upper())]) for name in COUNTERS}
        return Learned(memory, overflow, weights, counters, head)

    def import_memory(self, learned: Learned) -> None:
        learned.check_size(memory_sets(self._config.memory_mb))
        stream = self._streams.join()
        self._load(learned)
        self._streams.fork(stream)

    def _load(self, learned: Learned) -> None:
        state = self.state
        parts = state.memory, state.overflow, state.weights, state.head_counts
        arrays: list[NDArray[Any]] = [*learned[:3], learned.head_counts]
        for tensor, array in zip(parts, arrays, strict=True):
            tensor[: len(array)] = torch.from_numpy(array)
        for name in COUNTERS:
            state.counters[getattr(s, name.upper())] = learned.counters[name]
        state.counters[s.SWEEP_TO] = learned.counters["tokens"]
        state.counters[s.THROWAWAY_TO] = learned.counters["throwaway_tokens"]

    def _step(
        self,
        batch: DeviceBatch,
        rows: int,
        token_cost: int,
        max_tokens: int,
        head: HeadDrafts | None,
    ) -> None:
        splits, chunks = _num_splits(batch.max_seq_len), -(-batch.max_uncommitted // m.CHUNK_TOKENS)
        graphs = self._graphs.get((self._padded(rows), self._padded_splits(splits), self.trees))
        if graphs and not self._is_warming_up:
            draft, learn = graphs
        else:
            draft = partial(self._launch_draft, rows, splits, self.trees)
            learn = partial(self._launch_learning, rows, min(chunks, self._snapshot_chunks))

        stream = self._streams.join()
        self._start_waiting(batch.req_indices_np)
        self._launch_stage(batch.req_indices, batch.num_sampled, rows, max_tokens, token_cost)
        self._launch_stage_head(head, rows)
        draft()
        if chunks <= self._snapshot_chunks:
            self._streams.fork(stream, learn if chunks else None)
            return
        # The chunks past the snapshot read the history, so the caller's next writes must wait.
        learn()
        self._launch_chunks(rows, range(self._snapshot_chunks, chunks))
        self._streams.fork(stream)

    def _start_waiting(self, req_indices: NDArray[Any]) -> None:
        if self._waiting:
            for req_index in self._waiting.keys() & req_indices.tolist():
                self._launch_start(req_index, *self._waiting.pop(req_index))

    def _padded(self, rows: int) -> int:
        return min(1 << max(rows - 1, 0).bit_length(), self._max_rows)

    def _padded_splits(self, splits: int) -> int:
        return min(_FEW_SPLITS if splits <= _FEW_SPLITS else s.SCAN_SPLITS, self._max_splits)

    def _launch_start(self, req_index: int, prompt_length: int, scope: str) -> None:
        seed = scope_seed(scope)
        # As two int32, because Triton recompiles for an integer that needs another type.
        low = (seed + (1 << 31)) % (1 << 32) - (1 << 31)
        start_kernel[(1,)](self.state, self._history, req_index, prompt_length, low, seed >> 32)

    def _launch_stage(
        self, req_indices: torch.Tensor, num_sampled: torch.Tensor, rows: int, *limits: int
    ) -> None:
        padded = self._padded(rows)
        inputs = self.state.batch, self._history.lengths, req_indices, num_sampled
        stage_kernel[(-(-padded // s.STAGE_BLOCK),)](*inputs, rows, padded, *limits)

    def _launch_stage_head(self, head: HeadDrafts | None, rows: int) -> None:
        state = self.state
        if not state.joint:
            return
        tokens, confidences, sampled, verified = head or HeadDrafts(self.drafts.tokens)
        # What is absent is passed as any tensor of its type, so that one kernel serves all.
        stage_head_kernel[(rows,)](
            *(
                state.batch,
                state.head_rows,
                state.requests,
                self._history,
                self._history.tokens.shape[1],
            ),
            *(tokens, *tokens.stride(), tokens.shape[1] if head else 0),
            self.drafts.confidences if confidences is None else confidences,
            *((-1, 0) if confidences is None else confidences.stride()),
            self.drafts.from_head if sampled is None else sampled.contiguous(),
            int(sampled is not None),
            self.drafts.lengths if verified is None else verified.contiguous(),
            int(verified is not None),
            *(state.vocab_size, state.max_draft_tokens),
            num_warps=1,
        )

    @property
    def _row_warps(self) -> int:
        """For a program that holds all of a request's verified rows in registers."""
        return 4 if self._config.max_draft_tokens < 64 else 8

    def _launch_take(self, requests: int, *rows: torch.Tensor) -> None:
        take_kernel[(requests,)](self.state, self._history, *rows)

    def _launch_base(self, rows: int) -> None:
        states = self.state, self._snapshots, self._history
        base_kernel[(m.BASE_VIEWS,)](*states, rows, num_warps=self._row_warps)

    def _launch_draft(self, rows: int, splits: int, trees: bool) -> None:
        grid = rows, splits + 1, 2 if self.state.joint else 1
        scan_kernel[grid](self.state, self._snapshots, self._history, num_warps=8)
        if self.state.recycles:
            states = self.state, self._snapshots, self._history
            rows_kernel[rows, s.NUM_VIEWS + 1](*states, num_warps=self._row_warps)
        if self._is_warming_up:
            self._launch_base(rows)
        match_kernel[(rows,)](self.state, self._history, splits)
        if trees:
            self._launch_growth(rows)
        else:
            grow_kernel[(rows,)](self.state, self._history, self.drafts, num_warps=1)

    def _launch_growth(self, rows: int) -> None:
        state, growth = self.state, self._growth
        assert growth is not None
        # With one lane, each round but the first scores a token that stays in the draft.
        rounds = min(m.ROUNDS, self._config.max_draft_tokens + 1)
        for first in range(0, rows, s.TREE_ROWS):
            trees = min(rows - first, s.TREE_ROWS)
            for index in range(rounds):
                grid = trees, growth.num_lanes.value if index else 1
                round_kernel[grid](state, growth, self._history, first, index, num_warps=1)
            tree_kernel[(trees,)](state, growth, self.drafts, first, rounds - 1)

    def _launch_learning(self, rows: int, chunks: int) -> None:
        learn_kernel[(rows,)](self.state, self._snapshots, num_warps=1)
        apply_kernel[(s.APPLY_PROGRAMS,)](self.state, num_warps=16)
        if self.state.joint:
            halve_kernel[(s.HALVE_PROGRAMS,)](self.state.head_counts)
        self._launch_chunks(rows, range(chunks))

    def _launch_chunks(self, rows: int, chunks: range) -> None:
        for chunk in chunks:
            probe_kernel[(rows,)](self.state, self._snapshots, self._history, chunk, num_warps=8)
            insert_kernel[(rows,)](self.state, chunk)
            decay_kernel[(-(-rows // _ROWS_PER_DECAY_PROGRAM),)](self.state)

    def _insert_preload(self) -> None:
        """The host fills the table, which is far quicker than a launch for every 32 tokens."""
        if self._preload is None:
            return
        from echodraft.drafting.host.backend import HostBackend

        filled = HostBackend(self._config, self._preload).state
        tables = filled.memory, filled.overflow, filled.weights
        self._load(Learned(*tables, dict.fromkeys(COUNTERS, 0), filled.head_counts))

    def _reallocate(self, history: TokenHistory, shared: dict[str, Any]) -> None:
        stream, old = self._streams.join(), self.state
        self._allocate(history, shared)
        recycled = ["verified_rows", "row_tables"] if old.recycles else []
        for name in "requests", "matches", "seen", "head_positions", *recycled:
            kept = getattr(old, name)
            getattr(self.state, name)[: len(kept)] = kept
        self._streams.fork(stream)

    def _allocate(self, history: TokenHistory, shared: dict[str, Any]) -> None:
        self._history = s.History(*history, history.tokens.stride(0))
        self._max_rows, max_model_len = history.tokens.shape
        self._max_splits = _num_splits(max_model_len)
        fields, self._snapshots, self.drafts = tensors.row_state(
            self._config, self._max_rows, bool(shared["recycles"]), self._device
        )
        self._growth = None
        if self._config.shape == "tree":
            self._growth = tensors.growth(self._config, self._max_rows, self._device)
        self.state = s.State(**shared | fields)
        self._streams.share(self._tensors())
        self._graphs = {}
        self._views: dict[int, DeviceDrafts] = {}  # of the drafts, by rows

    def _tensors(self) -> list[torch.Tensor]:
        fields = *self.state, *self._snapshots, *self.drafts, *(self._growth or ())
        return [field for field in fields if torch.is_tensor(field)]
