"""A device on which each draft token takes longer than a whole plain step, by `priced`'s clock."""

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from sglang_cpu_rig.priced import clock

_PLAIN_SECONDS = 0.2  # far more than `priced` charges


@plugin_hook("sglang.srt.model_executor.model_runner.ModelRunner._forward_raw", HookType.BEFORE)
def slow_down(model_runner, batch, *_, **__):
    rows = len(batch.input_ids) / batch.batch_size if batch.forward_mode.is_target_verify() else 1
    clock.now += _PLAIN_SECONDS * (1 + 1.5 * (rows - 1))
