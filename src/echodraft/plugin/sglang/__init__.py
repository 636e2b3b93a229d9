"""The SGLang plugin. Each SGLang process calls `register` before it reads its arguments."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from echodraft.flags import FlagError, Flags, read_flags
from echodraft.plugin.hooks import StartupError, install
from echodraft.plugin.releases import check_engine_version
from echodraft.plugin.sglang import processes
from echodraft.plugin.sglang.patching import apply_hook

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs


def register() -> None:
    """The `sglang.srt.plugins` entry point."""
    # SGLang logs a plugin's exceptions and carries on without it. Only SystemExit gets through.
    try:
        flags = read_flags()
    except FlagError as error:
        raise SystemExit(f"echodraft: {error}") from None
    if not flags.enabled:
        return
    try:
        check_engine_version("sglang", flags.check_version)
        _extend_engine(flags)
    except StartupError as error:
        if flags.joint or _wants_kda(flags):
            raise SystemExit(str(error)) from None
        _refuse_ngram(error)
        return
    try:
        _mend_npu_kernels(flags)
    except StartupError as error:
        raise SystemExit(str(error)) from None


def _extend_engine(flags: Flags) -> None:
    try:
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.utils import is_npu

        from echodraft.plugin.sglang.config.arguments import resolve_arguments
        from echodraft.plugin.sglang.config.plain_defaults import EARLY_STEPS

        ascend = processes.EVERY_PROCESS_ON_ASCEND if is_npu() else ()
        check_hooks = install(processes.EVERY_PROCESS + ascend, flags, apply_hook)
        last_step = {"handle_speculative_decoding": partial(resolve_arguments, check_hooks)}
        for step, around in (EARLY_STEPS | last_step).items():
            register_resolution_hook(step)(around)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"echodraft cannot extend SGLang's argument resolution: {error}. "
            "Set ECHODRAFT=0 to run the stock engine."
        ) from error


def _wants_kda(flags: Flags) -> bool:
    return flags.kda_parallel_gates or flags.kda_value_block_size > 0


def _mend_npu_kernels(flags: Flags) -> None:
    """Raises `StartupError` now, or while SGLang resolves its arguments if a hook did not take."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.utils import is_npu

    if not is_npu():
        return
    libdevice = processes.LIBDEVICE if flags.npu else ()
    check_hooks = install(
        libdevice + (processes.KDA if _wants_kda(flags) else ()), flags, apply_hook
    )

    def check(server_args: "ServerArgs", resolve_stock: Callable[["ServerArgs"], None]) -> None:
        check_hooks()
        resolve_stock(server_args)

    register_resolution_hook("handle_npu_backends")(check)


def _refuse_ngram(error: StartupError) -> None:
    """Stop a server that asks for NGRAM, and leave any other alone."""
    if any(argument.upper().rpartition("=")[2] == "NGRAM" for argument in sys.argv):
        raise SystemExit(str(error))

    # The arguments may also come from a file or from Python.
    def refuse(original: Callable[..., type], algorithm: Any, *args: Any, **kwargs: Any) -> type:
        if algorithm.is_ngram():
            raise error
        return original(algorithm, *args, **kwargs)

    apply_hook("sglang.srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", refuse)
