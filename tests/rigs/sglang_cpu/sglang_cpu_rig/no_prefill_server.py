"""SGLang's fake KV transfer serves requests that name no prefill server, but then fails to write
that server's address, which it never uses."""

from sglang.srt.plugins.hook_registry import HookType, plugin_hook


@plugin_hook("sglang.srt.disaggregation.decode._bootstrap_addr", HookType.REPLACE)
def no_address(_req):
    return ""
