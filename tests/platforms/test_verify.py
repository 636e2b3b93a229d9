"""Our two steps of a verify pass, against the models of the vendor's operations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sgl_kernel_npu.operators.mem_cache import cache_loc_update
from sgl_kernel_npu.operators.speculative import verify_tree_greedy

from echodraft.platforms.ascend.verify import verify_chains_greedy
from echodraft.plugin.sglang.fixes.npu_cache_locs import gather_cache_locs

shapes = {"size": st.integers(1, 5), "width": st.integers(1, 16), "seed": st.integers(0, 99)}


@given(**shapes)
def test_the_slots_are_the_vendors(size, width, seed):
    torch.manual_seed(seed)
    table = torch.randperm(8 * 40, dtype=torch.int32).view(8, 40)
    rows, starts = torch.randperm(8)[:size], torch.randint(40 - 16, (size,))
    theirs = torch.empty(size * 16, dtype=torch.int32)
    cache_loc_update(rows, table, starts, starts + width, theirs)
    ours = gather_cache_locs(None, rows, table, starts, draft_token_num=width)
    torch.testing.assert_close(ours, theirs[: size * width], rtol=0, atol=0)


def test_the_rig_refuses_an_output_that_the_vendors_kernel_would_overrun():
    table, one = torch.zeros(2, 40, dtype=torch.int32), torch.ones(1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="an output of 16 entries a request"):
        cache_loc_update(one, table, one, one + 12, torch.empty(12, dtype=torch.int32))


@given(**shapes)
def test_the_accepted_path_is_the_vendors(size, width, seed):
    torch.manual_seed(seed)
    candidates, wanted = (torch.rand(2, size, width) < 0.1).long()
    index = torch.arange(size * width).view(size, width)

    def outputs():
        predicts, counts = (torch.zeros(n, dtype=torch.int32) for n in (size * width, size))
        path = torch.full((size, width), -1, dtype=torch.int32)
        return {"predicts": predicts, "accept_index": path, "accept_token_num": counts}

    theirs, given = outputs(), {"candidates": candidates, "target_predict": wanted}
    verify_tree_greedy(**theirs, **given, retrive_index=index)
    predicts, path, counts = verify_chains_greedy(None, **outputs(), **given, retrieve_index=index)
    assert torch.equal(path, theirs["accept_index"])
    assert torch.equal(counts, theirs["accept_token_num"])
    assert torch.equal(predicts[path[path >= 0]], theirs["predicts"][path[path >= 0]])
