"""Sort a corpus's positions by the tokens before them, and look a context up in that order.

Compiled code sees a corpus as three integers: the address of its first token, the address of its
sorted positions, and the number of those.
"""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.host.simd import load_token, mix
from echodraft.drafting.host.state import TOKEN_BYTES
from echodraft.jit.compile import entry_point, helper

MATCHES_PER_CORPUS = 12
# The sort key gives these bits to the last token, the one before it, and so on.
_KEY_BITS = np.array([16, 10, 7, 5, 4, 3, 3, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1])


@helper
def _context_key(end: int) -> int:
    """A key for the tokens before an address. Contexts that end alike get keys that begin alike."""
    key = state = 0
    for back in range(len(_KEY_BITS)):
        state = mix(state, load_token(end - (back + 1) * TOKEN_BYTES) + 1)
        key = key << _KEY_BITS[back] | state >> 24 & (1 << _KEY_BITS[back]) - 1
    return key


@entry_point
def fill_context_keys(address: int, positions: NDArray[np.int32], keys: NDArray[np.int64]) -> None:
    """Compute the sort key of each of `positions` in the tokens at `address`."""
    for index in range(len(positions)):
        keys[index] = _context_key(address + positions[index] * TOKEN_BYTES)


@helper
def corpus_position(corpus: NDArray[np.int64], entry: int) -> int:
    """The address of the token at one entry of the sorted order."""
    return corpus[0] + load_token(corpus[1] + entry * TOKEN_BYTES) * TOKEN_BYTES


@helper
def search_corpus(corpus: NDArray[np.int64], end: int) -> int:
    """The first of the MATCHES_PER_CORPUS entries that sort nearest to the context before `end`."""
    key = _context_key(end)
    low, high = 0, corpus[2]
    while low < high:
        middle = (low + high) >> 1
        if _context_key(corpus_position(corpus, middle)) < key:
            low = middle + 1
        else:
            high = middle
    return max(low - MATCHES_PER_CORPUS // 3, 0)
