"""Read trees back from their masks on the host, for devices that have no kernel for it."""

import numpy as np
import torch

from echodraft.drafting.layout import link_nodes, parents_of


def reconstruct_indices_from_tree_mask(
    tree_mask: torch.Tensor,
    verified_seq_len: torch.Tensor,
    positions: torch.Tensor,
    retrieve_index: torch.Tensor,
    retrieve_next_token: torch.Tensor,
    retrieve_next_sibling: torch.Tensor,
    batch_size: int,
    draft_token_num: int,
) -> None:
    """The contract of `sgl_kernel`'s operation, with one copy to the host and one back.

    `tree_mask` holds [batch_size, draft_token_num, draft_token_num] flags: node j is an ancestor
    of node i. `verified_seq_len` is [batch_size]. The other four tensors each hold
    [batch_size, draft_token_num] values, flat or not, and are written in place.
    """
    if batch_size == 0:
        return
    shape = (batch_size, draft_token_num)
    mask = tree_mask.reshape(*shape, draft_token_num).cpu().numpy().astype(np.bool_, copy=False)
    table = np.empty((5, *shape), np.int64)
    # The lengths stay on the device, so the host computes depths.
    link_nodes(parents_of(mask), np.zeros(batch_size, np.int64), table)
    depths, *links = torch.from_numpy(table[1:]).to(positions.device, non_blocking=True)
    outputs = (positions, retrieve_index, retrieve_next_token, retrieve_next_sibling)
    for output, values in zip(outputs, (depths + verified_seq_len[:, None], *links), strict=True):
        output.copy_(values.view(output.shape))


def compile_reconstruction() -> None:
    """Run the compiled part once, so that no request waits for the compiler."""
    parents = parents_of(np.ones((1, 1, 1), np.bool_))
    link_nodes(parents, np.zeros(1, np.int64), np.empty((5, 1, 1), np.int64))
