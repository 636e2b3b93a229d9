"""The SGLang plugin. Each SGLang process calls `register` before it reads its arguments."""

import sys
from functools import partial
from typing import Any

from echodraft.flags import FlagError, Flags, read_flags
from echodraft.plugin.hooks import StartupError, install
from echodraft.plugin.releases import check_engine_version
from echodraft.plugin.sglang.draft_hooks import CAPABILITY_HOOKS, FRONT_END_HOOKS
from echodraft.plugin.sglang.hooks import ASCEND_LOAD_HOOKS, CREATE_WORKER, LOAD_HOOKS, apply_hook
from echodraft.plugin.sglang.npu_kernels import install_on_npu, kda_hooks
from echodraft.plugin.sglang.output_hooks import DETOKENIZER_HOOKS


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
        if flags.joint or kda_hooks(flags):
            raise SystemExit(str(error)) from None
        _refuse_ngram(error)
        return
    try:
        install_on_npu(flags)
    except StartupError as error:
        raise SystemExit(str(error)) from None


def _extend_engine(flags: Flags) -> None:
    try:
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
        from sglang.srt.utils import is_npu

        from echodraft.plugin.sglang.arguments import resolve_arguments
        from echodraft.plugin.sglang.plain_defaults import EARLY_STEPS

        ascend = ASCEND_LOAD_HOOKS if flags.npu and is_npu() else ()
        drafting = CAPABILITY_HOOKS + FRONT_END_HOOKS if flags.drafter else ()
        check_hooks = install(LOAD_HOOKS + DETOKENIZER_HOOKS + ascend + drafting, apply_hook)
        register_resolution_hook("handle_speculative_decoding")(
            partial(resolve_arguments, check_hooks)
        )
        for step, around in EARLY_STEPS.items():
            register_resolution_hook(step)(around)
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(
            f"echodraft cannot extend SGLang's argument resolution: {error}. "
            "Set ECHODRAFT=0 to run the stock engine."
        ) from error


def _refuse_ngram(error: StartupError) -> None:
    """Stop a server that asks for NGRAM, and leave any other alone."""
    if any(argument.upper().rpartition("=")[2] == "NGRAM" for argument in sys.argv):
        raise SystemExit(str(error))

    # The arguments may also come from a file or from Python.
    def refuse(original: Any, algorithm: Any, *args: Any, **kwargs: Any) -> Any:
        if algorithm.is_ngram():
            raise error
        return original(algorithm, *args, **kwargs)

    apply_hook(CREATE_WORKER.target, refuse)
