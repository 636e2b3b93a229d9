"""Find a verify step's KV slots on Ascend in plain torch."""

import torch

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch(
    "sglang/npu-cache-locs",
    "sglang.kernels.ops.speculative.cache_locs",
    adds="max(draft_token_num, 16)",
)


@hook(
    "sglang.kernels.ops.speculative.cache_locs.assign_extend_cache_locs_func",
    flag="ECHODRAFT_NPU",
    retired_by="allocating that output at 16 slots a request",
    patch=PATCH,
)
def gather_cache_locs(
    _original: object,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    draft_token_num: int,
    **_: object,
) -> torch.Tensor:
    """The vendor's cache_loc_update reads and writes 16 slots a request, whatever its output holds.

    The slots are [requests * width] of int32.
    """
    columns = start_offset[:, None] + torch.arange(draft_token_num, device=start_offset.device)
    cells = req_pool_indices[:, None] * req_to_token.shape[1] + columns
    return req_to_token.view(-1).index_select(0, cells.view(-1))
