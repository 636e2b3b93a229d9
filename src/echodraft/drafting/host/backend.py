"""The host backend: it owns each request's tokens and calls the compiled steps."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting import model as m
from echodraft.drafting.config import DraftConfig
from echodraft.drafting.draft import DraftBatch
from echodraft.drafting.host import state as layout
from echodraft.drafting.host.corpus import Corpus
from echodraft.drafting.host.grow import propose
from echodraft.drafting.host.settle import open_request, settle
from echodraft.drafting.host.state import PADDING, TOKEN_BYTES, State, aligned_copy, aligned_zeros
from echodraft.drafting.preload import Preload
from echodraft.drafting.prior import load_prior
from echodraft.drafting.tokens import TokenIds, append_tokens

_PADDING = array("i", [m.PADDING_TOKEN] * PADDING)


def _table_of(corpora: Sequence[Corpus]) -> NDArray[np.int64]:
    return np.array([corpus.descriptor for corpus in corpora], np.int64).reshape(-1, 3)


class HostBackend:
    """Drafts on the CPU. Request ids are checked here; other arguments are the caller's to check.

    Commits take effect together at the next `propose`, so the order of the calls to `extend`
    within a step does not matter.
    """

    def __init__(
        self,
        config: DraftConfig,
        preload: Preload | None = None,
        prior: NDArray[np.int16] | None = None,
    ) -> None:
        self._config = config
        self._preload = preload
        self._slots: dict[Hashable, int] = {}
        self._histories: dict[int, array[int]] = {}
        self._free_slots: list[int] = []
        self._extended: set[int] = set()
        # Finished requests whose last commit is still to be taken in.
        self._retired: list[int] = []
        self._retired_bytes = 0
        self._updates = np.empty(0, layout.UPDATE)
        self._corpora: tuple[Corpus, ...] = ()
        self._corpus_table = _table_of(self._corpora)

        rows = m.memory_rows(config.memory_mb)
        depth = config.max_draft_tokens
        self.state = State(
            requests=np.zeros(0, layout.REQUEST),
            continuations=np.zeros((0, depth, m.LANES), np.int32),
            slots=aligned_zeros((rows, m.WAYS), np.int64),
            overflow=aligned_zeros((rows,), np.int32),
            embeddings=aligned_zeros((m.NUM_FEATURES + 1, m.HIDDEN), np.int16),
            learned=aligned_zeros((m.NUM_WEIGHTS, 4), np.int32),
            touched=np.zeros(m.NUM_WEIGHTS + 1, np.int32),
            clocks=np.zeros(1, layout.CLOCKS),
            ballot=aligned_zeros((1,), layout.BALLOT),
            nodes=np.zeros((depth + 1) * (m.MAX_CANDIDATES + 1), layout.NODE),
            path=np.zeros(m.WINDOW + depth, np.int32),
            vocab_size=config.vocab_size,
            preloaded=preload is not None,
        )
        self.state.embeddings[:] = load_prior() if prior is None else prior
        self._compile()
        self._take_in_preload()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """In a copy, the addresses that compiled code follows still point into the original."""
        vars(self).update(fields)
        self.state = State._make(
            aligned_copy(part) if isinstance(part, np.ndarray) else part for part in self.state
        )
        self._updates = np.empty(0, layout.UPDATE)
        for slot in self._histories:
            self.state.requests["address"][slot], _ = self._locate(slot)
        self._corpus_table = _table_of(self._corpora)

    def _compile(self) -> None:
        """Run each compiled function on nothing, so that no request waits for the compiler."""
        self.start(self, [], "")
        self.finish(self)
        settle(self.state, np.empty((0, 3), np.int64), self._updates)
        self.propose([], 0, 1)

    def start(self, request_id: Hashable, prompt_ids: TokenIds, scope: str) -> None:
        if request_id in self._slots:
            raise ValueError(f"request id {request_id!r} is already in use")
        self._open(request_id, prompt_ids, m.scope_seed(scope))

    def _open(self, request_id: Hashable, prompt_ids: TokenIds, seed: int) -> None:
        history = _PADDING[:]
        append_tokens(history, prompt_ids)
        if not self._free_slots:
            self._add_slots()
        slot = self._slots[request_id] = self._free_slots.pop()
        self._histories[slot] = history
        open_request(self.state.requests, slot, *self._locate(slot), seed)

    def extend(self, request_id: Hashable, token_ids: TokenIds) -> None:
        slot = self._slot(request_id)
        append_tokens(self._histories[slot], token_ids)
        if len(token_ids):
            self._extended.add(slot)

    def finish(self, request_id: Hashable) -> None:
        slot = self._slot(request_id)
        del self._slots[request_id]
        if slot not in self._extended:
            self._release(slot)
            return
        self._retired.append(slot)
        self._retired_bytes += layout.request_bytes(len(self._histories[slot]) - PADDING)
        if self._retired_bytes > layout.MAX_RETIRED_BYTES:
            self._settle()

    def propose(
        self, request_ids: Iterable[Hashable], token_cost: float, max_tokens: int
    ) -> DraftBatch:
        slots = np.array([self._slot(request_id) for request_id in request_ids], np.int64)
        self._settle()
        lengths = np.empty(len(slots), np.int32)
        drafts = np.zeros((3, len(slots), max_tokens), np.int32)
        cost = round(token_cost * m.PROBABILITY_ONE)
        tree = self._config.shape == "tree"
        propose(self.state, slots, self._corpus_table, cost, tree, lengths, drafts)
        return DraftBatch(lengths, drafts[0], drafts[1], drafts[2] / m.PROBABILITY_ONE)

    def set_corpora(self, corpora: Sequence[Corpus]) -> None:
        """Draft from these corpora, and no others, from the next step on."""
        if tuple(corpora) != self._corpora:
            self._corpora = tuple(corpora)  # the table holds their addresses
            self._corpus_table = _table_of(corpora)

    def clear_memory(self) -> None:
        """Forget what requests taught, and start again from the preloaded text, if any."""
        self._settle()
        if not self.state.clocks["tokens"].any():
            return  # nothing was taught, and a large text takes seconds
        for learned in (
            self.state.slots,
            self.state.overflow,
            self.state.learned,
            self.state.clocks,
        ):
            learned.fill(0)
        self._take_in_preload()

    def _take_in_preload(self) -> None:
        """Remember the text as if it had been generated here. It then ages like any other."""
        if self._preload is None:
            return
        for context, output in self._preload.requests():
            self._open(self, context, m.PRELOAD_SEED)
            self.extend(self, output)
            self._settle()
            self.finish(self)
        self.state.clocks.fill(0)

    def _slot(self, request_id: Hashable) -> int:
        try:
            return self._slots[request_id]
        except KeyError:
            raise KeyError(f"unknown request id {request_id!r}") from None

    def _locate(self, slot: int) -> tuple[int, int]:
        """The address and the number of a request's tokens. Appending may move them."""
        address, length = self._histories[slot].buffer_info()
        return address + PADDING * TOKEN_BYTES, length - PADDING

    def _settle(self) -> None:
        if not self._extended:
            return
        changes = np.array([(slot, *self._locate(slot)) for slot in self._extended], np.int64)
        room = len(changes) * m.ROUND_TOKENS * m.NUM_ORDERS
        if len(self._updates) < room:
            self._updates = np.empty(room, layout.UPDATE)
        settle(self.state, changes, self._updates)
        self._extended.clear()
        while self._retired:
            self._release(self._retired.pop())
        self._retired_bytes = 0

    def _release(self, slot: int) -> None:
        del self._histories[slot]
        self._free_slots.append(slot)

    def _add_slots(self) -> None:
        old = self.state
        used = len(old.requests)
        capacity = used + max(used // 4, 8)
        self.state = old._replace(
            requests=np.zeros(capacity, layout.REQUEST),
            continuations=np.zeros((capacity, *old.continuations.shape[1:]), np.int32),
        )
        self.state.requests[:used] = old.requests
        self.state.continuations[:used] = old.continuations
        self._free_slots.extend(reversed(range(used, capacity)))
