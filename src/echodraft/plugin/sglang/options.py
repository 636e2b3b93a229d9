"""SGLang's options for how a forward pass runs, and which of them need the stock width."""

from collections.abc import Iterator

from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs

from echodraft.plugin.sglang.backends import UNTESTED

_OFF = (None, False, "none")

FIXED_WIDTH = {
    "enable_deterministic_inference": "must round alike in every step",
    "enable_two_batch_overlap": "wraps backends that cannot be swapped",
    "enable_nvidia_megakernel": "is built for one width",
    "enable_amd_monokernel": "is built for one width",
    "enable_paged_experts": "sizes its pre-copies for one width",
    "enable_hisparse": "sizes its device buffer for one width",
    "cuda_graph_persistence": "archives one set of decode graphs",
    "kt_weight_path": "keeps buffers for one list of batch sizes",
    "forward_hooks": "would be captured into the narrower graphs alone",
    "kv_canary": "checks steps of the configured width",
    **dict.fromkeys(
        (
            *("elastic_ep_backend", "enable_elastic_expert_backup", "enable_unified_memory"),
            *("enable_page_major_kv_layout", "enable_kv_cache_sharding", "enable_hi_engram"),
            *("enable_cp_tp_group_sharing", "enable_dsa_cache_layer_split"),
            *("enable_cp_decode_attn_tp", "enable_prefill_cp", "enable_linear_replayssm"),
            *("enable_encoder_swa_bounded_replay", "enable_decoder_swa_bounded_replay"),
            *("enable_layernorm_sp", "enable_megamoe_for_layernorm_sp", "enable_scattered_sconv"),
        ),
        UNTESTED,
    ),
}

# These act on each row alone, on prefills, or outside the forward pass, or else only choose among
# kernels that take any number of rows. `shapes` judges the backend under ReplaySSM.
ANY_WIDTH = frozenset(
    f"enable_{name}"
    for name in (
        *("fp32_lm_head", "tf32_matmul", "memory_saver", "weights_cpu_backup", "watermark", "mis"),
        *("draft_weights_cpu_backup", "custom_logit_processor", "return_hidden_states"),
        *("return_aux_hidden_states", "return_routed_experts", "return_indexer_topk"),
        *("prefill_weight_versions", "lean_attention", "flashmla_prefill_token_packing"),
        *("fused_qk_norm_rope", "precise_embedding_interpolation", "deepseek_v4_fp4_indexer"),
        *("fp4_indexer", "dsa_fp4_indexer", "flashindexer", "dsa_fused_indexer"),
        *("mamba_cache_stochastic_rounding", "int8_mamba_checkpoint", "linear_replayssm_spec"),
        *("profile_cuda_graph", "cudagraph_gc", "torch_compile", "torch_compile_debug_mode"),
        *("layerwise_nvtx_marker", "nccl_nvls", "symm_mem", "mscclpp", "torch_symm_mem"),
        *("quant_communications", "aiter_allreduce_fusion", "fused_moe_sum_all_reduce"),
        *("w4a4_mxfp4_megamoe", "eplb", "waterfill", "single_batch_overlap", "p2p_check"),
        *("session_radix_cache", "hierarchical_cache", "unified_cache_external_linker"),
        *("linker_mla_dedup", "lmcache", "flexkv", "dp_attention_local_control_broadcast"),
        *("dp_lm_head", "tp_lm_head_all_to_all", "attn_tp_input_scattered"),
        *("shared_experts_attn_tp", "dense_mlp_attn_tp"),
    )
)


def forward_switches() -> list[str]:
    """The engine's switches for execution, memory and parallelism."""
    return [
        name
        for name, namespace in namespace_of(ServerArgs).items()
        if name.startswith("enable_") and namespace.split(".")[0] in ("exec", "memory", "parallel")
    ]


def fixed_width_options() -> Iterator[str]:
    """A reason for each option in force that needs the stock width, or is not known not to."""
    for name in dict.fromkeys((*FIXED_WIDTH, *forward_switches())):
        if name not in ANY_WIDTH and get_context().config_leaf(name) not in _OFF:
            why = FIXED_WIDTH.get(name, "is not an option that echodraft knows")
            yield f"--{name.replace('_', '-')} {why}"
    if get_context().config_leaf("dcp_size") > 1:
        yield f"--dcp-size {UNTESTED}"
