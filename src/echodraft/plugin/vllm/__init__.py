"""The vLLM plugin. Each vLLM process calls `register` before it reads its arguments."""

import contextlib
import logging
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from echodraft.flags import FlagError, Flags, read_flags, settings
from echodraft.plugin.releases import SUPPORTED

METHOD = "echodraft"
# With ECHODRAFT_JOINT=1, the method of a draft head becomes one of these.
JOINT_METHODS = {
    "echodraft+eagle": "JointEagleConfig",
    "echodraft+eagle3": "JointEagle3Config",
    "echodraft+mtp": "JointMTPConfig",
    "echodraft+gemma4_mtp": "JointGemma4Config",
}


def register() -> None:
    """The `vllm.general_plugins` entry point. By default it only makes our methods known."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        logging.getLogger("vllm.echodraft").warning(
            "vllm %s takes no custom speculative method: echodraft needs vllm%s",
            metadata.version("vllm"),
            SUPPORTED["vllm"],
        )
        return
    with contextlib.suppress(FlagError):  # raised again if the method is used
        flags = read_flags()
        if flags.enabled and flags.npu:
            _repair_libdevice()
    register_speculative_method(METHOD, f"{__name__}.config.EchodraftConfig")
    # A worker on another machine may not have the flag.
    for method, config in JOINT_METHODS.items():
        register_speculative_method(method, f"{__name__}.joint_config.{config}")
    if _may_want_joint_drafting():
        from echodraft.plugin.vllm.hooks import JOINT_ARGUMENT_HOOKS, install_once

        install_once(JOINT_ARGUMENT_HOOKS)


def is_ours(vllm_config: Any) -> bool:
    """Our hooks stay in a process, which may go on to start an engine that does not use them."""
    spec = vllm_config.speculative_config
    return spec is not None and (spec.custom_method == METHOD or head_steps(vllm_config) > 0)


def flags_of(vllm_config: Any) -> Flags:
    """The flags of the process that read the command. Ray gives a worker another environment."""
    flags: Flags = vllm_config.speculative_config.echodraft_flags
    return flags


def head_steps(vllm_config: Any) -> int:
    """The length of the draft head's own drafts, or 0 without joint drafting."""
    return int(getattr(vllm_config.speculative_config, "head_steps", 0))


def _may_want_joint_drafting() -> bool:
    """A bad flag must then stop the server, and not just leave the head on its own."""
    flags = {setting.name: setting.value or setting.error for setting in settings()}
    return bool(flags["ECHODRAFT"] and flags["ECHODRAFT_JOINT"])


def _repair_libdevice() -> None:
    from vllm.platforms import current_platform

    if current_platform.device_type == "npu" and find_spec("triton"):
        from echodraft.plugin.vllm.hooks import LIBDEVICE_HOOKS, install_once

        install_once(LIBDEVICE_HOOKS)
