"""The attention and state backends that may have other steps than stock speculation, and why.

The stock shape is every request at the configured width. Any other runs on a further instance of
the backend, over pools that were sized for the widest. A row allows a narrower width or ragged rows
only if a test drives the real backend so. A class that is not here gets the stock shape,
chains, and a mask as long as the context.
"""

from dataclasses import dataclass, replace
from typing import Literal

FullMask = Literal["never", "for trees", "always"]


@dataclass(frozen=True, kw_only=True)
class BackendRow:
    """The defaults are safe for a backend of which nothing is known.

    Attributes:
        why: What its widths rest on, as the end of a sentence about it.
        min_width: The narrowest width that it takes, or `None` for the configured one alone.
        mla: Whether that holds for MLA models too, for which a backend has other kernels.
        decodes: Whether a plain decode step may come between two verify steps, because they share
            nothing but KV that is stored alike at any width.
        ragged: Whether it takes packed chains, and who must know their lengths.
        dense: Whether it then pads each request's queries to the full width.
        fixed_by: Its attributes that, if true, allow only the configured width, each with why.
        uniform_by: Likewise, those that rule out ragged rows.
        workspace: The attribute with its kernels' workspace, if each instance allocates one.
        graph_scratch: Its buffers for graphs that grow with the context, and that each step fills
            anew. A step uses at most one of each group, so a group can be one piece of memory.
        scratch_bytes: What its graphs' buffers take for each row and token of the context.
        trees: Whether it follows a tree mask, and at which page sizes.
        two_pass_trees: Whether, once it is set up for trees, it attends to the context and to the
            draft in two calls and merges them, whatever the draft's shape.
        full_mask: When it reads the mask that has a column for every token of the context.
        verify_kernels: For a state backend that has a choice of them, the option that chooses.
    """

    why: str
    min_width: int | None = None
    mla: bool = False
    decodes: bool = False
    ragged: Literal["never", "host", "device"] = "never"
    dense: bool = False
    fixed_by: tuple[tuple[str, str], ...] = ()
    uniform_by: tuple[tuple[str, str], ...] = ()
    workspace: str = ""
    graph_scratch: tuple[tuple[str, ...], ...] = ()
    scratch_bytes: int = 0
    trees: Literal["never", "unpaged", "always"] = "never"
    two_pass_trees: bool = False
    full_mask: FullMask = "always"
    verify_kernels: Literal["linear_attn_verify_backend", "mamba_backend"] | None = None


def _rows(backend: BackendRow, *classes: str) -> dict[str, BackendRow]:
    return dict.fromkeys(classes, backend)


UNKNOWN = BackendRow(why="is not a backend that echodraft has checked at other widths")

_PER_STEP = "reads the width when it is made, and carries nothing from step to step"
UNTESTED = "has not been tested at a narrower width"
_ANY_WIDTH = BackendRow(why=_PER_STEP, min_width=1, decodes=True)
_CAUSAL = replace(_ANY_WIDTH, full_mask="never")
_CAUSAL_MLA = replace(_CAUSAL, mla=True)
_STOCK_OR_PLAIN = BackendRow(why=UNTESTED, decodes=True)
_CAUSAL_UNTESTED = BackendRow(why=UNTESTED, full_mask="never")
# On a CPU the mask has columns for the draft alone.
_CPU = replace(_CAUSAL, trees="unpaged")
_STOCK_FLASH = replace(_STOCK_OR_PLAIN, trees="unpaged", full_mask="for trees")
_PREFILL_AWARE = (("is_prefill_aware_swa", "keeps each request's prompt length from its prefill"),)
_ONE_WIDTH_KERNEL = "has a kernel for this model that is told one width"
_FUSED_KERNEL = f"has a fused verify kernel that {UNTESTED}"

_KV_INDICES, _CUSTOM_MASK = ("cuda_graph_kv_indices",), ("cuda_graph_custom_mask",)
_VERIFY_MASK = ("_verify_mask",)
# FlashAttention has page tables for every forward mode, and its graphs are of one mode.
_FLASH_MODES = (
    *("decode_cuda_graph_metadata", "draft_decode_metadata_topk_normal", "draft_extend_metadata"),
    *("target_verify_metadata", "target_verify_metadata_topk_normal"),
)
_FLASH_TABLES = (
    (
        *(f"{mode}.page_table" for mode in _FLASH_MODES),
        "decode_cuda_graph_metadata.page_table_draft_decode",
    ),
    tuple(f"{mode}.swa_page_table" for mode in _FLASH_MODES),
)

