"""Verify with the sliding window that the Triton backend decodes with.

Its decode step reads as many keys as the KV pool's window, the query's own among them. Its verify
step reads as many as the layer's window before the query's own. For most models that is one more.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.attention.triton_backend import TritonAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import attention_backends
from torch import Tensor

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch(
    "sglang/triton-decode-window",
    "sglang.srt.layers.attention.triton_backend:TritonAttnBackend._layer_windows",
)


@hook(
    "sglang.srt.layers.attention.triton_backend.TritonAttnBackend.forward_extend",
    retired_by="decoding with the whole window",
    patch=PATCH,
)
def forward_extend(
    original: Callable[..., Tensor],
    backend: TritonAttnBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: RadixAttention,
    forward_batch: ForwardBatch,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The Triton backend verifies with a sliding window one key longer than it decodes with."""
    own = layer.sliding_window_size
    if (
        own in (None, -1)
        or not backend.window_lengths
        or not forward_batch.forward_mode.is_target_verify()
        or attention_backends()[1] != "triton"
    ):
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)
    [window] = backend.window_lengths.values()  # SGLang refuses several under speculation
    layer.sliding_window_size = window - 1
    try:
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)
    finally:
        layer.sliding_window_size = own
