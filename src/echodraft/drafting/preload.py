"""Text that a drafter's memory starts with, and that every scope may draft from."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.model import ORDERS
from echodraft.drafting.tokens import TokenIds, as_int32

Tokens = NDArray[np.int32]


class Preload(NamedTuple):
    """Outputs, oldest first, each preceded by the last tokens of its prompt."""

    tokens: Tokens  # [tokens]
    lengths: NDArray[np.int32]  # [outputs, 2]: of the prompt's end, and of the output

    @classmethod
    def of(cls, requests: Iterable[tuple[TokenIds, TokenIds]], max_tokens: int) -> "Preload":
        """The latest of these prompts and outputs that fit into `max_tokens` output tokens."""
        kept: deque[tuple[Tokens, Tokens]] = deque()
        size = 0
        for prompt, output in requests:
            # A copy, or the whole prompt would stay alive.
            kept.append((as_int32(prompt[-max(ORDERS) :]).copy(), as_int32(output[:max_tokens])))
            size += len(kept[-1][1])
            while size > max_tokens:
                size -= len(kept.popleft()[1])
        parts = [part for pair in kept for part in pair]
        lengths = np.array([len(part) for part in parts], np.int32).reshape(-1, 2)
        return cls(np.concatenate([np.empty(0, np.int32), *parts]), lengths)

    @property
    def output_tokens(self) -> int:
        return int(self.lengths[:, 1].sum())

    def requests(self) -> Iterator[tuple[Tokens, Tokens]]:
        start = 0
        for context, output in self.lengths.tolist():
            middle = start + context
            yield self.tokens[start:middle], self.tokens[middle : middle + output]
            start = middle + output
