"""The vLLM plugin. Each vLLM process calls `register` before it reads its arguments.

The core (`config.method` and `worker.speculator`) drafts through vLLM's official speculator
interface. On a supported release, hooks add trimming, scopes, predictions, seeds and metrics.
"""

import contextlib
import logging
from importlib.util import find_spec

from echodraft.flags import FlagError, Flags, read_flags, settings
from echodraft.plugin.releases import SUPPORTED, core_refusal, core_runs_alone, installed_version

METHOD = "echodraft"
# On a release that is newer than the supported ones, the method becomes this one.
CORE_METHOD = "echodraft-core"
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
            installed_version("vllm"),
            SUPPORTED["vllm"],
        )
        return
    with contextlib.suppress(FlagError):  # raised again if the method is used
        _repair_libdevice(read_flags())
    register_speculative_method(METHOD, f"{__name__}.config.method.EchodraftConfig")
    register_speculative_method(CORE_METHOD, f"{__name__}.config.method.CoreConfig")
    # A worker on another machine may not have the flag.
    for method, config in JOINT_METHODS.items():
        register_speculative_method(method, f"{__name__}.config.joint.{config}")
    # A bad flag must stop a server that asks for joint drafting, not leave the head on its own.
    given = {setting.name: setting.value or setting.error for setting in settings()}
    if given["ECHODRAFT"] and given["ECHODRAFT_JOINT"]:
        _prepare_joint_drafting(check_version=bool(given["ECHODRAFT_CHECK_VERSION"]))


def _prepare_joint_drafting(check_version: bool) -> None:
    from echodraft.plugin.vllm import hooking, processes

    if core_runs_alone("vllm", check_version):
        raise core_refusal("joint drafting", "Unset ECHODRAFT_JOINT to run the draft head alone")
    hooking.install(processes.JOINT_ARGUMENTS, Flags(joint=True))


def _repair_libdevice(flags: Flags) -> None:
    from vllm.platforms import current_platform

    is_npu = flags.enabled and flags.npu and current_platform.device_type == "npu"
    if is_npu and find_spec("triton"):
        from echodraft.plugin.vllm import hooking, processes

        hooking.install(processes.NPU, flags)
