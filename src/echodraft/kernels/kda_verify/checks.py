"""Refuse a call that the kernel cannot serve. No check reads a tensor's values."""

import math
from numbers import Real
from typing import Any

import torch

VALUE_BLOCK_SIZES = (32, 64, 128)
MAX_PRECOMPUTED_STEPS = 16
MAX_KEY_SIZE = 256

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INDICES = (torch.int32, torch.int64)


def as_python(option: Any) -> Any:
    """The item of a numpy or torch scalar, which Triton would refuse or take for a pointer."""
    return option.item() if getattr(option, "ndim", None) == 0 else option


def check_options(
    steps: int, preactivated: bool, lower_bound: float | None, precompute: bool, value_block: int
) -> None:
    if not isinstance(steps, int) or steps < 1:
        raise ValueError(f"cache_steps must be a positive integer, got {steps!r}")
    if not isinstance(value_block, int) or value_block not in VALUE_BLOCK_SIZES:
        raise ValueError(f"value_block_size must be 32, 64 or 128, got {value_block!r}")
    if lower_bound is not None and preactivated:
        raise ValueError("lower_bound would be applied twice: preactivated gates already hold it")
    if lower_bound is not None and not (
        isinstance(lower_bound, Real) and -math.inf < lower_bound < 0
    ):
        raise ValueError(f"lower_bound must be negative and finite, got {lower_bound!r}")
    if precompute and preactivated:
        raise ValueError("precompute_raw_gates needs raw gates, but these are preactivated")
    if precompute and steps > MAX_PRECOMPUTED_STEPS:
        raise ValueError(
            f"precompute_raw_gates takes at most {MAX_PRECOMPUTED_STEPS} positions, "
            f"but cache_steps is {steps}"
        )


def check_tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, torch.Tensor):
            raise ValueError(f"{name} must be a tensor, got {type(argument).__name__}")


def check_tokens(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, a: torch.Tensor, b: torch.Tensor, steps: int
) -> None:
    _check("q", q, q.device, (1, "tokens", "Hq", "K"))
    _, tokens, _, key_size = q.shape
    _check("k", k, q.device, (1, tokens, "Hk", key_size))
    _check("v", v, q.device, (1, tokens, "Hv", "V"))
    heads = v.shape[2]
    _check("a", a, q.device, (tokens, "Ha", key_size))
    _check("b", b, q.device, (tokens, heads))
    if tokens % steps:
        raise ValueError(f"{tokens} tokens are not whole drafts of cache_steps={steps}")
    if not 1 <= key_size <= MAX_KEY_SIZE:
        raise ValueError(f"K must be from 1 to {MAX_KEY_SIZE}, got {key_size}")
    for name, shared in ("q", q.shape[2]), ("k", k.shape[2]), ("a", a.shape[1]):
        if not 1 <= shared <= heads or heads % shared:
            raise ValueError(f"the {shared} heads of {name} do not divide the {heads} of v")


def check_states(
    q: torch.Tensor,
    v: torch.Tensor,
    states: torch.Tensor,
    slots: torch.Tensor,
    snapshots: torch.Tensor,
    rows: torch.Tensor,
    steps: int,
) -> None:
    state = (*v.shape[2:], q.shape[3])
    for name, pool, leading in (
        ("initial_state_source", states, ("slots",)),
        ("intermediate_states_buffer", snapshots, ("rows", steps)),
    ):
        _check(name, pool, q.device, (*leading, *state))
        if 1 not in pool.stride()[-2:]:
            raise ValueError(f"{name} must be contiguous along K or V, got strides {pool.stride()}")
    batch = q.shape[1] // steps
    for name, indices in ("initial_state_indices", slots), ("intermediate_state_indices", rows):
        _check(name, indices, q.device, ("B",), _INDICES)
        if len(indices) < batch:
            raise ValueError(f"{name} has {len(indices)} entries for {batch} requests")


def flat_gate_parameters(
    a_log: torch.Tensor | None, dt_bias: torch.Tensor | None, a: torch.Tensor
) -> list[torch.Tensor | None]:
    """`A_log` as [Ha] and `dt_bias` as [Ha * K]. Models store them in several shapes."""
    _, heads, key_size = a.shape
    parameters: list[torch.Tensor | None] = []
    for name, tensor, size in ("A_log", a_log, heads), ("dt_bias", dt_bias, heads * key_size):
        if tensor is None:
            raise ValueError(f"raw gates need {name}")
        check_tensors(**{name: tensor})
        flat = tensor.contiguous().view(-1)
        _check(name, flat, a.device, (size,))
        parameters.append(flat)
    return parameters


def _check(
    name: str,
    tensor: torch.Tensor,
    device: torch.device,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...] = _FLOATS,
) -> None:
    """A name in `shape` stands for any size."""
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {device}")
