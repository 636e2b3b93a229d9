"""A fixed body of text that every request may draft from."""

import numpy as np

from echodraft.drafting.host.corpus_search import fill_context_keys
from echodraft.drafting.host.state import NO_TOKEN, PADDING
from echodraft.drafting.tokens import TokenIds, as_int32


class Corpus:
    """Tokens with an index, at 8 bytes a token. A negative id ends a document.

    Building one touches no drafter and mostly runs without the GIL, so it may happen on a thread.
    """

    def __init__(self, token_ids: TokenIds) -> None:
        ids = as_int32(token_ids)
        self._tokens = np.full(PADDING + len(ids) + 1, NO_TOKEN, np.int32)
        text = self._tokens[PADDING:-1]
        np.maximum(ids, NO_TOKEN, out=text)
        positions = np.flatnonzero(text != NO_TOKEN).astype(np.int32)
        keys = np.empty(len(positions), np.int64)
        fill_context_keys(text.ctypes.data, positions, keys)
        self._order = positions[np.argsort(keys, kind="stable")]

    @property
    def descriptor(self) -> tuple[int, int, int]:
        """What compiled code sees. It is not stored, because a copy has other addresses."""
        return self._tokens[PADDING:].ctypes.data, self._order.ctypes.data, len(self._order)

    def __len__(self) -> int:
        return len(self._tokens) - PADDING - 1
