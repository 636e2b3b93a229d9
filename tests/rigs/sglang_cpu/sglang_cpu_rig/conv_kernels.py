"""SGLang's CUDA kernels for a short convolution's prefill and decode.

Without them it falls back to Triton, which in the interpreter is too slow for a soak. A verify step
runs Triton either way.
"""

from itertools import pairwise

import torch
from sglang.srt.layers.attention.mamba import causal_conv1d


def _advance(x, state, weight, bias, silu):
    """In place, on one request: `x` is [channels, tokens] and `state` [channels, kernel - 1]."""
    window = torch.cat([state.to(x.dtype), x], dim=1)
    state.copy_(window[:, -state.shape[1] :])
    out = torch.nn.functional.conv1d(window, weight[:, None], bias, groups=len(x))
    x.copy_(torch.nn.functional.silu(out) if silu else out)


def prefill(x, weight, bias, states, starts, slots, resumes, silu, pad_slot):
    for index, (start, end) in enumerate(pairwise(starts.tolist())):
        if slots[index] != pad_slot:
            state = states[slots[index]]
            if not resumes[index]:
                state.zero_()
            _advance(x[:, start:end], state, weight, bias, silu)


def decode(x, states, weight, bias, silu, ring_positions, slots, pad_slot):
    assert ring_positions is None
    for tokens, slot in zip(x, slots.tolist(), strict=True):
        if slot != pad_slot:
            _advance(tokens, states[slot], weight, bias, silu)


causal_conv1d._HAS_CONV1D_KERNEL = True
causal_conv1d.causal_conv1d_fwd, causal_conv1d.causal_conv1d_update_kernel = prefill, decode
