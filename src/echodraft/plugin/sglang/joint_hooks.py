"""The hooks of joint drafting, applied in the scheduler as it makes the EAGLE worker."""

from echodraft.plugin.hooks import Hook

_SPECULATIVE = "sglang.srt.speculative"
_STOCK_WORKER = f"{_SPECULATIVE}.eagle_worker_v2.EAGLEWorkerV2"
_OURS = "echodraft.plugin.sglang"
_A_SEAM = "a hook between EAGLE's draft and its verify step"

JOINT_HOOKS = (
    Hook(
        target="sglang.srt.model_executor.pool_configurator.compute_swa_request_cap",
        replacement=f"{_OURS}.joint_memory:at_the_widest",
        reason="a sliding window's pool has room for the head's tokens between two evictions",
        flag="ECHODRAFT_JOINT",
        retired_by="sizing that pool by the widest step",
    ),
    Hook(
        target="sglang.srt.managers.utils.compute_num_reserved_tokens",
        replacement=f"{_OURS}.joint_memory:at_the_heads_width",
        reason="the longest prompt would be shorter than without joint drafting",
        flag="ECHODRAFT_JOINT",
        retired_by="narrowing a step at the end of the context",
    ),
)

JOINT_SAMPLING_HOOKS = (
    Hook(
        target=f"{_SPECULATIVE}.spec_utils.sample_draft_proposal",
        replacement=f"{_OURS}.joint_chains:sample_head_unseeded",
        reason="a request's seed would reach the head's sampler, whose hash some devices lack",
        flag="ECHODRAFT_JOINT",
        retired_by="a verify that draws each row with the plain sampler",
    ),
)

# Every method of the stock worker that ours overrides.
JOINT_OVERRIDES = tuple(
    Hook(
        target=f"{_STOCK_WORKER}.{method}",
        replacement=f"{_OURS}.joint_worker:JointWorker.{method}",
        reason=reason,
        flag="ECHODRAFT_JOINT",
        retired_by=_A_SEAM,
        check_only=True,
    )
    for method, reason in {
        "init_attention_backends": "the graphs' logits are sized for every batch at every width",
        "init_cuda_graphs": "graphs are captured for one width",
        "prewarm_sampling": "the step that measures memory must be the largest",
        "forward_batch_generation": "every step verifies the head's chain alone",
        "note_request_finished": "the drafter must learn that a request has ended",
        "clear_cache_pool": "a cache flush must clear the drafter's memory",
    }.items()
)

# What ours calls or sets that is no public interface.
JOINT_SEAMS = tuple(
    Hook(
        target=target,
        replacement=f"{_OURS}.{replacement}",
        reason=reason,
        flag="ECHODRAFT_JOINT",
        retired_by=_A_SEAM,
        check_only=True,
    )
    for target, replacement, reason in (
        (
            "sglang.srt.runtime_context._ConfigBag._set",
            "joint_shapes:reserve_widest",
            "KV slots and states are reserved for the head's width alone",
        ),
        (
            "sglang.srt.model_executor.model_runner.ModelRunner.max_decode_logits_rows",
            "joint_graphs:joint_budget",
            "the graphs' logits are sized for the largest batch at the widest step",
        ),
        (
            f"{_SPECULATIVE}.eagle_draft_extend_cuda_graph_runner"
            ".EAGLEDraftExtendCudaGraphRunner.capture",
            "joint_graphs:AddedExtendRunner.capture",
            "each runner has a memory pool of its own",
        ),
        (
            f"{_STOCK_WORKER}._build_trivial_verify_input",
            "joint_chains:chain_input",
            "a step with no draft needs a verify input",
        ),
        (
            f"{_STOCK_WORKER}._wait_for_fused_hicache_load",
            "joint_worker:JointWorker.forward_batch_generation",
            "the head runs before the stock step, which would wait for its KV",
        ),
        (
            f"{_SPECULATIVE}.eagle_worker_v2.EagleDraftWorker._build_verify_draft_probs",
            "joint_chains:run_head",
            "the head's first distribution may be over a vocabulary of its own",
        ),
    )
)
