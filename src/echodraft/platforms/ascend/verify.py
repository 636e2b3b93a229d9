"""Two steps of a verify pass in plain torch, where the vendor's operations do harm.

`cache_loc_update` reads and writes 16 entries a request, whatever its output holds. The greedy
verifier is a Triton kernel that is compiled for each width, while a request waits.
"""

import torch


def gather_cache_locs(
    _original: object,
    req_pool_indices: torch.Tensor,
    req_to_token: torch.Tensor,
    start_offset: torch.Tensor,
    draft_token_num: int,
    **_: object,
) -> torch.Tensor:
    """In the place of `assign_extend_cache_locs_func`: the KV slots, [requests * width] int32."""
    columns = start_offset[:, None] + torch.arange(draft_token_num, device=start_offset.device)
    cells = req_pool_indices[:, None] * req_to_token.shape[1] + columns
    return req_to_token.view(-1).index_select(0, cells.view(-1))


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
    """In the place of `verify_tree_greedy_func`. Like the vendor's, it reads each row as a chain.

    `predicts` is [requests * width] and `accept_token_num` is [requests]. The rest are
    [requests, width]. The first three are written in place, and returned.
    """
    misses = (candidates[:, 1:] != target_predict[:, :-1]).to(torch.int32)
    on_path = torch.nn.functional.pad(misses, (1, 0)).cumsum(dim=1) == 0
    predicts.copy_(target_predict.reshape(-1))
    accept_index.copy_(retrieve_index.masked_fill(~on_path, -1))
    accept_token_num.copy_(on_path.sum(dim=1) - 1)
    return predicts, accept_index, accept_token_num
