"""Log what each rank verifies, for the tests to read."""

import json
import os

from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from sglang.srt.runtime_context import get_parallel


def record(kind, **fields):
    # One write, so that the lines of two ranks do not mix.
    os.write(1, f"\nRIG {kind} {json.dumps(fields)}\n".encode())


@plugin_hook(
    "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation", HookType.BEFORE
)
def record_verify(_worker, batch, *_, **__):
    if batch is None or not batch.forward_mode.is_target_verify():
        return
    rows = batch.spec_info
    width = rows.draft_token_num
    pad = batch.model_config.vocab_size - 1
    tokens = rows.draft_token.view(-1, width).tolist()
    record(
        "verify",
        rank=get_parallel().tp_rank,
        width=width,
        rids=[req.rid for req in batch.reqs],
        drafts=[[token for token in row[1:] if token != pad] for row in tokens],
        branches=bool((rows.retrieve_next_sibling >= 0).any()),
        mask_size=rows.custom_mask.numel(),
        last_position=int(rows.positions.max()),
        overlapped=any(req.inflight_steps > 1 for req in batch.reqs),
    )


@plugin_hook("sglang.kernels.ops.speculative.ngram_corpus.get_ngram_corpus_cls", HookType.BEFORE)
def record_stock_corpus():
    record("stock-corpus")


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.maybe_init_draft_worker", HookType.AFTER)
def watch_the_worker(*_):
    """These can be reached only now: on an NPU, their modules need the plugin to import."""
    from sglang.srt.speculative import ngram_worker, spec_utils

    for kind, module, name in (
        ("kv-move", spec_utils, "fill_accept_out_cache_loc_func"),
        ("reconstruction", ngram_worker, "reconstruct_indices_from_tree_mask_func"),
    ):
        original = getattr(module, name)
        setattr(
            module, name, lambda *a, kind=kind, original=original: (record(kind), original(*a))[1]
        )
