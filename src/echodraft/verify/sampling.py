"""The distribution that a request samples from, and the noise that it draws with."""

import torch

_LOW_BITS = 0xFFFFFFFF


def truncate(
    probs: torch.Tensor, top_ks: torch.Tensor, top_ps: torch.Tensor, min_ps: torch.Tensor, keep: int
) -> torch.Tensor:
    """Zero what top-k, top-p and min-p remove, each judged on the whole distribution.

    `probs` is [requests, rows, vocabulary], the limits are [requests], and no top-k exceeds `keep`.
    """
    if keep < probs.shape[-1]:
        ranked, tokens = probs.topk(keep, dim=-1)
    else:
        ranked, tokens = probs.sort(dim=-1, descending=True)
    ranks = torch.arange(ranked.shape[-1], device=probs.device)
    removed = (
        (ranks >= top_ks.view(-1, 1, 1))
        | (ranked.cumsum(dim=-1) - ranked > top_ps.view(-1, 1, 1))
        | (ranked < ranked[..., :1] * min_ps.view(-1, 1, 1))
    )
    return torch.zeros_like(probs).scatter_(-1, tokens, ranked.masked_fill_(removed, 0))


def seeded_noise(seeds: torch.Tensor, positions: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Exponential noise, [requests, rows, vocabulary], that depends on nothing but its keys.

    Those are the request's seed, [requests], the row's position in the text, [requests, rows], and
    the token. Nodes at one depth share their noise, which is safe because only one is reached.
    """
    seeds, positions = seeds.view(-1, 1, 1), positions[..., None]
    low, high = seeds & _LOW_BITS, seeds >> 32 & _LOW_BITS
    first = _scramble(_scramble(_scramble(positions + 1) ^ low) ^ high)
    second = _scramble(_scramble(_scramble(positions ^ _LOW_BITS) ^ high) ^ low)
    bits = _scramble(_scramble(torch.arange(vocab_size, device=seeds.device) ^ first) ^ second)
    # Small values win the race, so they are the ones that need float32's fine steps.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def _scramble(bits: torch.Tensor) -> torch.Tensor:
    """A bijection of 32-bit values, held in int64. The factors are small enough not to overflow."""
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _LOW_BITS
    bits = (bits ^ bits >> 15) * 0x735A2D97 & _LOW_BITS
    return bits ^ bits >> 15
