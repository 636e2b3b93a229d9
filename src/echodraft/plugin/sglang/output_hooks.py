"""The hooks that make SGLang's responses with drafts those of plain decoding."""

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook

_SPECULATIVE = "sglang.srt.speculative"
_MANAGERS = "sglang.srt.managers"
_OURS = "echodraft.plugin.sglang"
_PLAIN_DRAWS = "a verify that draws each row with the plain sampler"
_OWN_NOISE = "keying seeded noise by the token, whatever the batch holds"

SAMPLING_HOOKS = (
    Hook(
        target=f"{_SPECULATIVE}.eagle_worker_common.accept_draft_tree",
        replacement=f"{_OURS}.sampling:accept_draft_tree",
        reason="a seeded text would follow the drafts, and some devices would verify greedily",
        flag="ECHODRAFT_SAMPLING",
        retired_by=_PLAIN_DRAWS,
    ),
    Hook(
        target=f"{_MANAGERS}.scheduler.Scheduler._handle_generate_request",
        replacement=f"{_OURS}.sampling:admit_min_p",
        reason="SGLang refuses min_p under speculation",
        flag="ECHODRAFT_SAMPLING",
        retired_by=_PLAIN_DRAWS,
    ),
    Hook(
        target="sglang.srt.sampling.sampling_params_pool._any_row_with_seed",
        replacement=f"{_OURS}.sampling:any_row_with_seed",
        reason="SGLang ignores requests' seeds under speculation",
        flag="ECHODRAFT_SAMPLING",
        retired_by=_PLAIN_DRAWS,
    ),
    Hook(
        target="sglang.srt.layers.sampler.Sampler.forward",
        replacement=f"{_OURS}.sampling:sample_after_prefill",
        reason="SGLang's seeded draw after a prefill depends on the other requests of the batch",
        flag="ECHODRAFT_SAMPLING",
        retired_by=_OWN_NOISE,
    ),
    Hook(
        target="sglang.srt.sampling.sampling_batch_info.SamplingBatchInfo.set_launch_state",
        replacement=f"{_OURS}.draws:set_launch_state",
        reason="the sampler is not told which requests have a seed, and which truncate",
        flag="ECHODRAFT_SAMPLING",
        retired_by=_OWN_NOISE,
    ),
)

# Where a request ends, and what it leaves behind.
STOP_HOOKS = (
    Hook(
        target=f"{_MANAGERS}.req.Req",
        replacement=f"{_OURS}.prefill_only:Req",
        reason="under speculation, a request with max_new_tokens=0 samples a token",
        flag="ECHODRAFT",
        retired_by="prefill-only requests under speculation",
    ),
    Hook(
        target=f"{_MANAGERS}.req.ReqKvInfo.commit_finished",
        replacement=f"{_OURS}.stops:commit_finished",
        reason="a streaming session resumes from KV that its turn's last token never wrote",
        flag="ECHODRAFT",
        retired_by="committing a finished turn without its last token",
    ),
    Hook(
        target=f"{_MANAGERS}.req.Req.update_finish_state",
        replacement=f"{_OURS}.stops:update_finish_state",
        reason="of several stops in one accepted run, SGLang may not take the earliest",
        flag="ECHODRAFT",
        retired_by="taking the earliest stop, and counting a step after its stops are found",
    ),
)

# Under NGRAM.
CAPTURE_HOOKS = (
    Hook(
        target=f"{_SPECULATIVE}.ngram_worker.NGRAMWorker.forward_batch_generation",
        replacement=f"{_OURS}.captures:forward_batch_generation",
        reason="hidden states and routed experts are lost, or are those of rejected nodes",
        flag="ECHODRAFT",
        retired_by="passing on the target's captures, with the accepted path in front",
    ),
    Hook(
        target="sglang.srt.sampling.sampling_pipeline.VerifyStep.commit",
        replacement=f"{_OURS}.captures:commit",
        reason="a step's result does not say which nodes were accepted",
        flag="ECHODRAFT",
        retired_by="passing on the target's captures, with the accepted path in front",
    ),
)

# With either of our workers.
COUNTER_HOOKS = (
    Hook(
        target="sglang.srt.managers.scheduler_components.metrics_reporter"
        ".SchedulerMetricsReporter.report_decode_stats",
        replacement=f"{_OURS}.metrics:report_decode_stats",
        reason="the logged acceptance rate assumes that every step drafts the full width",
        flag="ECHODRAFT_DRAFTER",
        retired_by="counting proposed drafts from cap_lens",
    ),
    Hook(
        target=f"{_MANAGERS}.scheduler_components.batch_result_processor._record_spec_verify",
        replacement=f"{_OURS}.metrics:record_verify",
        reason="the accepted counters include tokens past a stop",
        flag="ECHODRAFT_DRAFTER",
        retired_by="counting a step after its stops are found",
    ),
    Hook(
        target=f"{_MANAGERS}.scheduler_components.batch_result_processor"
        ".SchedulerBatchResultProcessor.process_batch_result_prefill",
        replacement=f"{_OURS}.metrics:count_mixed_chunk",
        reason="a token decoded in a mixed chunk counts as no step, which inflates tokens a step",
        flag="ECHODRAFT_DRAFTER",
        retired_by="counting the decoding requests of a mixed chunk",
    ),
)

# For the detokenizer's process, so applied in each as the plugin loads. It acts only under NGRAM
# and in joint drafting.
DETOKENIZER_HOOKS = (
    Hook(
        target=f"{_MANAGERS}.incremental_detokenize.DetokenizeState.step",
        replacement=f"{_OURS}.stops:detokenize_step",
        reason="text is sent twice if two steps in a row end inside a character",
        flag="ECHODRAFT",
        retired_by="never lowering the count of text sent",
        patch=patches.STREAMED_ONCE,
    ),
)
