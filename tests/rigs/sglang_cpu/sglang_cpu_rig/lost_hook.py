"""Another plugin's mistake, for which SGLang drops all hooks on `create_worker`."""

from sglang.srt.plugins.hook_registry import HookRegistry

HookRegistry.register(
    "sglang.srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", id, "no type"
)
