"""The patches in `patches/` that make a part of a plugin needless, and how to tell that an engine
has them."""

import pkgutil
from typing import NamedTuple


class Patch(NamedTuple):
    name: str  # its folder, and its number there
    marker: str  # something that it adds to the engine, as "module:name"

    def is_applied(self) -> bool:
        try:
            pkgutil.resolve_name(self.marker)
        except (AttributeError, ImportError):
            return False
        return True


_SRT = "sglang.srt"
_NPU = f"{_SRT}.hardware_backend.npu"

HOST_TREES = Patch(
    "sglang/0001",
    "sglang.kernels.ops.speculative.reconstruct_tree:reconstruct_indices_from_tree_mask_host",
)
NPU_KV_MOVE = Patch("sglang/0002", f"{_NPU}.memory_pool_npu:_move_paged_slots")
TRUE_CHAINS = Patch("sglang/0003", f"{_SRT}.speculative.ngram_worker:_keep_longest_branches")
SAMPLED_VERIFY = Patch("sglang/0004", f"{_SRT}.speculative.eagle_utils:sample_target_tokens_torch")
NGRAM_ON_NPU = Patch("sglang/0005", f"{_SRT}.arg_groups.speculative_hook:_handle_ngram_npu")
NPU_LIBDEVICE = Patch("sglang/0006", f"{_NPU}.utils:_map_triton_libdevice")

DRAFT_COUNTS = Patch(
    "vllm/0001", "vllm.v1.worker.gpu.spec_decode.speculator:BaseSpeculator.num_valid_draft_tokens"
)
CACHE_SALT = Patch("vllm/0004", "vllm.v1.core.sched.output:NewRequestData.cache_salt")
