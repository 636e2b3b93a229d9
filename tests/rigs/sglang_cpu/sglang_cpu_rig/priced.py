"""A clock that only forward passes move, each by a price for its rows, padding included.

The plugin's timers read it, so its plans do not depend on this machine. `RIG_STEP_SECONDS` has the
seconds of any step and of each row, and `RIG_CONTEXT_SECONDS` those of each token that a row
attends to. A test may give a model's logits processor a `relative_size`.
"""

import importlib
import os
from types import SimpleNamespace

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

A_STEP, A_ROW = map(float, os.environ.get("RIG_STEP_SECONDS", "0.005,0.0002").split(","))
A_TOKEN = float(os.environ.get("RIG_CONTEXT_SECONDS", "0"))
_TIMERS = "sglang.worker.profiling", "top_k", "readback"
clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)


@plugin_hook("sglang.srt.layers.logits_processor.LogitsProcessor.forward", HookType.BEFORE)
def advance(processor, input_ids, *arguments, **__):
    if A_TOKEN:
        _, _, batch, *_ = arguments
        clock.now += A_TOKEN * len(input_ids) * batch.seq_lens.float().mean().item()
    clock.now += (A_STEP + A_ROW * len(input_ids)) * getattr(processor, "relative_size", 1)


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.maybe_init_draft_worker", HookType.AFTER)
def replace_the_clock(*_):
    for name in _TIMERS:
        importlib.import_module(f"echodraft.plugin.{name}").time = clock
