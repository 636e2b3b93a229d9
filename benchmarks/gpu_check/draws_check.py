"""The sampling kernel draws what SGLang's seeded sampler does, here restated with a sort."""

import itertools
from functools import partial

import numpy as np
import torch

from echodraft.verify.device_draws import NO_TOP_K, Parameters, draw_rows

# Temperature, top-k, top-p and min-p.
SETTINGS = (
    (1.0, 1, 1.0, 0.0),
    (1.3, NO_TOP_K, 1.0, 0.0),
    (0.6, 20, 0.95, 0.0),
    (1.0, 1000, 1.0, 0.0),
    (1.0, NO_TOP_K, 0.8, 0.0),
    (1.5, NO_TOP_K, 1.0, 0.05),
    (0.9, 30, 0.7, 0.01),
)


def plan(options):
    vocabularies, rows = ([300], 7) if options.toy else ([151_936, 50_257], 112)
    # With a spread of 1 thousands of tokens are likely, and with one of 6 only a few.
    cases = [
        ({"vocab_size": size, "spread": spread}, partial(check, rows, size, spread, options.device))
        for size, spread in itertools.product(vocabularies, [3] if options.toy else [1, 3, 6])
    ]
    return {"rows": rows}, cases


def make_step(rows, vocab_size, spread, seed=0):
    """The arguments of `draw_rows`. The logits have as many ties as a bfloat16 model's."""
    rng = torch.Generator().manual_seed(seed)
    logits = (spread * torch.randn(rows, vocab_size, generator=rng)).bfloat16().float()
    temperatures, top_ks, top_ps, min_ps = map(torch.tensor, zip(*SETTINGS, strict=True))
    seeds = torch.randint(-(2**62), 2**62, [len(SETTINGS)], generator=rng)
    parameters = Parameters(temperatures, top_ks.int(), top_ps, min_ps, seeds)
    positions = torch.randint(1 << 20, [rows], generator=rng)
    return logits, parameters, torch.arange(rows) % len(SETTINGS), positions


def check(rows, vocab_size, spread, device):
    logits, parameters, *places = step = make_step(rows, vocab_size, spread)
    on_device = Parameters(*(each.to(device) for each in parameters))
    tokens = draw_rows(logits.to(device), on_device, *(each.to(device) for each in places))
    assert tokens.tolist() == by_sorting(*step), "the draws differ from the reference's"
    if device != "cpu":  # SGLang's sampler does not ask for a stable sort, but the kernel needs one
        orders = [logits.to(device).sort(descending=True, stable=each)[1] for each in (False, True)]
        assert torch.equal(*orders), "torch does not rank tied tokens by their ids here"
    return {"not_the_likeliest": int((tokens.cpu() != logits.argmax(1)).sum())}


def by_sorting(logits, parameters, requests, positions):
    """On the host, in float64."""
    tokens = []
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        temperature, top_k, top_p, min_p, seed = (each[request].item() for each in parameters)
        probs, columns = (row.double() / temperature).softmax(0), torch.arange(len(row))
        order = columns
        if (top_k, top_p, min_p) != (NO_TOP_K, 1, 0):
            probs, order = probs.sort(descending=True, stable=True)
            probs *= (columns < top_k) & (probs.cumsum(0) - probs <= top_p)
            probs *= probs >= probs[0] * min_p
        uniform = torch.from_numpy(murmur3(seed, seed >> 32, position, columns) / (2**32 - 1))
        tokens.append(int(order[(probs / (-uniform.log()).clamp(min=2**-32)).argmax()]))
    return tokens


def murmur3(*words):
    """The 32-bit hash of these words, of which each may be an array."""
    state = np.zeros(1, np.uint32)
    for word in words:
        mixed = np.atleast_1d(np.asarray(word)).astype(np.uint32) * np.uint32(0xCC9E2D51)
        state = state ^ (mixed << 15 | mixed >> 17) * np.uint32(0x1B873593)
        state = (state << 13 | state >> 19) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(4 * len(words))
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * np.uint32(factor)
    return state
