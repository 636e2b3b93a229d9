"""What the models of the stock drafters share: each running request's tokens."""

from array import array
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.draft import Draft
from echodraft.drafting.tokens import TokenIds, append_tokens

Ints = NDArray[np.int32]
END = -1  # between two texts


class StockDrafter:
    """A `DraftProvider` that always fills the draft. Like the engines', it ignores scopes."""

    def __init__(self, draft_tokens: int) -> None:
        self.draft_tokens = draft_tokens
        self._histories: dict[Hashable, array[int]] = {}

    def start(self, request_id: Hashable, prompt_ids: TokenIds, scope: str = "") -> None:
        self._histories[request_id] = array("i")
        append_tokens(self._histories[request_id], prompt_ids)

    def extend(self, request_id: Hashable, committed_ids: TokenIds) -> None:
        append_tokens(self._histories[request_id], committed_ids)

    def propose(self, request_ids: Iterable[Hashable]) -> list[Draft]:
        return [self.draft(request_id) for request_id in request_ids]

    def finish(self, request_id: Hashable) -> None:
        del self._histories[request_id]

    def history(self, request_id: Hashable) -> Ints:
        """A view, which must be gone before the next `extend`."""
        return np.frombuffer(self._histories[request_id], np.int32)

    def draft(self, request_id: Hashable) -> Draft:
        raise NotImplementedError
