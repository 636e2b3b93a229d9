"""Put our KDA verify kernel in the place of the vendor's, in SGLang's Ascend backend.

The backend activates both gates before it calls the kernel. For parallel gates, a verify step's
gates are marked as they enter it, and activating a marked gate only wraps it up for the kernel.
The rest of the backend's method runs as it is, and prefill, whose gates are not marked, does too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from echodraft.flags import read_flags
from echodraft.kernels.kda_verify import kda_target_verify
from echodraft.plugin.hooks import hook


@dataclass(frozen=True)
class _Deferred:
    """A gate that the kernel will activate. It is no tensor, so nothing else can use it."""

    raw: torch.Tensor
    lower_bound: float | None = None


class _Marked(torch.Tensor):
    """A raw gate of a verify step. torch keeps the class through views and copies."""

    def float(self) -> "_Marked":
        return self

    def sigmoid(self) -> _Deferred:  # type: ignore[override]
        return _Deferred(self.as_subclass(torch.Tensor))


@hook(
    "sglang.srt.hardware_backend.npu.attention.ascend_kda_backend"
    ".AscendKDAAttnBackend._forward_target_verify",
    flag="SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES",
    retired_by="precompute_raw_gates in the vendor's kernel, passed by the backend",
)
def mark_gates(
    original: Callable[..., torch.Tensor],
    backend: object,
    layer: object,
    forward_batch: object,
    mixed_qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
) -> torch.Tensor:
    """The Ascend KDA backend activates a verify step's gates in launches of their own."""
    marked = a.as_subclass(_Marked), b.as_subclass(_Marked)
    return original(backend, layer, forward_batch, mixed_qkv, *marked)


@hook(
    "sglang.srt.hardware_backend.npu.attention.ascend_kda_backend.fused_kda_gate",
    flag="SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES",
    retired_by="precompute_raw_gates in the vendor's kernel, passed by the backend",
)
def defer_forget_gate(
    original: Callable[..., torch.Tensor], gate: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor | _Deferred:
    """A verify step's forget gate must reach our kernel unactivated.

    `gate` is [..., heads * K].
    """
    if not isinstance(gate, _Marked):
        return original(gate, *args, **kwargs)
    return _Deferred(gate.as_subclass(torch.Tensor), kwargs["lower_bound"])


@hook(
    "sglang.srt.hardware_backend.npu.attention.ascend_kda_backend.kda_target_verify",
    flag="SGLANG_NPU_KDA_VERIFY_VALUE_BLOCK_SIZE",
    retired_by="value_block_size in the vendor's kernel, passed by the backend",
)
def verify(original: Callable[..., torch.Tensor], **call: Any) -> torch.Tensor:
    """The vendor's KDA verify kernel has no choice of V tile."""
    return kda_target_verify(**call, **_tile())


@hook(
    "sglang.srt.hardware_backend.npu.attention.ascend_kda_backend.kda_target_verify",
    flag="SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES",
    retired_by="precompute_raw_gates in the vendor's kernel, passed by the backend",
)
def verify_with_parallel_gates(
    original: Callable[..., torch.Tensor], *, a: object, b: object, **call: Any
) -> torch.Tensor:
    """The vendor's KDA verify kernel does not activate its gates in parallel.

    With both flags this hook is the outer one, and serves alone.
    """
    way_out = "Set SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES=0 to activate the gates separately."
    if not isinstance(a, _Deferred) or not isinstance(b, _Deferred):
        raise RuntimeError(f"SGLang activated a KDA gate in a way that is not hooked. {way_out}")
    call |= {"gates_are_preactivated": False, "lower_bound": a.lower_bound}
    by_head = a.raw.unflatten(-1, (-1, call["k"].shape[-1]))
    try:
        return kda_target_verify(**call, a=by_head, b=b.raw, precompute_raw_gates=True, **_tile())
    except ValueError as error:
        error.add_note(way_out)
        raise


@cache
def _tile() -> dict[str, Any]:
    size = read_flags().kda_value_block_size
    return {"value_block_size": size} if size else {}
