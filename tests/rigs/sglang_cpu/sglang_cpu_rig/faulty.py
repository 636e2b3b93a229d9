"""Plant the fault that `RIG_FAULT` names in each of a server's schedulers."""

import os

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from tests.rigs import sglang_faults


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.init_model_worker", HookType.BEFORE)
def plant(_scheduler):
    sglang_faults.plant(os.environ["RIG_FAULT"])
