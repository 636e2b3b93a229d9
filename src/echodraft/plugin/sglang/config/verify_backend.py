"""Verify on an attention backend that computes what plain decoding does, or refuse to start."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sglang.srt.arg_groups.model_override_base import (
    ResolvingConfig,
    attention_backends_of,
    model_config_of,
    resolving_view,
)
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import attention_backends, get_disagg, get_platform
from sglang.srt.server_args import ServerArgs

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.config.facts import has_sliding_window, verifier_name, verify_backend

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner

logger = logging.getLogger("echodraft")

# These decode with a sliding window that is one key shorter than that of the other backends.
_SHORT_WINDOW = "triton", "aiter"


def settle_verify_backend(server_args: ServerArgs) -> None:
    """Call it while SGLang resolves its arguments, once the backends have been chosen."""
    config, model_config = resolving_view(server_args), model_config_of(server_args)
    if config.disaggregation_mode == "prefill":
        return
    backends = attention_backends_of(config)
    name, decoder = verify_backend(backends, config.speculative_attention_mode), backends[1]
    if name != decoder and decoder in _SHORT_WINDOW and has_sliding_window(model_config):
        logger.warning(
            "echodraft sets --speculative-attention-mode to decode, since %s decodes with another "
            "sliding window than %s would verify with.",
            *(decoder, name),
        )
        declare_resolution(server_args, "echodraft", speculative_attention_mode="decode")
        name = str(decoder)
    _refuse(name, _obstacles(config, name, model_config.attention_arch == AttentionArch.MLA))


def check_sliding_window(model_runner: "ModelRunner") -> None:
    """Call it once the backends exist. Only the loaded model shows each layer's window."""
    layers = (each for each in model_runner.model.modules() if isinstance(each, RadixAttention))
    windows = {layer.sliding_window_size for layer in layers} - {None, -1}
    if windows and get_disagg().disaggregation_mode != "prefill":
        name = verifier_name()
        _refuse(name, _window_obstacles(model_runner, name, windows))


def _refuse(name: str, obstacles: Iterator[str]) -> None:
    if obstacle := next(obstacles, None):
        raise StartupError(
            f"echodraft cannot verify drafts on {name}: {obstacle}, or serve this model without "
            "--speculative-algorithm."
        )


def _obstacles(config: ResolvingConfig, name: str, is_mla: bool) -> Iterator[str]:
    # On SM100, SGLang itself moves verify steps from flashinfer to trtllm_mha.
    reads_nvfp4 = name == "trtllm_mha" and get_platform().is_sm100
    is_nvfp4 = config.kv_cache_dtype == "nvfp4" and not is_mla
    if is_nvfp4 and name in ("flashinfer", "trtllm_mha") and not reads_nvfp4:
        yield (
            "a verify step can read an NVFP4 KV cache only with trtllm_mha on SM100, and here it "
            "would read stale or undecoded KV. Use another --kv-cache-dtype, such as fp8_e4m3"
        )
    if config.dcp_size > 1 and (name == "triton" or (name == "fa3" and is_mla)):
        yield (
            "that backend has no verify step under decode context parallelism. Drop --dcp-size, "
            "choose another attention backend"
        )


def _window_obstacles(model_runner: "ModelRunner", name: str, windows: set[int]) -> Iterator[str]:
    decoder = attention_backends()[1]
    # FlashInfer attends with the model's window, which for a few models is not that of its layers.
    other_window = "flashinfer" in (name, decoder) and windows != {model_runner.sliding_window_size}
    if name != decoder and (decoder in _SHORT_WINDOW or name == "aiter" or other_window):
        yield (
            f"{decoder} decodes with another sliding window, so the tokens would differ from "
            "plain decoding's. Set --speculative-attention-mode decode"
        )
    is_aiter_mha = name == "aiter" and not model_runner.use_mla_backend
    verifier: Any = model_runner.attn_backend.resolve(ForwardMode.TARGET_VERIFY)
    if is_aiter_mha and not verifier._use_unified_verify:
        yield (
            "only its unified attention verifies with the model's sliding window. Set "
            "SGLANG_USE_AITER_UNIFIED_ATTN=1 and leave SGLANG_AITER_UNIFIED_VERIFY unset"
        )
