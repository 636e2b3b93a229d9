"""vLLM's start-up with our method, as far as it goes without a model."""

from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.releases import core_runs_alone
from echodraft.plugin.vllm import hooking, processes
from echodraft.plugin.vllm.config.method import check_device


def find_device() -> str:
    load_general_plugins()
    if not current_platform.device_type:
        raise StartupError("vLLM finds no device. Check the driver, and that vLLM is built for it.")
    return current_platform.device_type


def start_up(device: str) -> str:
    """Returns the backend that would draft."""
    check_device()  # before the imports, which need vLLM's own model runner
    from echodraft.plugin.vllm.worker.speculator import choose_backend

    flags = read_flags()
    if core_runs_alone("vllm", flags.check_version):
        hooking.install(processes.CORE, flags)
    else:
        stages = processes.DRAFT_LENGTH + processes.ARGUMENTS + processes.ENGINE + processes.WORKER
        hooking.install(stages + processes.JOINT_WORKER * flags.joint, flags)
    return choose_backend(flags.backend, device)
