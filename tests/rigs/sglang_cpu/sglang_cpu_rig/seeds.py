"""The hash in SGLang's seeded sampler, which on a CPU is an operation of `sgl_kernel`.

Any server that is sent a seed needs this, with speculation or without.
"""

import numpy as np
import torch

torch.compiler.set_stance("force_eager")  # or the sampler spends a minute in a C++ compiler


def _rotate(words, bits):
    return words << bits | words >> 32 - bits


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def murmur_hash32(
    seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor
) -> torch.Tensor:
    """32-bit MurmurHash3 of (seed, position, column), as [rows, columns]."""
    seed = seeds.numpy()[:, None]
    state = np.zeros((1, 1), np.uint32)
    for word in seed, seed >> 32, positions.numpy()[:, None], columns.numpy()[None]:
        state = state ^ _rotate(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotate(state, 13) * 5 + 0xE6546B64
    state ^= 16  # the key's length in bytes
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor
    return torch.from_numpy(state)
