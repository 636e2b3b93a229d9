"""The operation with which stock NGRAM reads a tree back from its mask."""

import torch


def reconstruct_indices_from_tree_mask(
    tree_mask, seq_lens, positions, index, next_token, next_sibling, batch_size, width
):
    index.copy_(torch.arange(batch_size * width).view(batch_size, width))
    next_token.fill_(-1)
    next_sibling.fill_(-1)
    ancestors = tree_mask.view(batch_size, width, width).tril(-1)
    positions.copy_((seq_lens[:, None] + ancestors.sum(-1)).view(-1))
    parents = (ancestors * torch.arange(1, width + 1)).amax(-1) - 1
    for request, row in enumerate(parents.tolist()):
        youngest = {}
        for node, parent in enumerate(row):
            if parent in youngest:
                next_sibling[request, youngest[parent]] = node
            elif parent >= 0:
                next_token[request, parent] = node
            if parent >= 0:
                youngest[parent] = node
