"""The rules for backends whose shape depends on how they were set up."""

from collections.abc import Callable
from dataclasses import dataclass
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
    "vllm.models.qwen3_5.xpu.model.Qwen3_5GatedDeltaNetAttention",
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


@dataclass(frozen=True)
class PrefillsByHostLengths:
    """The rule for a backend, such as MLA, whose prefill path trusts the host's context lengths.

    Under async scheduling those lengths count rejected drafts. A backend that sends every draft to
    its prefill path would then attend to stale KV at any shape, stock's too.

    Attributes:
        decode_path: What its decode path takes, or `None` if drafts cannot count on that path.
    """

    decode_path: Support | None

    def __call__(self, builder: Any) -> Support:
        if self.decode_path is None:
            return Support(Shape.FIXED, "verifies drafts as prefills")
        if self._verifies_as_prefills(builder):
            return Support(Shape.UNIFORM, "verifies drafts as prefills")
        return self.decode_path

    def check_scheduling(self, builder: Any) -> None:
        """Raises `StartupError` if the builder would verify drafts against stale KV."""
        config = builder.vllm_config
        has_drafts = config.uniform_decode_query_len > 1  # a prefill instance may verify none
        is_async = config.scheduler_config.async_scheduling
        if has_drafts and is_async and self._verifies_as_prefills(builder):
            raise StartupError(
                f"vLLM's {type(builder).__name__} verifies drafts as prefills, by context lengths "
                "that async scheduling overstates, so speculation would change the output. "
                "Pass --no-async-scheduling, or choose another --attention-backend."
            )

    def _verifies_as_prefills(self, builder: Any) -> bool:
        # Some decode kernels take one token a request. Context parallelism holds more to that.
        return self.decode_path is None or builder.reorder_batch_threshold == 1
