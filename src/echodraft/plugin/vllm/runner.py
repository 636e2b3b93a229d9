"""What the hooks on vLLM's model runner do. A runner with another speculator is left alone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from echodraft.plugin.metrics import Counts, Gauges
from echodraft.plugin.vllm import is_ours
from echodraft.plugin.vllm.device_lengths import prepare_builders
from echodraft.plugin.vllm.draft_length import describe_capacity
from echodraft.plugin.vllm.graphs import kind_of
from echodraft.plugin.vllm.reports import Report, send_to_scheduler
from echodraft.plugin.vllm.trimmer import Trimmer
from echodraft.plugin.vllm.trimming import Trimming
from echodraft.policy.shape import Step

logger = logging.getLogger("vllm.echodraft")  # under vLLM's, for its handler and level

_STEPS_PER_GAUGES = 16  # from one report of the planner's estimates to the next


@dataclass
class _Ours:
    """`runner.echodraft`, from the first `initialize_kv_cache` on."""

    trimmer: Trimmer
    steps: int = 0
    # Of the step in hand, for its report.
    rows: int = 0
    from_head: Any = None


def _ours(runner: Any) -> _Ours | None:
    return getattr(runner, "echodraft", None)


def initialize_kv_cache(
    original: Callable[..., None],
    runner: Any,
    kv_cache_config: Any,
    is_profiling: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Around `initialize_kv_cache`, which makes the attention backends and the graph manager.

    vLLM also calls it to measure the graphs' memory, and so reserves that of ours too.
    """
    speculator = runner.speculator
    if not is_ours(runner.vllm_config):
        return original(runner, kv_cache_config, is_profiling, *args, **kwargs)
    runner.echodraft = _ours(runner) or _Ours(Trimmer(runner))
    trimmer = runner.echodraft.trimmer
    trimmer.before_backends(runner, kv_cache_config)
    original(runner, kv_cache_config, is_profiling, *args, **kwargs)
    trimmer.after_backends(runner, is_profiling)
    if speculator is None:
        return None
    speculator.device_lengths = trimmer.device_lengths
    if trimmer.trimming.is_ours:
        runner.structured_outputs_worker.echodraft_widths = trimmer.server.widths
    runner.rejection_sampler.honours_seeds = speculator.honours_seeds
    if not is_profiling:
        capacity = describe_capacity(runner.vllm_config, trimmer.trimming.is_ours)
        seeds = [] if speculator.honours_seeds else ["a seeded text depends on the drafts"]
        clauses = *speculator.description, *capacity, trimmer.describe(), *seeds
        logger.info("echodraft: %s", "; ".join(clauses))
    return None


def start_serving(runner: Any) -> tuple[int, ...] | None:
    """After the warm-up. Returns the widths that a step may have, if the plugin sets them."""
    if (ours := _ours(runner)) is None:
        return None
    if runner.speculator is not None:
        # vLLM calls `reset_state` before the last of its warm-up's requests.
        runner.speculator.drafter.clear_memory()
    ours.trimmer.start(runner)
    return ours.trimmer.server.widths if ours.trimmer.trimming.is_ours else None


def clear_memory(_: Callable[..., Any], worker: Any) -> None:
    """A method of the worker, for `collective_rpc`."""
    runner = worker.model_runner
    if _ours(runner) is not None and runner.speculator is not None:
        runner.speculator.drafter.clear_memory_later()


