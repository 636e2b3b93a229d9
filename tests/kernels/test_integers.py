"""The kernels' shortcuts through floats and packed integers are exact over their whole range."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.drafting.device.tensors import pack_prior
from echodraft.drafting.prior import load_prior
from echodraft.kernels.drafter.integers import bit_count, bucket, octave
from echodraft.kernels.drafter.votes import _share

SIZE = 1024


@triton.jit
def _kernel(values, results, size: tl.constexpr):
    index = tl.arange(0, size)
    value = tl.load(values + index)
    tl.store(results + index, bucket(value))
    tl.store(results + size + index, octave(value))
    tl.store(results + 2 * size + index, bit_count((-value).to(tl.uint32)))
    tl.store(results + 3 * size + index, _share(index % 32, index // 32))


def test_buckets_octaves_bit_counts_and_shares():
    edges = [(1 << bits) + offset for bits in range(1, 31) for offset in (-1, 0, 1)]
    values = [*edges, *range(SIZE - len(edges))]
    device = "cpu" if triton.knobs.runtime.interpret else "cuda"
    results = torch.zeros((4, SIZE), dtype=torch.int32, device=device)
    _kernel[(1,)](results.new_tensor(values), results, SIZE)
    assert results.tolist() == [
        [m.BUCKETS[min(value, len(m.BUCKETS) - 1)] for value in values],
        [min(value.bit_length(), m.NUM_DISTANCES - 1) for value in values],
        [(-value % (1 << 32)).bit_count() for value in values],
        [part * (m.NUM_SHARES - 1) // max(whole, 1) for whole in range(32) for part in range(32)],
    ]


def test_a_prior_whose_sums_could_overflow_is_refused():
    with pytest.raises(RuntimeError, match="could overflow"):
        pack_prior(np.full_like(load_prior(), -700))
