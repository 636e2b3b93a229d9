"""Overlap scheduling under speculation, which SGLang turns off on a CPU."""

from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook(
    "sglang.srt.arg_groups.speculative_hook._disable_overlap_schedule_for_cpu", HookType.REPLACE
)
def keep_overlap(_server_args):
    pass
