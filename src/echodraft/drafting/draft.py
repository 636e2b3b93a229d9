"""What the drafter returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class Draft:
    """The tokens to verify for one request, likeliest first. Any prefix is a draft too.

    Attributes:
        tokens: The drafted ids.
        parents: For each token, the index of the one that it follows, earlier in the list.
            -1 stands for the last committed token.
        probabilities: For each token, the chance that it is reached and accepted.
    """

    tokens: list[int]
    parents: list[int]
    probabilities: list[float]


class DraftBatch(NamedTuple):
    """The drafts of a batch as arrays. Past a draft's length, a row holds zeros."""

    lengths: NDArray[np.int32]  # [requests]
    tokens: NDArray[np.int32]  # [requests, most tokens]
    parents: NDArray[np.int32]  # [requests, most tokens]
    probabilities: NDArray[np.float64]  # [requests, most tokens]

    def split(self) -> list[Draft]:
        """One `Draft` for each request."""
        rows = zip(*(field.tolist() for field in self), strict=True)
        return [Draft(t[:n], p[:n], q[:n]) for n, t, p, q in rows]
