"""Let SGLang's own drafter run on the NPU's KV pools."""

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch(
    "sglang/npu-kv-move", "sglang.srt.hardware_backend.npu.memory_pool_npu:_move_paged_slots"
)


@hook(
    "sglang.srt.speculative.spec_utils.move_accept_tokens_to_target_kvcache",
    flag="ECHODRAFT_NPU",
    retired_by="an NPU-native move_kv_cache",
    patch=PATCH,
)
def leave_kv_in_place(*_: object) -> None:
    """The NPU's pools cannot move KV, which the stock worker does after each step. Ascend verifies
    only chains, whose accepted KV is in place already.
    """
