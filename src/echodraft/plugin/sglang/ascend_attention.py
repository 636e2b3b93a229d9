"""Make a verify step on Ascend attend to the keys that a plain decode step attends to.

SGLang's Ascend backend has one path for verify steps. For decode steps it picks one of several
operations, which differ in their window and in what else they apply. The reference is always the
operation that the same server would decode with if it did not speculate.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.cuda_graph_config import Backend as GraphBackend
from sglang.srt.runtime_context import get_disagg, get_exec

from echodraft.plugin.hooks import StartupError

logger = logging.getLogger("echodraft")

_NO_WINDOW = -1
# What the first and the second version of the fused attention call their list of KV lengths.
_KV_LENGTH_NAMES = "actual_seq_lengths_kv", "actual_seq_kvlen"


def init_backend(
    original: Callable[..., None], backend: Any, model_runner: Any, *args: Any, **kwargs: Any
) -> None:
    """Around `AscendAttnBackend.__init__`. Raises `StartupError` if verify cannot match decode."""
    original(backend, model_runner, *args, **kwargs)
    if not (backend.needs_cpu_seq_lens or backend.use_dsa or backend.use_quant_flash_attn):
        logger.warning(
            "echodraft ignores SGLANG_NPU_ATTN_BACKEND_NEEDS_CPU_SEQ_LENS=0: this model's verify "
            "attention takes its KV lengths from the host."
        )
        backend.needs_cpu_seq_lens = True
    verifies = not backend.is_draft_worker and get_disagg().disaggregation_mode != "prefill"
    if verifies and (obstacle := _obstacle(backend, model_runner)):
        raise StartupError(
            f"echodraft cannot give plain decoding's tokens on Ascend: {obstacle}, or serve this "
            "model without --speculative-algorithm."
        )


def _obstacle(backend: Any, model_runner: Any) -> str | None:
    """The cause and a way out, if decode steps apply something that the verify operation cannot."""
    model_config = model_runner.model_config
    if model_config.is_encoder_decoder:
        return "SGLang's verify step has no cross-attention there. Use another device"
    # Only the eager path's last resorts have the problems below, and sinks never reach them.
    if (
        backend.use_mla
        or backend.use_quant_flash_attn
        or backend.use_fia
        or model_config.has_attention_sinks
        or _decodes_on_the_graph_path(backend)
    ):
        return None
    layers = [each for each in model_runner.model.modules() if isinstance(each, RadixAttention)]
    if not backend.use_fa and any(layer.logit_cap for layer in layers):
        cause = (
            "SGLang caps this model's attention logits when it decodes, and not when it verifies"
        )
    elif not backend.use_fa and backend.use_alibi:
        cause = "SGLang adds this model's ALiBi bias when it decodes, and not when it verifies"
    elif backend.is_hybrid_swa:
        cause = "SGLang decodes this model's sliding-window layers from the full layers' pages"
    else:
        return None
    return (
        f"without decode graphs or with --enable-torch-compile, {cause}. Use decode graphs "
        "without that option, set ASCEND_USE_FIA=1"
    )


def _decodes_on_the_graph_path(backend: Any) -> bool:
    """Under `torch.compile` the backend captures its eager path."""
    has_graphs = get_exec().graph.cuda_graph_config.decode.backend != GraphBackend.DISABLED
    return has_graphs and not backend.enable_torch_compile


def _decode_window(backend: Any, window: int, has_sinks: bool) -> int:
    """How many keys before its own a decode step reads in a layer with this window."""
    if window == _NO_WINDOW or backend.use_mla or not (has_sinks or backend.is_hybrid_swa):
        return _NO_WINDOW  # the operations for these layers are given no window
    if backend.use_fia and (has_sinks or _decodes_on_the_graph_path(backend)):
        return window
    # The kernel for sinks and the eager path's own mask count the query's key in the window.
    return window - 1


def forward_extend(
    original: Callable[..., torch.Tensor],
    backend: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer: Any,
    forward_batch: Any,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """Around a layer's attention, to give a verify step the window and the sinks of decode."""
    if not forward_batch.forward_mode.is_target_verify():
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)
    has_sinks = kwargs.get("sinks") is not None
    window, uses_v2 = layer.sliding_window_size, backend.use_fias_v2_bsnd
    layer.sliding_window_size = _decode_window(backend, window, has_sinks)
    # Without a hybrid KV pool SGLang takes the first version, and passes it no sinks or window.
    backend.use_fias_v2_bsnd = uses_v2 or (has_sinks and not backend.use_mla)
    try:
        return original(backend, q, k, v, layer, forward_batch, *args, **kwargs)
    finally:
        layer.sliding_window_size, backend.use_fias_v2_bsnd = window, uses_v2


def replay_with_input_update(
    original: Callable[..., Any],
    graphs: Any,
    shape_key: Any,
    seq_lens: list[int] | None,
    attr_name: str | None = None,
    attr_type: Any = None,
    cpu_update_input: list[dict[str, Any]] | None = None,
) -> Any:
    """Around a graph's replay, to send the new KV lengths under the names of both versions.

    SGLang guesses one name from the model's architecture. `torch_npu` ignores a name that a
    captured operation does not have, so a wrong guess leaves it with the lengths of its capture.
    """
    updates = cpu_update_input or [{str(attr_name): seq_lens}]
    renamed = [
        {
            alias: value
            for name, value in update.items()
            for alias in (_KV_LENGTH_NAMES if name in _KV_LENGTH_NAMES else (name,))
        }
        for update in updates
    ]
    return original(graphs, shape_key, seq_lens, attr_name, attr_type, renamed)
