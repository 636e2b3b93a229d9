"""What the hooks on vLLM's model runner do. A runner with another speculator is left alone."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from echodraft.plugin.vllm.speculator import EchodraftSpeculator
from echodraft.plugin.vllm.trimming import Trimming


def _trimming(runner: Any) -> Trimming | None:
    speculator = runner.speculator
    return speculator.trimming if isinstance(speculator, EchodraftSpeculator) else None


def count_drafted_and_verified(original: Callable[..., Any], runner: Any, batch: Any) -> Any:
    """Around `_get_num_drafted_and_verified`: padding is neither."""
    if _trimming(runner) is None or batch.num_draft_tokens_per_req is None:
        return original(runner, batch)
    drafted = runner.speculator.num_valid_draft_tokens[batch.idx_mapping]
    rows = batch.cu_num_logits.diff() - runner.model_state.num_new_sampled_tokens_per_step
    return drafted, torch.minimum(rows, drafted)


def take_draft_token_ids(original: Callable[..., Any], runner: Any) -> Any:
    """Around `take_draft_token_ids`: a sync scheduler books only what will be verified."""
    drafts = original(runner)
    if _trimming(runner) is Trimming.SCHEDULER and drafts is not None and drafts.req_ids:
        lengths = runner.speculator.draft_lengths(drafts.req_ids, runner.cudagraph_manager)
        for token_ids, length in zip(drafts.draft_token_ids, lengths, strict=True):
            del token_ids[length:]
    return drafts


def execute_model(
    original: Callable[..., Any], runner: Any, scheduler_output: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `execute_model`: drop draft rows, which the scheduler then books as rejected."""
    trimming = _trimming(runner)
    # The warm-up must run the shapes that it asks for, or their kernels would compile in service.
    trims = trimming and trimming.is_ours and not runner.speculator.warming_up
    if trims and scheduler_output.scheduled_spec_decode_tokens:
        if trimming is Trimming.SCHEDULER:
            # The scheduler pads a request that joins with one token to go to the full length.
            joining = (request.req_id for request in scheduler_output.scheduled_new_reqs)
            lengths = dict.fromkeys(joining, runner.speculator.planner.width - 1)
        else:
            lengths = _plan(runner, scheduler_output)
        scheduler_output = _cut(scheduler_output, lengths)
    return original(runner, scheduler_output, *args, **kwargs)


def _plan(runner: Any, scheduled: Any) -> dict[str, int]:
    drafts = scheduled.scheduled_spec_decode_tokens
    total = sum(map(len, drafts.values())) + len(drafts)
    graphs = runner.cudagraph_manager if total == scheduled.total_num_scheduled_tokens else None
    return dict(zip(drafts, runner.speculator.draft_lengths([*drafts], graphs), strict=True))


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
