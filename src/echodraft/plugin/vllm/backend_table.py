"""Every metadata builder that vLLM ships, with the step shape that it takes.

The keys are names, since most of these modules load only with a vendor's libraries. A row is for
that very class: a subclass may change anything, so it inherits no shape. It does inherit the
refusal of async scheduling in a `PrefillsByHostLengths` row.
"""

from echodraft.plugin.vllm.backend_rules import (
    ANY_WIDTHS,
    ONE_WIDTH,
    PrefillsByHostLengths,
    Rule,
    Support,
    flashinfer,
    recurrent_state,
    sparse_indexer,
)
from echodraft.policy.shape import Shape

_V1 = "vllm.v1.attention.backends"
_LAYERS = "vllm.model_executor.layers"
_MODELS = "vllm.models"


def _fixed(reason: str) -> Support:
    return Support(Shape.FIXED, reason)


_GROUPS: list[tuple[Support | Rule, list[str]]] = [
    # Their kernels read each request's width and length on the device.
    (
        ANY_WIDTHS,
        [
            f"{_V1}.flash_attn.FlashAttentionMetadataBuilder",
            f"{_V1}.triton_attn.TritonAttentionMetadataBuilder",
            f"{_V1}.triton_attn_diffkv.TritonAttentionDiffKVMetadataBuilder",
            f"{_V1}.flex_attention.FlexAttentionMetadataBuilder",
            f"{_V1}.cpu_attn.CPUAttentionMetadataBuilder",
            f"{_V1}.rocm_attn.RocmAttentionMetadataBuilder",
            f"{_V1}.rocm_aiter_unified_attn.RocmAiterUnifiedAttentionMetadataBuilder",
            f"{_V1}.rocm_segmented_attn.RocmSegmentedAttentionMetadataBuilder",
            f"{_V1}.rocm_aiter_fa.AiterFlashAttentionMetadataBuilder",
            f"{_V1}.xpu_attn.XpuAttentionMetadataBuilder",
        ],
    ),
    (flashinfer, [f"{_V1}.flashinfer.FlashInferMetadataBuilder"]),
    (ONE_WIDTH, [f"{_V1}.rocm_rdna_attn.RocmRdnaMetadataBuilder"]),
    (
        PrefillsByHostLengths(ANY_WIDTHS),
        [
            f"{_V1}.mla.flashattn_mla.FlashAttnMLAMetadataBuilder",
            f"{_V1}.mla.flashinfer_mla.FlashInferMLAMetadataBuilder",
            f"{_V1}.mla.flashattn_mla_sparse.FlashAttnMLASparseMetadataBuilder",
            f"{_V1}.mla.flashattn_mla_sparse.FlashAttnMLASparseFA4MetadataBuilder",
            f"{_V1}.mla.flashinfer_mla_sparse.FlashInferMLASparseMetadataBuilder",
            f"{_V1}.mla.flashinfer_mla_sparse.FlashInferMLASparseTRTLLMMetadataBuilder",
            f"{_V1}.mla.flashinfer_mla_sparse.FlashInferMLASparseSM120MetadataBuilder",
            f"{_V1}.mla.flashinfer_mla_sparse_sm90.FlashInferMLASparseSM90Builder",
            f"{_V1}.mla.rocm_aiter_mla_sparse.ROCMAiterMLASparseMetadataBuilder",
        ],
    ),
    (
        PrefillsByHostLengths(ONE_WIDTH),
        [
            f"{_V1}.mla.triton_mla.TritonMLAMetadataBuilder",
            f"{_V1}.mla.flashmla.FlashMLAMetadataBuilder",
            f"{_V1}.mla.rocm_aiter_mla.AiterMLAMetadataBuilder",
            f"{_V1}.mla.tokenspeed_mla.TokenspeedMLAMetadataBuilder",
            f"{_V1}.mla.flashmla_sparse.FlashMLASparseMetadataBuilder",
            f"{_LAYERS}.attention.mla_attention.MLACommonMetadataBuilder",
            f"{_V1}.mla.cutlass_mla.CutlassMLAMetadataBuilder",
            f"{_V1}.mla.amx_mla.AMXMLAMetadataBuilder",
            f"{_V1}.mla.flashattn_mla.XPUFlashAttnMLAMetadataBuilder",
        ],
    ),
    (sparse_indexer, [f"{_V1}.mla.indexer.DeepseekV32IndexerMetadataBuilder"]),
    (
        recurrent_state,
        [
            f"{_V1}.mamba2_attn.Mamba2AttentionMetadataBuilder",
            f"{_V1}.short_conv_attn.ShortConvAttentionMetadataBuilder",
            f"{_V1}.gdn_attn.GDNAttentionMetadataBuilder",
            f"{_MODELS}.kimi_k3.nvidia.kda_metadata.KimiK3KDAMetadataBuilder",
            f"{_MODELS}.kimi_k3.amd.kda_metadata.KimiK3ROCmKDAMetadataBuilder",
        ],
    ),
    (
        PrefillsByHostLengths(None),
        [
            f"{_V1}.turboquant_attn.TurboQuantMetadataBuilder",
            f"{_V1}.ultraquant_attn.UltraQuantMetadataBuilder",
            f"{_LAYERS}.dash_attention.DASHAttentionMetadataBuilder",
        ],
    ),
    (
        _fixed("plans its kernels ahead, for the full width"),
        [f"{_V1}.b12x.B12xPagedMetadataBuilder"],
    ),
    (
        _fixed("keeps no state for a rejected draft to return to"),
        [f"{_V1}.linear_attn.LinearAttentionMetadataBuilder"],
    ),
    (
        _fixed("has kernels that are not checked at other widths"),
        [
            f"{_V1}.linear_attn.BailingLinearAttentionMetadataBuilder",
            f"{_V1}.hpc_attn.HpcAttnMetadataBuilder",
            f"{_V1}.rocm_octave_attn.RocmOctaveMetadataBuilder",
            f"{_V1}.rocm_octave_rdna4_attn.RocmOctaveRdna4MetadataBuilder",
            f"{_V1}.mla.xpu_mla_sparse.XPUMLASparseMetadataBuilder",
        ],
    ),
    (
        _fixed("serves a draft model, not a target"),
        [
            f"{_V1}.flashinfer_ts.FlashInferTSMetadataBuilder",
            "vllm.model_executor.models.extract_hidden_states.CacheOnlyAttentionMetadataBuilder",
        ],
    ),
    (
        _fixed("is only a base for other backends"),
        [
            f"{_V1}.mamba_attn.BaseMambaAttentionMetadataBuilder",
            f"{_LAYERS}.attention.sparse_mla_attention.SparseMLACommonMetadataBuilder",
        ],
    ),
    (
        _fixed("serves an encoder"),
        [
            f"{_LAYERS}.attention.cross_attention.CrossAttentionBuilder",
            f"{_LAYERS}.attention.encoder_only_attention.EncoderOnlyAttentionBuilder",
            "vllm.model_executor.models.whisper_causal.WhisperCausalAttentionWithBlockPoolingBuilder",
        ],
    ),
    # DeepSeek-V4 and V4.1, GLM-5.3-Flash, HY-V4-Flash, Qwen4Exp, Step-5.
    (
        _fixed("is part of an attention over pooled tokens, which is not checked at other widths"),
        [
            f"{_MODELS}.deepseek_v4.amd.rocm.DeepseekV4ROCMAiterMLASparseMetadataBuilder",
            f"{_MODELS}.deepseek_v4.amd.rocm.DeepseekV4ROCMAiterSparseSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.compressor.CompressorMetadataBuilder",
            f"{_MODELS}.deepseek_v4.cpu.cpu_mla.DeepseekV4CPUFlashMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.cpu.cpu_mla.DeepseekV4CPUIndexerMetadataBuilder",
            f"{_MODELS}.deepseek_v4.cpu.cpu_mla.DeepseekV4CPUSparseSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.nvidia.flashinfer_sparse.DeepseekV4FlashInferSparseMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.nvidia.flashinfer_sparse.DeepseekSparseSWAFlashInferMetadataBuilder",
            f"{_MODELS}.deepseek_v4.nvidia.flashmla.DeepseekSparseSWAFlashMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.sparse_mla.DeepseekV4SparseMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.sparse_mla.DeepseekV4FlashMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.xpu.xpu_sparse.DeepseekV4XPUSparseMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v4.xpu.xpu_sparse.DeepseekV4XPUSparseSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.amd.rocm.DeepseekV41ROCMAiterMLASparseMetadataBuilder",
            f"{_MODELS}.deepseek_v41.amd.rocm.DeepseekV41ROCMAiterSparseSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.compressor.CompressorMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.flashinfer_sparse.DeepseekV4FlashInferSparseMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.flashinfer_sparse.DeepseekSparseSWAFlashInferMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.flashmla.DeepseekSparseSWAFlashMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.ops.candidate_indexer.CandidateIndexerMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.specialized_decode.ampere.attention.AmpereSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.specialized_decode.ampere.indexer_metadata.AmpereIndexerMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.specialized_decode.hopper.attention.HopperSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.nvidia.specialized_decode.hopper.indexer_metadata.HopperIndexerMetadataBuilder",
            f"{_MODELS}.deepseek_v41.sparse_mla.DeepseekV41SparseSWAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.sparse_mla.DeepseekV4SparseMLAMetadataBuilder",
            f"{_MODELS}.deepseek_v41.sparse_mla.DeepseekV4FlashMLAMetadataBuilder",
            f"{_V1}.mla.sparse_swa.DeepseekSparseSWAMetadataBuilder",
            f"{_V1}.mla.sparse_indexer.DeepseekV41SparseIndexerMetadataBuilder",
            f"{_V1}.mla.rocm_paged_mxfp4_indexer.RocmMxfp4IndexerMetadataBuilder",
            f"{_V1}.mla.rocm_paged_mxfp4_indexer.DeepseekV41RocmMxfp4IndexerMetadataBuilder",
            f"{_V1}.mla.indexer.KpoolTailMetadataBuilder",
            f"{_MODELS}.hy_v4_flash.amd.swa.FlashSparseMetadataBuilder",
            f"{_MODELS}.hy_v4_flash.common.indexpool_cache.IndexPoolMetadataBuilder",
            f"{_MODELS}.hy_v4_flash.nvidia.swa.FlashSparseMetadataBuilder",
            f"{_MODELS}.qwen4_exp.amd.qsa.Qwen4ExpROCmQSAMetadataBuilder",
            f"{_MODELS}.qwen4_exp.common.qsa.Qwen4ExpQSAMetadataBuilder",
            f"{_MODELS}.qwen4_exp.common.qsa_indexer.QSAIndexerMetadataBuilder",
            f"{_MODELS}.qwen4_exp.nvidia.qsa.Qwen4ExpQSANvidiaMetadataBuilder",
            f"{_MODELS}.qwen4_exp.nvidia.qsa_hisparse.Qwen4ExpQSAHiSparseMetadataBuilder",
            f"{_MODELS}.qwen4_exp.xpu.qsa.Qwen4ExpQSAXPUMetadataBuilder",
            f"{_MODELS}.step5.amd.csa_cache.Step5CSAMetadataBuilder",
            f"{_MODELS}.step5.common.csa_tail_ring.Step5CSATailRingMetadataBuilder",
            f"{_MODELS}.step5.common.sparse_summary_cache.Step5SparseSummaryMetadataBuilder",
            f"{_MODELS}.step5.nvidia.sparse_attention.Step5FlashAttentionMetadataBuilder",
            f"{_MODELS}.step5.nvidia.sparse_attention.Step5DSAMetadataBuilder",
        ],
    ),
    (
        _fixed(
            "selects its KV with the model's own kernels, which are not checked at other widths"
        ),
        [
            f"{_MODELS}.minimax_m3.amd.indexer_msa.MiniMaxM3IndexerMSAMetadataBuilder",
            f"{_MODELS}.minimax_m3.amd.sparse_attention_msa.MiniMaxM3SparseAiterPAMetadataBuilder",
            f"{_MODELS}.minimax_m3.amd.sparse_attention_nvfp4.MiniMaxM3SparseRocmNvfp4MetadataBuilder",
            f"{_MODELS}.minimax_m3.common.indexer.MiniMaxM3IndexerMetadataBuilder",
            f"{_MODELS}.minimax_m3.common.indexer.MiniMaxM3IndexerTritonMetadataBuilder",
            f"{_MODELS}.minimax_m3.common.sparse_attention.MiniMaxM3SparseMetadataBuilder",
            f"{_MODELS}.minimax_m3.nvidia.indexer_flashinfer.MiniMaxM3IndexerFlashInferMetadataBuilder",
            f"{_MODELS}.minimax_m3.nvidia.indexer_msa.MiniMaxM3IndexerMSAMetadataBuilder",
            f"{_MODELS}.minimax_m3.nvidia.indexer_nvfp4.MiniMaxM3IndexerNvfp4MetadataBuilder",
            f"{_MODELS}.minimax_m3.nvidia.sparse_attention_msa.MiniMaxM3SparseMSAMetadataBuilder",
            f"{_MODELS}.nemotron_shortcut.nvidia.sdsa.backend.SdsaPagesMetadataBuilder",
            f"{_MODELS}.nemotron_shortcut.nvidia.sdsa.backend.SdsaIndexerMetadataBuilder",
            f"{_MODELS}.kimi_k3.common.dsa_cache.KimiK3IndexerMetadataBuilder",
        ],
    ),
    (
        _fixed(
            "keeps a convolution state of the model's own, which is not checked at other widths"
        ),
        [
            f"{_MODELS}.inkling.amd.sconv_swa_attn.InklingSconvMetadataBuilder",
            f"{_MODELS}.inkling.nvidia.sconv_swa_attn.InklingSconvMetadataBuilder",
            f"{_V1}.short_conv_attn.PleShortConvAttentionMetadataBuilder",
        ],
    ),
    (
        _fixed("changes a common backend in ways that are not checked at other widths"),
        [
            f"{_MODELS}.dots3_note.nvidia.attention.Dots3NoteMLAMetadataBuilder",
            f"{_MODELS}.inkling2.amd.attention.Inkling2AttentionMetadataBuilder",
            f"{_MODELS}.inkling2.nvidia.attention.Inkling2AttentionMetadataBuilder",
            f"{_MODELS}.kimi_k3.nvidia.kv_balanced_mla.backend.KimiK3KvBalancedMLAMetadataBuilder",
        ],
    ),
]
BUILDERS = {name: row for row, names in _GROUPS for name in names}