def execute_model(
    original: Callable[..., Any],
    runner: Any,
    scheduled: Any,
    intermediate_tensors: Any = None,
    dummy_run: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Around `execute_model`: drop draft rows, or have the device drop them."""
    if (ours := _ours(runner)) is not None and hasattr(scheduled, "live_flags"):
        ours.trimmer.set_limits(runner, *scheduled.live_flags)
    if ours is None or not ours.trimmer.trimming.is_ours:
        return original(runner, scheduled, intermediate_tensors, dummy_run, *args, **kwargs)
    trimmer = ours.trimmer
    scheduled = trimmer.trim_dummy(scheduled) if dummy_run else trimmer.trim(scheduled)
    if trimmer.device_lengths is not None and not dummy_run:
        # The sampler reads this in the call that follows, for the rows of each request's logprobs.
        runner.rejection_sampler.enable_adaptive_verification = trimmer.is_ragged
        runner.adaptive_verification = trimmer.device_lengths if trimmer.is_ragged else None
    prepare_builders(runner.cudagraph_manager, adaptive=True)
    try:
        return original(runner, scheduled, intermediate_tensors, dummy_run, *args, **kwargs)
    finally:
        runner.adaptive_verification = None
        prepare_builders(runner.cudagraph_manager, adaptive=False)


def gather_batch_req_state(original: Callable[..., Any], runner: Any, *args: Any) -> Any:
    """Around the call that finds a step's one width, whose graph may be padded more."""
    state, width = original(runner, *args)
    ours = _ours(runner)
    return state, None if ours and ours.trimmer.is_ragged else width


def prepare_inputs(
    original: Callable[..., Any], runner: Any, scheduled: Any, state: Any, desc: Any, *args: Any
) -> Any:
    """Around `prepare_inputs`, the first call that knows which graph the step replays."""
    batch = original(runner, scheduled, state, desc, *args)
    if (ours := _ours(runner)) is None:
        return batch
    prepare_builders(runner.cudagraph_manager, not desc.uniform_token_count)
    if desc.max_query_len:
        # FlashAttention 3 schedules by this bound, for a kernel that was captured with the graph's.
        batch.max_query_len = desc.max_query_len
    widths, padded = state.num_scheduled_tokens, max(desc.num_tokens, state.num_tokens)
    prefill_rows = int(widths[state.is_prefilling_np].sum()) if state.has_prefill else 0
    # Decodes and prefills share the padding.
    ours.rows = round(padded * max(1 - prefill_rows / state.num_tokens, 0))
    if (lengths := ours.trimmer.lengths) is not None:
        is_uniform = not ours.trimmer.is_ragged and widths.min() == widths.max()
        step = Step(len(widths), padded, int(widths[0]) if is_uniform else None, kind_of(desc))
        lengths.running = None if state.has_prefill else step
    return batch


def sample_tokens(original: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `sample_tokens`: add our report to the step's output."""
    output = original(runner, *args, **kwargs)
    ours = _ours(runner)
    if ours is None or runner.speculator is None or output is None:
        return output
    # With `enable_kv_checksum`, vLLM wraps the output in one that also waits for the checksums.
    runner_output = getattr(output, "output", output).model_runner_output
    lengths = ours.trimmer.lengths
    requests, gauges, width = runner_output.req_ids, Gauges(), None
    if lengths is not None:
        if lengths.running is not None:
            if ours.steps % _STEPS_PER_GAUGES == 0:
                gauges = lengths.gauges(len(requests))
            ours.steps += 1
        if ours.trimmer.trimming is Trimming.PIPELINE:
            total, _ = lengths.plan(requests, 0, runner.num_speculative_steps)
            width = 1 + total // len(requests)
    skipped = len(requests) * runner.speculator.skipped_head
    counts = Counts(rows=ours.rows, steps_with_head_skipped=skipped)
    send_to_scheduler(runner_output, Report(counts, gauges, width, ours.from_head))
    ours.from_head = None
    return output


def count_drafted_and_verified(original: Callable[..., Any], runner: Any, batch: Any) -> Any:
    """Around `_get_num_drafted_and_verified`: padding is neither."""
    if (ours := _ours(runner)) is None or batch.num_draft_tokens_per_req is None:
        return original(runner, batch)
    ours.from_head = runner.speculator.sources(batch)
    drafted = runner.speculator.num_valid_draft_tokens[batch.idx_mapping]
    rows = batch.cu_num_logits.diff() - runner.model_state.num_new_sampled_tokens_per_step
    return drafted, torch.minimum(rows, drafted)


def take_draft_token_ids(original: Callable[..., Any], runner: Any) -> Any:
    """Around `take_draft_token_ids`: the scheduler gets only what will be verified."""
    drafts, ours = original(runner), _ours(runner)
    if ours and drafts is not None:
        ours.trimmer.trim_for_scheduler(drafts.req_ids, drafts.draft_token_ids)
    return drafts
