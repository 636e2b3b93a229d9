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

# Applied by our worker, if its steps on Ascend may be ragged.
ASCEND_RAGGED_HOOKS = tuple(
    Hook(
        target=f"sglang.srt.hardware_backend.npu.attention.ascend_backend.AscendAttnBackend.{method}",
        replacement=f"echodraft.platforms.ascend.ragged:{method}",
        reason="Ascend's verify attention is told one width, though the operation takes many",
        flag="ECHODRAFT_TRIM",
        retired_by="reading the ragged layout for every model",
    )
    for method in ("init_forward_metadata", "forward_mtp")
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
        target="sglang.srt.model_executor.runner.eager_runner.EagerRunner._autotune_buffers",
        replacement=f"{_OURS}.graph_budget:autotune_within_the_bound",
        reason="kernels are tuned on a step of all requests at the full width, which may not fit",
        flag="ECHODRAFT_DRAFTER",
        retired_by="a bound on a verify step's rows",
    ),
    Hook(
        target=f"{_SPECULATIVE}.external_corpus_manager.ExternalCorpusManager.check_pending_load",
        replacement=f"{_OURS}.corpora:check_pending_load",
        reason="each rank starts to use a corpus when its own thread has loaded it",
        flag="ECHODRAFT_DRAFTER",
        retired_by="committing a corpus on all ranks together",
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
        "init_attention_backends": "every batch size is captured at the full width",
        "init_cuda_graphs": "graphs are captured for one width",
        "prewarm_sampling": "the step that measures memory must run at the full width",
        "forward_batch_generation": "every step verifies the full width",
        "note_request_finished": "the drafter must learn that a request has ended",
        "clear_cache_pool": "a cache flush must clear the drafter's memory",
        "_init_preallocated_tensors": "the stock drafter's buffers are allocated",
        "insert_prompt_tails": "prompts are inserted into the stock corpus",
    }.items()
)

# What our graph runners override of SGLang's.
GRAPH_OVERRIDES = tuple(
    Hook(
        target=f"sglang.srt.model_executor.runner.DecodeCudaGraphRunner.{method}",
        replacement=f"{_OURS}.graph_runners:RaggedGraphRunner.{method}",
        reason=reason,
        flag="ECHODRAFT_TRIM",
        retired_by="a graph runner that takes its pool and its tiers as arguments",
        check_only=True,
    )
    for method, reason in {
        "capture": "each runner has a memory pool of its own",
        "get_spec_info": "NGRAM's verify input knows of no ragged layout",
        "_build_ragged_verify_token_buckets": "the smallest tier is one request's full width",
        "_capture_one_stream": "tiers are captured as batch sizes at the full width",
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

# With either drafter.
BACKEND_CHECK_HOOKS = (
    Hook(
        target=f"{_STOCK_WORKER}.init_attention_backends",
        replacement=f"{_OURS}.verify_backend:check_ngram_worker",
        reason="a backend may verify with another sliding window than the server decodes with",
        flag="ECHODRAFT",
        retired_by="one meaning of a sliding window's size in all backends",
    ),
)

# On other devices, with ECHODRAFT_DRAFTER=0 at a breadth of 1.
BREADTH_ONE_HOOKS = (
    Hook(
        target=f"{_STOCK_WORKER}._prepare_draft_tokens",
        replacement=f"{_OURS}.stock_chains:keep_longest_branches",
        reason="the stock drafter branches even at breadth 1, where backends expect chains",
        flag="ECHODRAFT",
        retired_by="true chains at breadth 1",
    ),
)

# Not on Ascend, which has no such backend.
WINDOW_HOOKS = (
    Hook(
        target="sglang.srt.layers.attention.triton_backend.TritonAttnBackend.forward_extend",
        replacement=f"{_OURS}.sliding_window:forward_extend",
        reason="the Triton backend verifies with a sliding window one key longer than its decode's",
        flag="ECHODRAFT",
        retired_by="decoding with the whole window",
        patch=patches.WHOLE_WINDOW,
    ),
)