# Those whose kernels take the widths from the device where the host's are wrong. The backend must
# also declare it, which most do only on some GPUs.
DEVICE_BUILDERS = {
    f"{_V1}.flash_attn.FlashAttentionMetadataBuilder",
    f"{_V1}.triton_attn.TritonAttentionMetadataBuilder",
    f"{_V1}.triton_attn_diffkv.TritonAttentionDiffKVMetadataBuilder",
    f"{_V1}.rocm_attn.RocmAttentionMetadataBuilder",
    f"{_V1}.rocm_aiter_unified_attn.RocmAiterUnifiedAttentionMetadataBuilder",
    f"{_V1}.flashinfer.FlashInferMetadataBuilder",
    f"{_V1}.mla.flashinfer_mla.FlashInferMLAMetadataBuilder",
    f"{_V1}.mla.flashinfer_mla_sparse.FlashInferMLASparseTRTLLMMetadataBuilder",
    f"{_V1}.mla.indexer.DeepseekV32IndexerMetadataBuilder",
    f"{_V1}.mamba2_attn.Mamba2AttentionMetadataBuilder",
    f"{_V1}.gdn_attn.GDNAttentionMetadataBuilder",
}

# vLLM derives these from whichever builder it chose, and they take what that one takes.
WRAPPERS = {
    f"{_LAYERS}.attention.chunked_local_attention.ChunkedLocalAttentionBuilder",
    f"{_LAYERS}.attention.static_sink_attention.StaticSinkAttentionBuilder",
    f"{_V1}.utils.FastPrefillAttentionBuilder",
}
# It hands each step to one of its two parts.
COMPOSITE = f"{_V1}.composite.CompositeAttentionMetadataBuilder"