ATTENTION = {
    "FlashInferAttnBackend": replace(
        _ANY_WIDTH,
        trees="always",
        graph_scratch=(("cuda_graph_kv_indices.0",), ("cuda_graph_kv_indices.1",), _CUSTOM_MASK),
        scratch_bytes=5,
    ),
    "TritonAttnBackend": replace(
        _ANY_WIDTH,
        mla=True,
        trees="unpaged",
        graph_scratch=(_KV_INDICES, _VERIFY_MASK),
        scratch_bytes=9,
    ),
    "FlashAttentionBackend": replace(
        _ANY_WIDTH,
        mla=True,
        ragged="device",
        trees="unpaged",
        two_pass_trees=True,
        full_mask="for trees",
        fixed_by=_PREFILL_AWARE,
        graph_scratch=(*_FLASH_TABLES, _VERIFY_MASK),
    ),
    "AiterAttnBackend": replace(
        _ANY_WIDTH,
        workspace="workspace_buffer",
        graph_scratch=(
            _KV_INDICES,
            _CUSTOM_MASK,
            ("cuda_graph_page_table",),
            ("cuda_graph_swa_page_table",),
        ),
        scratch_bytes=1,
    ),
    "FlashInferMLAAttnBackend": replace(
        _ANY_WIDTH, mla=True, ragged="device", graph_scratch=(_KV_INDICES,)
    ),
    "TRTLLMHAAttnBackend": replace(
        _CAUSAL, ragged="device", uniform_by=(("is_xqa_impl", "takes no ragged rows on this GPU"),)
    ),
    **_rows(
        replace(_CAUSAL_MLA, ragged="device", dense=True), "TRTLLMMLABackend", "CuteDslMLABackend"
    ),
    "FlashMLABackend": _CAUSAL_MLA,
    "AscendAttnBackend": replace(
        _CAUSAL,
        ragged="host",
        uniform_by=(
            ("use_paged_mtp", _ONE_WIDTH_KERNEL),
            ("use_quant_flash_attn", _ONE_WIDTH_KERNEL),
        ),
    ),
    "IntelAMXAttnBackend": _CPU,
    "TorchNativeAttnBackend": replace(_CPU, ragged="device"),  # if it is given a kernel for it
    "XPUAttentionBackend": _STOCK_FLASH,
    **_rows(
        replace(_STOCK_FLASH, fixed_by=_PREFILL_AWARE),
        *("MusaFlashAttentionBackend", "SailFlashAttentionBackend"),
    ),
    "WaveAttnBackend": _STOCK_OR_PLAIN,
    "SailFlashMLABackend": replace(_STOCK_OR_PLAIN, full_mask="never"),
    "CuteDslMLAPrefillBackend": _CAUSAL_UNTESTED,
    **_rows(
        BackendRow(
            why="has an indexer whose kernels and pool depend on the width", full_mask="never"
        ),
        *("DeepseekSparseAttnBackend", "SailDeepseekSparseAttnBackend", "AscendDSAAttnBackend"),
        "Ernie5_5MlaAttnBackend",
    ),
    **_rows(
        BackendRow(why="has a KV pool whose rings are laid out for one width", full_mask="never"),
        *("DeepseekV4AttnBackend", "DeepseekV4TrtllmAttnBackend", "DeepseekV4MegaAttnBackend"),
        *("DeepseekV4HipRadixBackend", "DeepseekV4AscendAttnBackend", "Ernie5_5AttnBackend"),
    ),
    "QwenSparseAttnBackend": BackendRow(
        why="has a KV pool whose verify rows are laid out for one width", full_mask="never"
    ),
}


_BY_STRIDES = "finds each token's snapshot by the buffer's strides"
_LINEAR = BackendRow(why=_BY_STRIDES, min_width=1, verify_kernels="linear_attn_verify_backend")

