"""Give the stock NGRAM worker's responses the captures of the accepted path.

Two patches do that, one for hidden states and one for routed experts. The stock worker also drops
what the target hands over to be copied later.
"""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.sampling.verify_accept import TreeAccept

from echodraft.plugin.hooks import Patch, hook
from echodraft.plugin.sglang.worker.captures import move_hidden_states, move_top_k

HIDDEN_STATES = Patch(
    "sglang/ngram-hidden-states",
    "sglang.srt.speculative.ngram_worker",
    adds="logits_output.hidden_states = ",
)
ROUTED_EXPERTS = Patch(
    "sglang/tree-routed-experts", "sglang.srt.speculative.ngram_worker:compact_topk_captures"
)
_HANDED_OVER = (
    "routed_experts_output",
    "indexer_topk_output",
    "kv_weight_version_record",
    "expert_distribution_metrics",
)
_accepted: list[TreeAccept] = []  # in the step in hand
_stock_moves = functools.cache(Patch.is_applied)


@hook(
    "sglang.srt.sampling.sampling_pipeline.VerifyStep.commit",
    retired_by="passing on the target's captures, with the accepted path in front",
)
def note_path(original: Callable[..., TreeAccept], *args: Any, **kwargs: Any) -> TreeAccept:
    """A step's result does not say which nodes were accepted."""
    _accepted[:] = [original(*args, **kwargs)]
    return _accepted[0]


def step_with_captures(
    target: TpModelWorker, batch: ScheduleBatch, step: Callable[[], GenerationBatchResult]
) -> GenerationBatchResult:
    run_target, target_results = target.forward_batch_generation, []

    def run_and_keep(*args: Any, **kwargs: Any) -> GenerationBatchResult:
        target_results.append(run_target(*args, **kwargs))
        return target_results[-1]

    _accepted.clear()
    vars(target)["forward_batch_generation"] = run_and_keep
    try:
        result = step()
    finally:
        del target.forward_batch_generation
    for name in _HANDED_OVER:
        setattr(result, name, getattr(target_results[-1], name))
    if _accepted:
        rows = _accepted.pop().accept_rows().reshape(-1)
        if not _stock_moves(HIDDEN_STATES):
            move_hidden_states(result, batch, rows)
        if not _stock_moves(ROUTED_EXPERTS):
            move_top_k(result, batch, rows)
    return result
