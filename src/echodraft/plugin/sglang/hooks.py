"""The hooks on SGLang's start-up and on Ascend. See also `worker_hooks` and `output_hooks`."""

from collections.abc import Iterable
from typing import Any

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook, install, resolve
from echodraft.plugin.triton_hooks import libdevice_hooks

_SPECULATIVE = "sglang.srt.speculative"
_OURS = "echodraft.plugin.sglang"

CREATE_WORKER = Hook(
    target=f"{_SPECULATIVE}.spec_info.SpeculativeAlgorithm.create_worker",
    replacement=f"{_OURS}.selection:create_worker",
    reason="a plugin cannot register a worker under the name of a built-in algorithm",
    flag="ECHODRAFT",
    retired_by="a registry of NGRAM drafters",
)

# Applied in every process, since the arguments are not known yet. They act only under NGRAM.
LOAD_HOOKS = (
    CREATE_WORKER,
    Hook(
        target=f"{_SPECULATIVE}.spec_decoding_metrics.populate_spec_info",
        replacement=f"{_OURS}.metrics:populate_spec_info",
        reason="a response's acceptance rate assumes that every step drafts the full width",
        flag="ECHODRAFT",
        retired_by="counting proposed drafts from cap_lens",
    ),
    Hook(
        target="sglang.srt.arg_groups.model_override_base._forces_eagle_topk_one",
        replacement=f"{_OURS}.plain_defaults:verifies_chains",
        reason="a Blackwell GPU's default attention backend is denied to NGRAM, for its trees",
        flag="ECHODRAFT",
        retired_by="choosing NGRAM's breadth from the backend, and not the backend from it",
    ),
    Hook(
        target="sglang.srt.arg_groups.overrides.collect_model_override_declarations",
        replacement=f"{_OURS}.plain_defaults:keep_plain_backend",
        reason="some models get another attention backend and page size under speculation",
        flag="ECHODRAFT",
        retired_by="choosing a model's backend whatever the speculative algorithm",
    ),
)

# Applied with the load hooks where SGLang finds an NPU.
ASCEND_LOAD_HOOKS = (
    Hook(
        target="sglang.srt.arg_groups.speculative_hook._handle_ngram",
        replacement="echodraft.platforms.ascend.support:allow_npu",
        reason="NGRAM's device allowlist lacks the NPU",
        flag="ECHODRAFT_NPU",
        retired_by="allowing NGRAM on the NPU",
        patch=patches.NGRAM_ON_NPU,
    ),
)

# Applied as the plugin loads where SGLang finds an NPU, and active with or without NGRAM.
LIBDEVICE_HOOKS = libdevice_hooks()

_KDA_BACKEND = "sglang.srt.hardware_backend.npu.attention.ascend_kda_backend"

# Likewise, if their flag is set. With both flags, the second tuple serves alone.
KDA_HOOKS = (
    Hook(
        target=f"{_KDA_BACKEND}.kda_target_verify",
        replacement="echodraft.platforms.ascend.kda:verify",
        reason="the vendor's KDA verify kernel has no choice of V tile",
        flag="SGLANG_NPU_KDA_VERIFY_VALUE_BLOCK_SIZE",
        retired_by="value_block_size in the vendor's kernel, passed by the backend",
    ),
)
KDA_PARALLEL_GATE_HOOKS = tuple(
    Hook(
        target=f"{_KDA_BACKEND}.{target}",
        replacement=f"echodraft.platforms.ascend.kda:{replacement}",
        reason="the Ascend KDA backend activates a verify step's gates in launches of their own",
        flag="SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES",
        retired_by="precompute_raw_gates in the vendor's kernel, passed by the backend",
    )
    for target, replacement in (
        ("AscendKDAAttnBackend._forward_target_verify", "mark_gates"),
        ("fused_kda_gate", "defer_forget_gate"),
        ("kda_target_verify", "verify_with_parallel_gates"),
    )
)

