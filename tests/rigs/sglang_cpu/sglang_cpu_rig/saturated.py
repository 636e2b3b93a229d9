"""A device on which each draft token takes longer than a whole plain step."""

import time

from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook(
    "sglang.srt.managers.tp_worker.TpModelWorker.forward_batch_generation", HookType.AROUND
)
def slow_down(original, worker, batch, *args, **kwargs):
    began = time.perf_counter()
    result = original(worker, batch, *args, **kwargs)
    if batch.forward_mode.is_target_verify():
        time.sleep(1.5 * (time.perf_counter() - began) * (batch.spec_info.draft_token_num - 1))
    return result
