"""Recent text in a ring buffer of fixed size, which is a power of two.

An index into the ring may go stale. That does no harm, since every match is checked on the tokens.
"""

from echodraft.drafting.host.simd import mix
from echodraft.jit.compile import helper
from echodraft.tools.replay.stock.base import Ints


@helper
def bucket(tokens: Ints, end: int, order: int, buckets: int) -> int:
    """Hash the `order` tokens before `end`."""
    key = order
    for position in range(end - order, end):
        key = mix(key, tokens[position])
    return key >> 20 & buckets - 1


@helper
def match_length(ring: Ints, position: int, tokens: Ints, end: int, limit: int) -> int:
    """How many tokens before `position` equal those before `end`, up to `limit`."""
    length = 0
    while (
        length < limit and ring[position - 1 - length & len(ring) - 1] == tokens[end - 1 - length]
    ):
        length += 1
    return length
