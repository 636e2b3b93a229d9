"""Install the hooks that concern an NPU's kernels, with or without NGRAM."""

from collections.abc import Callable
from typing import Any

from echodraft.flags import Flags
from echodraft.plugin.hooks import Hook, install
from echodraft.plugin.sglang import hooks


def kda_hooks(flags: Flags) -> tuple[Hook, ...]:
    """The hooks that the two KDA flags ask for."""
    if flags.kda_parallel_gates:
        return hooks.KDA_PARALLEL_GATE_HOOKS
    return hooks.KDA_HOOKS if flags.kda_value_block_size else ()


def install_on_npu(flags: Flags) -> None:
    """Raises `StartupError` now, or while SGLang resolves its arguments if a hook did not take."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.utils import is_npu

    if not is_npu():
        return
    libdevice = hooks.LIBDEVICE_HOOKS if flags.npu else ()
    check_hooks = install(libdevice + kda_hooks(flags), hooks.apply_hook)

    @register_resolution_hook("handle_npu_backends")
    def check(server_args: Any, resolve_stock: Callable[[Any], None]) -> None:
        check_hooks()
        resolve_stock(server_args)
