"""The pull requests in `patches/` that make a part of a plugin needless, and how to tell that an
engine has them."""

import inspect
import pkgutil
from typing import NamedTuple


class Patch(NamedTuple):
    """A pull request, known by a name that it adds, or else by text that it adds to a module.

    Missing text proves nothing, since an engine may have reworded a fault without mending it.
    """

    name: str  # its folder
    marker: str  # that name as "module:name", or that module
    adds: str = ""

    def is_applied(self) -> bool:
        try:
            found = pkgutil.resolve_name(self.marker)
        except (AttributeError, ImportError):
            return False
        return not self.adds or self.adds in inspect.getsource(found)


_SRT = "sglang.srt"
_NGRAM_WORKER = f"{_SRT}.speculative.ngram_worker"

HOST_TREES = Patch(
    "sglang/npu-ngram",
    "sglang.kernels.ops.speculative.reconstruct_tree:reconstruct_indices_from_tree_mask_host",
)
TRUE_CHAINS = Patch("sglang/npu-ngram", f"{_NGRAM_WORKER}:CHAIN_ONLY")
NGRAM_ON_NPU = Patch("sglang/npu-ngram", f"{_SRT}.arg_groups.speculative_hook:_handle_ngram_npu")
NPU_CACHE_LOCS = Patch(
    "sglang/npu-cache-locs",
    "sglang.kernels.ops.speculative.cache_locs",
    adds="max(draft_token_num, 16)",
)
NPU_KV_MOVE = Patch(
    "sglang/npu-kv-move", f"{_SRT}.hardware_backend.npu.memory_pool_npu:_move_paged_slots"
)
SAMPLED_VERIFY = Patch(
    "sglang/verify-sampling", f"{_SRT}.speculative.eagle_utils:sample_target_tokens_torch"
)
HIDDEN_STATES = Patch(
    "sglang/ngram-hidden-states", _NGRAM_WORKER, adds="logits_output.hidden_states = "
)
ROUTED_EXPERTS = Patch("sglang/tree-routed-experts", f"{_NGRAM_WORKER}:compact_topk_captures")
STREAMED_ONCE = Patch(
    "sglang/streamed-text-twice", f"{_SRT}.managers.incremental_detokenize", adds="max(pending, "
)
WHOLE_WINDOW = Patch(
    "sglang/triton-decode-window",
    f"{_SRT}.layers.attention.triton_backend:TritonAttnBackend._layer_windows",
)

DRAFT_COUNTS = Patch(
    "vllm/draft-counts",
    "vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.num_valid_draft_tokens",
)
COUNTS_AFTER_STOPS = Patch(
    "vllm/accepted-past-stop",
    "vllm.v1.core.sched.scheduler",
    adds="len(new_token_ids) - num_sampled",
)
BATCH_ORDER = Patch(
    "vllm/draftless-batch-order", "vllm.v1.worker.gpu.model_runner", adds="no_drafts or "
)
MAMBA_WIDTHS = Patch(
    "vllm/mamba-dynamic-graphs",
    "vllm.v1.attention.backends.mamba_attn",
    # The patch only deletes an assertion, so it is known by the lines that it brings together.
    adds='<= max_num_seq."\n        )\n\n        num_accepted_tokens = None\n',
)
