"""The hooks on SGLang's NGRAM worker, applied in the scheduler as it makes one."""

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook

_SPECULATIVE = "sglang.srt.speculative"
_STOCK_WORKER = f"{_SPECULATIVE}.ngram_worker.NGRAMWorker"
_OURS = "echodraft.plugin.sglang"

# Applied by our worker, if the server has a ReplaySSM ring and its width may vary.
REPLAY_RING_HOOKS = (
    Hook(
        target="sglang.kernels.ops.attention.linear.gdn_replayssm_spec_decode"
        ".commit_gdn_replayssm_after_verify",
        replacement=f"{_OURS}.replay_ring:commit_with_room_for_the_widest",
        reason="GDN's ring keeps room only for a step as wide as the last one",
        flag="ECHODRAFT_TRIM",
        retired_by="passing the widest step as the ring's flush margin",
    ),
)

WORKER_HOOKS = (
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.NgramCorpus",
        replacement=f"{_OURS}.corpora:ExternalCorpora",
        reason="the NGRAM worker always compiles and allocates the stock corpus",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a registry of NGRAM drafters",
    ),
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.move_accept_tokens_to_target_kvcache",
        replacement=f"{_OURS}.verify_input:move_unless_chain",
        reason="the NGRAM worker moves KV even after a chain, whose tokens are in place",
        flag="ECHODRAFT_DRAFTER",
        retired_by="skipping the move when the draft is a chain",
    ),
    Hook(
        target=f"{_SPECULATIVE}.external_corpus_manager.ExternalCorpusManager.check_pending_load",
        replacement=f"{_OURS}.corpora:check_pending_load",
        reason="each rank starts to use a corpus when its own thread has loaded it",
        flag="ECHODRAFT_DRAFTER",
        retired_by="committing a corpus on all ranks together",
    ),
    Hook(
        target="sglang.srt.managers.scheduler_components.metrics_reporter"
        ".SchedulerMetricsReporter.report_decode_stats",
        replacement=f"{_OURS}.metrics:report_decode_stats",
        reason="the logged acceptance rate assumes that every step drafts the full width",
        flag="ECHODRAFT_DRAFTER",
        retired_by="counting proposed drafts from cap_lens",
    ),
)

# Every method of the stock worker that ours overrides.
WORKER_OVERRIDES = tuple(
    Hook(
        target=f"{_STOCK_WORKER}.{method}",
        replacement=f"{_OURS}.worker:EchodraftWorker.{method}",
        reason=reason,
        flag="ECHODRAFT_DRAFTER",
        retired_by="a registry of NGRAM drafters",
        check_only=True,
    )
    for method, reason in {
        "init_cuda_graphs": "graphs are captured for one width",
        "prewarm_sampling": "the step that measures memory must run at the full width",
        "forward_batch_generation": "every step verifies the full width",
        "note_request_finished": "the drafter must learn that a request has ended",
        "clear_cache_pool": "a cache flush must clear the drafter's memory",
        "_prepare_for_speculative_decoding": "the verify input comes from the stock drafter",
        "_init_preallocated_tensors": "the stock drafter's buffers are allocated",
        "insert_prompt_tails": "prompts are inserted into the stock corpus",
        "_update_ngram_corpus": "outputs are inserted into the stock corpus",
    }.items()
)

# On Ascend, with ECHODRAFT_DRAFTER=0.
STOCK_CHAIN_HOOKS = (
    Hook(
        target=f"{_STOCK_WORKER}._prepare_draft_tokens",
        replacement=f"{_OURS}.stock_chains:keep_longest_branches",
        reason="the stock drafter branches even at breadth 1, and Ascend verifies only chains",
        flag="ECHODRAFT_NPU",
        retired_by="true chains at breadth 1",
        patch=patches.TRUE_CHAINS,
    ),
    Hook(
        target=f"{_STOCK_WORKER}.alloc_memory_pool",
        replacement=f"{_OURS}.stock_chains:alloc_memory_pool",
        reason="a KV layout that cannot be moved would fail only in service",
        flag="ECHODRAFT_NPU",
        retired_by="true chains at breadth 1, which move no KV",
    ),
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.USE_FULL_MASK",
        replacement=f"{_OURS}.stock_chains:alloc_memory_pool",
        reason="a mask as long as the context is built, which Ascend's attention never reads",
        flag="ECHODRAFT_NPU",
        retired_by="building the full mask only for backends that read it",
        check_only=True,
    ),
)