# The rest are applied in the scheduler, when it makes the NGRAM worker.
_ASCEND_KV_HOOKS = tuple(
    Hook(
        target=f"sglang.srt.hardware_backend.npu.{pool}.move_kv_cache",
        replacement="echodraft.platforms.ascend.kv_move:move_kv_cache",
        reason="the NPU pools cannot move KV, or take pages for slots",
        flag="ECHODRAFT_NPU",
        retired_by="an NPU-native move_kv_cache",
        patch=patches.NPU_KV_MOVE,
        adds=pool.endswith("KOnlyPool"),
    )
    for pool in (
        "memory_pool_npu.NPUMHATokenToKOnlyPool",
        "memory_pool_npu.NPUMHATokenToKVPool",
        "memory_pool_npu.NPUMLATokenToKVPool",
        "memory_pool_npu.NPUMiniMaxSparseKVPool",
        "dsa_cache_layer_split.LayerSplitNPUMLATokenToKVPool",
    )
)
# Its target can be imported only through its replacement.
ASCEND_IMPORT_HOOKS = (
    Hook(
        target="sglang.kernels.ops.speculative.reconstruct_tree.reconstruct_indices_from_tree_mask",
        replacement="echodraft.platforms.ascend.support:import_tree_reconstruction",
        reason="the NGRAM worker imports an operation of sgl_kernel, which an NPU lacks",
        flag="ECHODRAFT_NPU",
        retired_by="reconstructing trees on the host",
        patch=patches.HOST_TREES,
        check_only=True,
    ),
)
_ASCEND_BACKEND = "sglang.srt.hardware_backend.npu.attention.ascend_backend.AscendAttnBackend"
ASCEND_HOOKS = (
    *_ASCEND_KV_HOOKS,
    Hook(
        target=f"{_ASCEND_BACKEND}.__init__",
        replacement=f"{_OURS}.ascend_attention:init_backend",
        reason="Ascend's verify attention lacks features of its decode attention, unchecked",
        flag="ECHODRAFT_NPU",
        retired_by="one attention operation for decode and verify steps",
    ),
    Hook(
        target=f"{_ASCEND_BACKEND}.forward_extend",
        replacement=f"{_OURS}.ascend_attention:forward_extend",
        reason="Ascend verifies with other sliding windows and sinks than it decodes with",
        flag="ECHODRAFT_NPU",
        retired_by="one attention operation for decode and verify steps",
    ),
    Hook(
        target="sglang.srt.hardware_backend.npu.graph_runner.npu_cudagraph_backend"
        ".NPUCudaGraphBackend.replay_with_input_update",
        replacement=f"{_OURS}.ascend_attention:replay_with_input_update",
        reason="a graph's update may name the KV lengths otherwise than its attention does",
        flag="ECHODRAFT_NPU",
        retired_by="taking that name from the captured operation",
    ),
    Hook(
        target="sglang.kernels.ops.speculative.cache_locs.assign_extend_cache_locs_func",
        replacement="echodraft.platforms.ascend.verify:gather_cache_locs",
        reason="the vendor's cache_loc_update runs past an output of under 16 slots a request",
        flag="ECHODRAFT_NPU",
        retired_by="allocating that output at 16 slots a request",
        patch=patches.NPU_CACHE_LOCS,
    ),
    Hook(
        target="sglang.kernels.ops.speculative.spec_tree.verify_tree_greedy_func",
        replacement="echodraft.platforms.ascend.verify:verify_chains_greedy",
        reason="the vendor's greedy verifier is compiled for each width, while a request waits",
        flag="ECHODRAFT_NPU",
        retired_by="a vendor kernel that takes the width at run time",
    ),
)


def apply_hook(target: str, replacement: Any) -> None:
    """Register a hook with SGLang, which applies it once all plugins have loaded."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    kind = HookType.REPLACE if isinstance(replacement, type) else HookType.AROUND
    HookRegistry.register(target, replacement, kind)


def _apply_beneath_others(target: str, replacement: Any) -> None:
    """Register a hook after SGLang has applied those of other plugins, and keep theirs in effect.

    Ours goes beneath their hooks, because some of ours never call the function that they wrap.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    others = HookRegistry._hooks.get(target, [])
    if others and isinstance(replacement, type):
        raise ValueError("another plugin replaces the same class")
    if target in HookRegistry._patched:  # SGLang would not visit it again
        others = _unwrap(target, others)
        HookRegistry._patched.remove(target)
    HookRegistry._hooks[target] = [hook for hook in others if hook[0] is HookType.REPLACE]
    apply_hook(target, replacement)
    HookRegistry._hooks[target] += [hook for hook in others if hook[0] is not HookType.REPLACE]


def _unwrap(target: str, applied: list[Any]) -> list[Any]:
    """Entries for SGLang's registry that rebuild a hooked target, from its innermost function."""
    from sglang.srt.plugins import hook_registry

    replace, function = hook_registry.HookType.REPLACE, resolve(target)
    function = getattr(function, "__func__", function)  # of a class method or a static one
    wrappers = [hook for hook in applied if hook[0] is not replace]
    peeled: list[Any] = []
    # A function that was wrapped without the registry stays whole, with the hooks inside it.
    while wrappers and getattr(function, "__globals__", None) is vars(hook_registry):
        peeled.insert(0, wrappers.pop())
        function = function.__wrapped__
    return [(replace, function, None), *peeled]


def install_now(hooks: Iterable[Hook]) -> None:
    """Apply hooks after the plugins have loaded, and check that they took."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    check = install(hooks, _apply_beneath_others)
    HookRegistry.apply_hooks()
    check()
