"""What each of SGLang's attention backends can verify, read from their source."""

from dataclasses import dataclass
from typing import Literal

from sglang.srt.runtime_context import get_device, get_exec, get_spec


@dataclass(frozen=True, kw_only=True)
class AttentionBackend:
    """The defaults are safe for a backend of which nothing is known.

    Attributes:
        trees: Whether its verify attention follows a tree mask, and at which page sizes.
        full_mask: When it reads the mask that has a column for every token of the context.
        fixed_width: Why it can verify only the configured width, if that is so.
    """

    trees: Literal["never", "unpaged", "always"] = "never"
    full_mask: Literal["never", "for trees", "always"] = "always"
    fixed_width: str | None = None


_CAUSAL = AttentionBackend(full_mask="never")
_CASCADE = AttentionBackend(trees="unpaged", full_mask="for trees")
# On a CPU the mask has columns for the draft alone.
_CPU = AttentionBackend(trees="unpaged", full_mask="never")

ATTENTION_BACKENDS = {
    "flashinfer": AttentionBackend(trees="always"),
    "triton": AttentionBackend(trees="unpaged"),
    "fa3": _CASCADE,
    "intel_xpu": _CASCADE,
    "fa4": AttentionBackend(full_mask="for trees"),
    "aiter": AttentionBackend(),
    "wave": AttentionBackend(),
    "intel_amx": _CPU,
    "torch_native": _CPU,
    "trtllm_mha": _CAUSAL,
    "trtllm_mla": _CAUSAL,
    "cutedsl_mla": _CAUSAL,
    "flashmla": _CAUSAL,
    "dsa": _CAUSAL,
    "ascend": _CAUSAL,
    "dsv4": AttentionBackend(
        full_mask="never", fixed_width="the dsv4 KV pool lays out its rings for one width"
    ),
    "qsa": AttentionBackend(
        full_mask="never", fixed_width="the qsa KV pool lays out its verify rows for one width"
    ),
}


def verify_backend(
    prefill: str | None, decode: str | None, mode: str
) -> tuple[str, AttentionBackend]:
    """The name and abilities of the backend that `--speculative-attention-mode` verifies on."""
    name = str(decode if mode == "decode" else prefill)
    return name, ATTENTION_BACKENDS.get(name, AttentionBackend())


def reads_full_mask(backend: AttentionBackend) -> bool:
    """Whether anything in the current step reads the mask's columns for the context."""
    return get_device().device != "cpu" and bool(
        backend.full_mask == "always"
        or (backend.full_mask == "for trees" and get_spec().speculative_eagle_topk > 1)
        or get_exec().features.enable_watermark
        or get_exec().overlap.enable_two_batch_overlap
    )
