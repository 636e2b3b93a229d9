"""The host fallback, against SGLang's own Triton kernel under the interpreter."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from echodraft.drafting.layout import longest_branches
from echodraft.platforms.ascend.tree import reconstruct_indices_from_tree_mask
from echodraft.plugin.sglang.fixes.npu_ngram import import_tree_reconstruction


@pytest.fixture(scope="module")
def engine():
    import_tree_reconstruction()
    return sys.modules["sglang.kernels.ops.speculative.reconstruct_tree"]


def mask_of(parents):
    mask = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask


def forests(width):
    """A node may also have no parent."""
    return st.lists(
        st.tuples(*(st.integers(-1, i - 1) for i in range(width))), min_size=1, max_size=4
    )


def test_sglangs_module_imports_without_sgl_kernel(engine):
    assert engine.reconstruct_indices_from_tree_mask is reconstruct_indices_from_tree_mask
    with pytest.raises(ModuleNotFoundError):
        import sgl_kernel.speculative  # noqa: F401


@given(trees=st.integers(1, 20).flatmap(forests), dtype=st.sampled_from([torch.int32, torch.int64]))
def test_it_writes_what_the_kernel_writes_and_no_more(engine, trees, dtype):
    size, width = len(trees), len(trees[0])
    mask = torch.from_numpy(np.array([mask_of(parents) for parents in trees])).view(-1)
    seq_lens = torch.arange(size, dtype=dtype) * 1000 + 3
    results = []
    for function in (
        engine.reconstruct_indices_from_tree_mask_triton,
        engine.reconstruct_indices_from_tree_mask_func,
    ):
        buffers = torch.full((4, size + 1, width), -99)
        positions, *links = buffers[:, :size]
        function(mask, seq_lens, positions.view(-1), *links, size, width)
        results.append(buffers)
    assert torch.equal(*results)


def test_an_empty_batch():
    untouched = torch.full((4, 3), -99)
    reconstruct_indices_from_tree_mask(torch.empty(0), torch.empty(0), *untouched, 0, 3)
    assert (untouched == -99).all()


def test_a_stock_tree_is_reduced_to_its_longest_branch():
    masks = np.array([mask_of([-1, 0, 0, 2, 1, 3]), mask_of([-1, 0, 0, 0, 0, 0])])
    tokens = np.arange(12).reshape(2, 6)
    assert longest_branches(tokens, masks, pad=99).tolist() == [
        [0, 2, 3, 5, 99, 99],
        [6, 7, 99, 99, 99, 99],
    ]
