"""The rule for a batch of deterministic drafts, chains or trees, with no wait for the device.

For such a draft, accepting x with probability p(x), and else drawing from the rest of p, is the
same as drawing from p and accepting x if it came up. In that form the drawn token does not depend
on what was drafted, and siblings in a tree need no special case.
"""

from typing import NamedTuple

import torch

NO_NODE = -1


class Accepted(NamedTuple):
    """Each request emits the draws at the nodes of its path."""

    path: torch.Tensor  # [requests, width]: the root and the accepted nodes, then NO_NODE
    accept_lens: torch.Tensor  # [requests]: the length of the path


def draw(probs: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """One token from each row of `probs`, [..., vocabulary], which need not sum to 1.

    `noise` has the same shape and is exponentially distributed. Unlike a search in the running
    sum, this race picks the same token when rounding moves the probabilities a little, as it does
    from one verify width to another.
    """
    return (probs / noise.clamp_min(torch.finfo(noise.dtype).tiny)).argmax(dim=-1)


def accept(tokens: torch.Tensor, parents: torch.Tensor, draws: torch.Tensor) -> Accepted:
    """Follow each tree for as long as it holds the token that the target drew.

    All three are [requests, width]. Node 0 is the last committed token. A parent comes before its
    children, and the root and any padding have NO_NODE. `draws` is what the target drew to follow
    each node.
    """
    width = tokens.shape[1]
    nodes = torch.arange(width, device=tokens.device)
    ancestors = parents.clamp_min(0)
    accepted = (parents != NO_NODE) & (tokens == draws.gather(1, ancestors))
    # Of siblings with the same token only the first counts. Taking the one that goes on longer
    # would give the draft a second chance, and bias the output towards it.
    twins = (parents[:, :, None] == parents[:, None]) & accepted[:, None] & (nodes < nodes[:, None])
    accepted = (accepted & ~twins.any(dim=2)) | (nodes == 0)
    for _ in range((width - 1).bit_length()):
        accepted = accepted & accepted.gather(1, ancestors)
        ancestors = ancestors.gather(1, ancestors)

    # Rejected nodes are all written to a spare column.
    column = torch.where(accepted, accepted.cumsum(dim=1) - 1, width)
    path = column.new_full((len(tokens), width + 1), NO_NODE).scatter_(
        1, column, nodes.expand_as(column)
    )
    return Accepted(path[:, :width], accepted.sum(dim=1))


def parents_from_links(first_child: torch.Tensor, next_sibling: torch.Tensor) -> torch.Tensor:
    """Each node's parent. All are [requests, width], with NO_NODE for none."""
    width = first_child.shape[1]
    nodes = torch.arange(width, device=first_child.device).expand_as(first_child)

    def pointing_at_each(links: torch.Tensor) -> torch.Tensor:
        sources = links.new_full((len(links), width + 1), NO_NODE)
        return sources.scatter_(1, torch.where(links == NO_NODE, width, links), nodes)[:, :width]

    previous = pointing_at_each(next_sibling)
    eldest = torch.where(previous == NO_NODE, nodes, previous)
    for _ in range((width - 1).bit_length()):
        eldest = eldest.gather(1, eldest)
    return pointing_at_each(first_child).gather(1, eldest)
