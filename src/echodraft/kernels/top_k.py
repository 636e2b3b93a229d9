"""Each row's likeliest tokens, in one pass over the logits.

The pass keeps only the largest logit of each block. A row's TOP_K largest logits lie in its TOP_K
best blocks, so a second kernel reads those few again.
"""

import triton
import triton.language as tl

from echodraft.drafting import model as m

BLOCK = tl.constexpr(256)  # logits
BLOCKS_PER_PROGRAM = tl.constexpr(32)
_NONE = tl.constexpr(-(1 << 63))


@triton.jit
def _load(logits, token, vocab_size):
    """What is no number is as unlikely as can be."""
    values = tl.load(logits + token, mask=token < vocab_size, other=float("-inf")).to(tl.float32)
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ bits >> 31 & 0x7FFFFFFF


@triton.jit
def _largest(values, indices):
    """The TOP_K largest values and their indices, largest first. Ties go to the lower index."""
    keys = _ordered(values.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | 0x7FFFFFFF - indices
    rank = tl.arange(0, m.TOP_K)
    found = tl.zeros(rank.shape, tl.int64)
    for each in tl.static_range(tl.constexpr(m.TOP_K)):
        best = tl.max(keys)
        found, keys = tl.where(rank == each, best, found), tl.where(keys == best, _NONE, keys)
    largest = _ordered((found >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return largest, 0x7FFFFFFF - found.to(tl.int32)


@triton.jit
def block_maxima_kernel(maxima, logits, stride, vocab_size: tl.constexpr):
    """Grid [rows, programs]: `maxima` is [rows, programs * BLOCKS_PER_PROGRAM]."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCKS_PER_PROGRAM + tl.arange(0, BLOCKS_PER_PROGRAM)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = _load(logits + row * stride, token, vocab_size)
    tl.store(maxima + row * tl.num_programs(1) * BLOCKS_PER_PROGRAM + block, tl.max(values, 1))


@triton.jit(do_not_specialize_on_alignment=["top", "temperatures", "owners"])
def top_k_kernel(
    top,
    maxima,
    logits,
    stride,
    temperatures,
    owners,
    vocab_size: tl.constexpr,
    blocks: tl.constexpr,
):
    """Grid [rows]: pack each row as `drafting/recycling/top_k.py` does."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, triton.next_power_of_2(blocks))
    own = tl.load(maxima + row * blocks + block, mask=block < blocks, other=float("-inf"))
    _, best = _largest(own, block)
    token = best[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values, tokens = _largest(_load(logits + row * stride, token, vocab_size), token)

    temperature = tl.load(temperatures + tl.load(owners + row)).to(tl.float32)
    first = tl.max(values)
    is_sound = tl.abs(first) < float("inf")
    below = tl.where(is_sound, values, 0.0) - tl.where(is_sound, first, 0.0)
    odds = tl.exp(below / tl.where(temperature > 0, temperature, 1.0))
    shares = tl.where(is_sound, tl.div_rn(odds, tl.sum(odds)) * m.MAX_SHARE, 0.0).to(tl.int32)
    tl.store(top + row * m.TOP_K + tl.arange(0, m.TOP_K), shares << m.TOKEN_BITS | tokens)