STATE = {
    "ShortConvAttnBackend": BackendRow(why=_BY_STRIDES, min_width=1),
    "Mamba2AttnBackend": BackendRow(why=_BY_STRIDES, min_width=1, verify_kernels="mamba_backend"),
    "GDNAttnBackend": _LINEAR,
    "KDAAttnBackend": replace(
        _LINEAR,
        ragged="device",
        fixed_by=(
            ("_fused_chain_verify_fn", _FUSED_KERNEL),
            ("_hip_chain_verify_fn", _FUSED_KERNEL),
        ),
    ),
    "LightningAttentionBackend": BackendRow(
        why="takes a step of one token for a plain one, and leaves no snapshot to commit",
        min_width=2,
    ),
    # These keep the stock width. With a row, the attention layers decide which mask is built.
    "GDPAttnBackend": BackendRow(why="takes the step's width for the pitch of its snapshots"),
    "InklingShortConvAttnBackend": BackendRow(why=UNTESTED),
    "InklingShortConvHybridAttnBackend": BackendRow(why=UNTESTED),
    **_rows(
        BackendRow(why="takes the width from its snapshot buffers", full_mask="never"),
        *("AscendGDNAttnBackend", "AscendKDAAttnBackend", "AscendMamba2AttnBackend"),
        *("AscendMambaAttnBackendBase", "AscendHybridLinearAttnBackend"),
    ),
}

# The one choice of `--linear-attn-verify-backend` and of `--mamba-backend` that takes any width.
# FlashInfer's kernels take the width from a snapshot buffer, and CuTe DSL's are compiled for one.
ANY_WIDTH_KERNEL = "triton"

# These only route each layer or forward mode to the backends in the named attributes.
WRAPPERS = {
    "HybridAttnBackend": ("prefill_backend", "decode_backend"),
    "HybridLinearAttnBackend": ("full_attn_backend", "linear_attn_backend"),
    "ShortConvHybridAttnBackend": ("full_attn_backend", "linear_attn_backend"),
}

# By the names in `--attention-backend`, which are all that is known before the model loads.
NAMES = {
    "aiter": ATTENTION["AiterAttnBackend"],
    "ascend": ATTENTION["AscendAttnBackend"],
    "cutedsl_mla": ATTENTION["CuteDslMLABackend"],
    "dsa": ATTENTION["DeepseekSparseAttnBackend"],
    "dsv4": ATTENTION["DeepseekV4AttnBackend"],
    "ernie55": ATTENTION["Ernie5_5AttnBackend"],
    "fa3": ATTENTION["FlashAttentionBackend"],
    # The same class, but its two passes for a tree abort on the pages that FA4 needs.
    "fa4": replace(ATTENTION["FlashAttentionBackend"], trees="never"),
    "flashinfer": ATTENTION["FlashInferAttnBackend"],
    "flashmla": ATTENTION["FlashMLABackend"],
    "intel_amx": ATTENTION["IntelAMXAttnBackend"],
    "intel_xpu": ATTENTION["XPUAttentionBackend"],
    "qsa": ATTENTION["QwenSparseAttnBackend"],
    "torch_native": ATTENTION["TorchNativeAttnBackend"],
    "triton": ATTENTION["TritonAttnBackend"],
    "trtllm_mha": ATTENTION["TRTLLMHAAttnBackend"],
    "trtllm_mla": ATTENTION["TRTLLMMLABackend"],
    "wave": ATTENTION["WaveAttnBackend"],
}
# Those that plan a step from the lengths on the device, so that no step need wait for the last.
DEVICE_LENGTHS = frozenset(
    ("fa3", "fa4", "triton", "trtllm_mha", "trtllm_mla", "cutedsl_mla", "flashmla", "dsa")
)


def row_by_name(name: str, is_mla: bool = False) -> BackendRow:
    if is_mla and name == "flashinfer":
        return ATTENTION["FlashInferMLAAttnBackend"]
    return NAMES.get(name, UNKNOWN)


def shipped_name(cls: type) -> str:
    """A class's bare name only if SGLang defines that very class. A subclass may do anything."""
    is_shipped = cls.__module__.startswith("sglang.")
    return cls.__name__ if is_shipped else f"{cls.__module__}.{cls.__name__}"


def row_of(backend: object) -> BackendRow:
    name = shipped_name(type(backend))
    return ATTENTION.get(name) or STATE.get(name, UNKNOWN)


def parts_of(backend: object) -> list[object]:
    """The backends that do a backend's work: itself, or those that it wraps."""
    attributes = WRAPPERS.get(shipped_name(type(backend)))
    if attributes is None:
        return [backend]
    return [part for name in attributes for part in parts_of(getattr(backend, name))]
