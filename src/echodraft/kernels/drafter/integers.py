"""Integer operations that several kernels share."""

import triton
import triton.language as tl

from echodraft.kernels.drafter import model as m
from echodraft.kernels.drafter import state as s


@triton.jit
def mix(key, value):
    """Fold `value` into a 64-bit hash."""
    product = (key ^ value) * m.HASH_MULTIPLIER
    return product ^ (product >> 32 & 0xFFFFFFFF)


@triton.jit
def bit_length(value):
    """For values under 2**53, read from a float's exponent: libdevice is not on every backend."""
    exponent = value.to(tl.float64).to(tl.int64, bitcast=True) >> 52
    return tl.maximum(exponent - 1022, 0).to(tl.int32)


@triton.jit
def octave(value):
    return tl.minimum(bit_length(value), m.NUM_DISTANCES - 1)


@triton.jit
def bucket(state, value):
    return tl.load(state.constants + s.BUCKET_TABLE + tl.minimum(value, s.LAST_BUCKET))


@triton.jit
def seen_index(token):
    return (token ^ token >> m.SEEN_BITS) & (1 << m.SEEN_BITS) - 1


@triton.jit
def token_at(tokens, position):
    """A request's token, or the padding that stands before its first."""
    return tl.load(tokens + position, mask=position >= 0, other=m.PADDING_TOKEN)