COMMON_MODEL_STATES = {
    "vllm.v1.worker.gpu.model_states.default.DefaultModelState",
    "vllm.v1.worker.gpu.model_states.mamba_hybrid.MambaHybridModelState",
}
# These add only the specialized decode, which is an option of its own.
MODEL_STATES = COMMON_MODEL_STATES | {
    f"{_MODELS}.ergo.nvidia.model_state.ErgoModelState",
    f"{_MODELS}.kimi_k3.amd.specialized_decode.model_state.KimiK3ModelState",
    f"{_MODELS}.kimi_k3.nvidia.model_state.KimiK3ModelState",
    f"{_MODELS}.mistral.mistral_large4.amd.model_state.MistralLarge4ModelState",
    f"{_MODELS}.muse_spark.nvidia.model_state.MuseSparkModelState",
}

# Triton's kernels split a long context among their programs only up to this many rows a request.
# vLLM may choose them by itself as the model loads, as for attention sinks on an A100.
WIDEST_STEPS = {
    f"{_V1}.triton_attn.TritonAttentionMetadataBuilder": 8,
    f"{_V1}.triton_attn_diffkv.TritonAttentionDiffKVMetadataBuilder": 16,
}

# What is known before the model loads, when the draft length must be chosen. These backends, by
# their names on the command line, take shorter drafts and set no limit on the longest.
LONG_DRAFT_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "CPU_ATTN"),
    *("TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("ROCM_ATTN", "ROCM_SEGMENTED_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"),
}
# Unless the command names another, the models of this package get one of them. Those of `_MODELS`
# may bring their own.
COMMON_MODELS = "vllm.model_executor.models"
OWN_MODEL_STATES = {
    *("diffusion_gemma", "gemma4_slot", "longcat_flash_ngram"),
    *("nemotron_dllm", "qwen3_5_slot", "terratorch"),
}
# These are not recurrent, but their KV caches have ring buffers with room for a draft.
MODELS_WITH_DRAFT_RINGS = {f"{_MODELS}.hy_v4_flash", f"{_MODELS}.step5"}
# vLLM names Triton's attention for these on some GPUs, after the length has been chosen.
CHOOSE_THEIR_BACKEND = ("gemma4",)
