"""What a response can carry for each token besides the token: hidden states, routed experts and
the indexer's top-k.

A verify step has a row of these for each node of the tree, and SGLang reads the first rows as the
accepted path's.
"""

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.state_capturer.indexer_topk import get_global_indexer_capturer
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer


def move_hidden_states(
    result: GenerationBatchResult, batch: ScheduleBatch, rows: torch.Tensor
) -> None:
    """`rows`, [requests * width], has each request's path and then -1, whose row is never read."""
    output = result.logits_output
    if batch.return_hidden_states and output.hidden_states is not None:
        output.hidden_states = output.hidden_states[rows]


def move_top_k(result: GenerationBatchResult, batch: ScheduleBatch, rows: torch.Tensor) -> None:
    for capturer, pending in (
        (get_global_experts_capturer(), result.routed_experts_output),
        (get_global_indexer_capturer(), result.indexer_topk_output),
    ):
        if pending is not None:
            pending.topk, pending.out_cache_loc = (
                pending.topk[rows],
                pending.out_cache_loc[: len(rows)],
            )
        elif capturer is not None and capturer.has_host_cache:
            # Without overlap they are on the host already, by KV slot, and move as the KV did.
            slots, stored = batch.out_cache_loc.cpu(), capturer.host_cache.buffer
            stored[slots] = stored[slots[rows.cpu()]]
