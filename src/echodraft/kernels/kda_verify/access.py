"""Loads and stores in the forms that Ascend compiles compactly and keeps in bounds.

There, a mask protects an address only if it cuts the tail off an evenly spaced range.
"""

import triton
import triton.language as tl


@triton.jit
def _offsets(lanes, size, stride: tl.constexpr):
    if stride != 1:
        # Ascend pads each element of a strided vector to 32 bytes, and of all that is computed from
        # it, which overflows the UB. Clamped lanes are gathered into a dense vector instead.
        lanes = tl.minimum(lanes, size - 1) * stride
    return lanes


@triton.jit
def load_vector(at, lanes, size, stride: tl.constexpr):
    """[lanes] as float32, with zeros from `size` on."""
    return tl.load(at + _offsets(lanes, size, stride), lanes < size, other=0.0).to(tl.float32)


@triton.jit
def load_matrix(at, rows, height, row_stride, lanes, width, stride: tl.constexpr):
    """[rows, lanes] as float32, with zeros outside `height` and `width`."""
    inside = (rows < height)[:, None] & (lanes < width)[None, :]
    if stride != 1:
        rows = tl.minimum(rows, height - 1)  # a gather reads its masked lanes too
    cells = rows[:, None] * row_stride + _offsets(lanes, width, stride)[None, :]
    return tl.load(at + cells, inside, other=0.0).to(tl.float32)


@triton.jit
def _store_matrix(matrix, at, rows, height, row_stride, lanes, width):
    inside = (rows < height)[:, None] & (lanes < width)[None, :]
    tl.store(at + rows[:, None] * row_stride + lanes[None, :], matrix, inside)


@triton.jit
def load_state(at, values, value_size, v_stride, keys, key_size, k_stride: tl.constexpr):
    """[values, keys], read along whichever of the two is contiguous."""
    if k_stride == 1:
        state = load_matrix(at, values, value_size, v_stride, keys, key_size, 1)
    else:
        state = tl.trans(load_matrix(at, keys, key_size, k_stride, values, value_size, 1))
    return state


@triton.jit
def store_state(state, at, values, value_size, v_stride, keys, key_size, k_stride: tl.constexpr):
    if k_stride == 1:
        _store_matrix(state, at, values, value_size, v_stride, keys, key_size)
    else:
        _store_matrix(tl.trans(state), at, keys, key_size, k_stride, values, value_size)
