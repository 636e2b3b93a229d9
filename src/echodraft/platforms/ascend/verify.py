"""Accept greedy chains on Ascend in plain torch."""

import torch

from echodraft.plugin.hooks import hook


@hook(
    "sglang.kernels.ops.speculative.spec_tree.verify_tree_greedy_func",
    flag="ECHODRAFT_NPU",
    retired_by="a vendor kernel that takes the width at run time",
)
def verify_chains_greedy(
    _original: object,
    predicts: torch.Tensor,
    accept_index: torch.Tensor,
    accept_token_num: torch.Tensor,
    candidates: torch.Tensor,
    retrieve_index: torch.Tensor,
    target_predict: torch.Tensor,
    **_links: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The vendor's greedy verifier is compiled for each width, while a request waits.

    Like the vendor's, this reads each row as a chain. `predicts` is [requests * width] and
    `accept_token_num` is [requests]. The rest are [requests, width]. The first three are written in
    place, and returned.
    """
    misses = (candidates[:, 1:] != target_predict[:, :-1]).to(torch.int32)
    on_path = torch.nn.functional.pad(misses, (1, 0)).cumsum(dim=1) == 0
    predicts.copy_(target_predict.reshape(-1))
    accept_index.copy_(retrieve_index.masked_fill(~on_path, -1))
    accept_token_num.copy_(on_path.sum(dim=1) - 1)
    return predicts, accept_index, accept_token_num
