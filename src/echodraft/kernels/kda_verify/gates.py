"""Activate the gates, and pick one position's out of those computed ahead."""

import triton
import triton.language as tl

# Ascend's Triton can slice a tensor on the chip. Releases after 3.2.0 moved those operations.
try:
    from triton.language.extra.cann import extension as slicing
except ImportError:
    slicing = tl
ON_ASCEND = hasattr(slicing, "extract_slice")


@triton.jit
def log_decay_of(x, rate, lower_bound):
    """The log of the share of the state that is kept, from the raw gate plus the bias."""
    if lower_bound is None:
        softplus = tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x)))
        gate = -rate * softplus
    else:
        gate = lower_bound * tl.sigmoid(rate * x)
    return gate


@triton.jit
def beta_of(x):
    """The sigmoid. Ascend would put off `tl.sigmoid`'s division until each element is taken."""
    return tl.exp(log_decay_of(-x, 1.0, None))


@triton.jit
def _slice_gates(decays, betas, step):
    row = slicing.extract_slice(decays, (step, 0), (1, decays.shape[1]), (1, 1))
    return row.reshape(decays.shape[1]), slicing.get_element(betas, (step,))


@triton.jit
def _select_gates(decays, betas, step):
    chosen = tl.arange(0, betas.shape[0]) == step
    decay = tl.sum(tl.where(chosen[:, None], decays, 0.0), 0)
    return decay, tl.sum(tl.where(chosen, betas, 0.0), 0)


# Takes [positions, K] and [positions] to [K] and a scalar. Ascend would select lane by lane.
gates_at = _slice_gates if ON_ASCEND else _select_gates
