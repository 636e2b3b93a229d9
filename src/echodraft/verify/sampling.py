"""The distribution that a request samples from."""

import torch


def truncate(
    probs: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor, min_ps: torch.Tensor, keep: int
) -> torch.Tensor:
    """Zero what top-k, top-p and min-p remove, each judged on the whole distribution.

    `probs` is [rows, vocabulary], the limits are [rows], and no top-k exceeds `keep`.
    """
    if keep < probs.shape[-1]:
        ranked, tokens = probs.topk(keep, dim=-1)
    else:
        ranked, tokens = probs.sort(dim=-1, descending=True)
    ranks = torch.arange(ranked.shape[-1], device=probs.device)
    removed = (
        (ranks >= top_ks[:, None])
        | (ranked.cumsum(dim=-1) - ranked > top_ps[:, None])
        | (ranked < ranked[:, :1] * min_ps[:, None])
    )
    return torch.zeros_like(probs).scatter_(-1, tokens, ranked.masked_fill_(removed, 0))
