"""vLLM's start-up with our method, as far as it goes without a model."""

from vllm.plugins import load_general_plugins

from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.vllm import hooks, request_hooks, stream_hooks


def find_device() -> str:
    from vllm.platforms import current_platform

    load_general_plugins()
    if not current_platform.device_type:
        raise StartupError("vLLM finds no device. Check the driver, and that vLLM is built for it.")
    return str(current_platform.device_type)


def start_up(device: str) -> str:
    """Returns the backend that would draft."""
    from echodraft.plugin.vllm.config import check_device

    check_device()  # before the imports, which need vLLM's own model runner
    from echodraft.plugin.vllm.speculator import choose_backend

    flags = read_flags()
    hooks.install_once(hooks.ARGUMENT_HOOKS)
    hooks.install_once(request_hooks.CHAT_HOOKS)
    hooks.install_once(stream_hooks.STREAM_HOOKS)
    hooks.install_once(hooks.DEFAULT_LENGTH_HOOKS)
    hooks.install_once(hooks.ENGINE_HOOKS)
    hooks.install_once(hooks.WORKER_HOOKS)
    if flags.sampling:
        hooks.install_once(hooks.SAMPLING_HOOKS)
    if flags.trim:
        hooks.install_once(hooks.TRIM_HOOKS)
    if flags.joint:
        hooks.install_once(hooks.JOINT_ARGUMENT_HOOKS)
        hooks.install_once(hooks.JOINT_HOOKS)
    return choose_backend(flags.backend, device)
