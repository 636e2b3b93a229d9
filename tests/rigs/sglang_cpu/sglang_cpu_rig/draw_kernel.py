"""Our sampling kernel draws as on a GPU. It needs `TRITON_INTERPRET=1`, and a small vocabulary."""

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

from sglang_cpu_rig import fast_interpreter  # noqa: F401 (the kernel runs in every step)


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.maybe_init_draft_worker", HookType.AFTER)
def on_this_device_too(*_):
    from echodraft.plugin.sglang.features import draws

    draws.KERNEL_DEVICES = ("cpu",)
