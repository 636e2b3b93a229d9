"""The rules for backends whose shape depends on how they were set up."""

from collections.abc import Callable
from typing import Any, NamedTuple

from echodraft.plugin.hooks import StartupError
from echodraft.policy.shape import Shape


class Support(NamedTuple):
    shape: Shape
    reason: str


Rule = Callable[[Any], Support]  # of a metadata builder

ANY_WIDTHS = Support(Shape.RAGGED, "takes requests of any widths")
ONE_WIDTH = Support(Shape.UNIFORM, "takes requests of unequal widths for prefills")

# A state builder only passes on what was accepted. Each layer applies that with its own kernels.
STATE_LAYERS = {
    "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention",
    "vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention",
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention",
    "vllm.model_executor.layers.mamba.mamba_mixer2.MambaMixer2",
    "vllm.model_executor.layers.mamba.short_conv.ShortConv",
    "vllm.model_executor.models.bailing_moe_v3.BailingMoeV3KimiDeltaAttention",
    "vllm.models.kimi_k3.amd.kda.KimiK3DeltaAttention",
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention",
}


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def flashinfer(builder: Any) -> Support:
    """XQA takes ragged rows, and trtllm-gen does only under adaptive verification."""
    if builder.use_xqa or builder.use_trtllm_gen_varlen_decode:
        return ANY_WIDTHS
    if builder.use_trtllm_decode_attention:
        return ONE_WIDTH
    waits = "and under any speculation waits for the device in each step"
    return Support(Shape.UNIFORM, f"{ONE_WIDTH.reason}, {waits}")


def sparse_indexer(builder: Any) -> Support:
    """It takes ragged rows wherever it makes a row of each token."""
    return ANY_WIDTHS if builder.use_flattening or builder.supports_varlen else ONE_WIDTH


def recurrent_state(builder: Any) -> Support:
    """The rule for Mamba-2, short convolutions, GDN and KDA."""
    layers = builder.vllm_config.compilation_config.static_forward_context
    for layer in (layers[name] for name in builder.layer_names):
        if qualified_name(type(layer)) not in STATE_LAYERS:
            reason = f"serves {type(layer).__name__}, which is not checked at other widths"
            return Support(Shape.FIXED, reason)
        if builder.device.type == "xpu" and getattr(layer, "gdn_xpu_backend", "triton") != "triton":
            return Support(Shape.FIXED, "runs a SYCL kernel that is not checked at other widths")
    return ANY_WIDTHS


def mla(support: Support) -> Rule:
    """MLA's prefill path trusts the host's lengths, so drafts must keep to its decode path."""

    def rule(builder: Any) -> Support:
        # Some decode kernels take one token a request. Context parallelism holds more to that.
        if builder.reorder_batch_threshold == 1:
            return verifies_as_prefill(builder)._replace(shape=Shape.UNIFORM)
        return support

    return rule


def verifies_as_prefill(builder: Any) -> Support:
    """The rule for a backend that sends every draft to a path that trusts the host's lengths.

    Under async scheduling those lengths count rejected drafts, so the request would attend to
    stale KV at any shape, stock's too.
    """
    if builder.vllm_config.scheduler_config.async_scheduling:
        raise StartupError(
            f"vLLM's {type(builder).__name__} verifies drafts as prefills, by context lengths "
            "that async scheduling overstates, so speculation would change the output. "
            "Pass --no-async-scheduling, or choose another --attention-backend."
        )
    return Support(Shape.FIXED, "verifies drafts as prefills")
