"""What the hooks on vLLM's model runner do. A runner with another speculator is left alone."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from echodraft.plugin.vllm.backends import supported_shape
from echodraft.plugin.vllm.speculator import EchodraftSpeculator
from echodraft.plugin.vllm.trimming import Trimming
from echodraft.policy.shape import Shape


def _trimming(runner: Any) -> Trimming | None:
    speculator = runner.speculator
    return speculator.trimming if isinstance(speculator, EchodraftSpeculator) else None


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
    original(runner, kv_cache_config, is_profiling, *args, **kwargs)
    if _trimming(runner) is None:
        return
    speculator = runner.speculator
    speculator.attach(runner.cudagraph_manager, supported_shape(runner))
    runner.rejection_sampler.honours_seeds = speculator.honours_seeds
    if not is_profiling:
        speculator.log_start()


def count_drafted_and_verified(original: Callable[..., Any], runner: Any, batch: Any) -> Any:
    """Around `_get_num_drafted_and_verified`: padding is neither."""
    if _trimming(runner) is None or batch.num_draft_tokens_per_req is None:
        return original(runner, batch)
    drafted = runner.speculator.num_valid_draft_tokens[batch.idx_mapping]
    rows = batch.cu_num_logits.diff() - runner.model_state.num_new_sampled_tokens_per_step
    return drafted, torch.minimum(rows, drafted)


def take_draft_token_ids(original: Callable[..., Any], runner: Any) -> Any:
    """Around `take_draft_token_ids`: a sync scheduler schedules only what will be verified."""
    drafts = original(runner)
    if _trimming(runner) is Trimming.SCHEDULER and drafts is not None and drafts.req_ids:
        lengths = runner.speculator.lengths.plan(drafts.req_ids, decodes_only=True)
        for token_ids, length in zip(drafts.draft_token_ids, lengths, strict=True):
            del token_ids[length:]
    return drafts


def execute_model(
    original: Callable[..., Any], runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `execute_model`: drop draft rows, which the scheduler then counts as rejected."""
    trimming = _trimming(runner)
    # The warm-up must run the shapes that it asks for, or their kernels would compile in service.
    trims = trimming and trimming.is_ours and not runner.speculator.warming_up
    if trims and scheduler_output.scheduled_spec_decode_tokens:
        if trimming is Trimming.SCHEDULER:
            # The scheduler pads a request that joins with one token to go to the full length.
            joining = [request.req_id for request in scheduler_output.scheduled_new_reqs]
            length = runner.speculator.lengths.last_length() if joining else 0
            lengths = dict.fromkeys(joining, length)
        else:
            lengths = _plan(runner.speculator, scheduler_output)
        scheduler_output = _cut(scheduler_output, lengths)
    return original(runner, scheduler_output, *args, **kwargs)


def _plan(speculator: EchodraftSpeculator, scheduled: Any) -> dict[str, int]:
    drafts, tokens = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
    lengths = speculator.lengths.plan([*drafts], decodes_only=len(drafts) == len(tokens))
    if speculator.support.shape is Shape.UNIFORM:
        # The token budget or the context limit may have left a request a shorter draft, or none.
        new = {request.req_id for request in scheduled.scheduled_new_reqs}
        decodes = {n for r, n in tokens.items() if r in drafts or (n == 1 and r not in new)}
        most = min(decodes)
        if len(decodes) > 1:  # and a width with no graph may also cost a backend new buffers
            most = max(width for width in speculator.widths if width <= most)
        lengths = [min(lengths[0], most - 1)] * len(lengths)
    return dict(zip(drafts, lengths, strict=True))


def _cut(scheduled: Any, lengths: dict[str, int]) -> Any:
    """A copy with shorter drafts: a scheduler in this process still needs the original."""
    if not lengths:
        return scheduled
    cut = copy.copy(scheduled)
    cut.num_scheduled_tokens = dict(scheduled.num_scheduled_tokens)
    # An emptied draft keeps its key, without which vLLM would count it at full length.
    cut.scheduled_spec_decode_tokens = {}
    for request_id, token_ids in scheduled.scheduled_spec_decode_tokens.items():
        kept = cut.scheduled_spec_decode_tokens[request_id] = token_ids[: lengths.get(request_id)]
        cut.num_scheduled_tokens[request_id] -= len(token_ids) - len(kept)
    cut.total_num_scheduled_tokens = sum(cut.num_scheduled_tokens.values())
    return cut
