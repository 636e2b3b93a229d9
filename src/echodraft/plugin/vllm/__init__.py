"""The vLLM plugin. Each vLLM process calls `register` before it reads its arguments."""

import contextlib
import logging
from importlib import metadata
from importlib.util import find_spec

from echodraft.flags import FlagError, read_flags
from echodraft.plugin.versions import SUPPORTED

METHOD = "echodraft"


def register() -> None:
    """The `vllm.general_plugins` entry point. Off an NPU, it only makes our method known."""
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:
        logging.getLogger("vllm.echodraft").warning(
            "vllm %s takes no custom speculative method: echodraft needs vllm%s",
            metadata.version("vllm"),
            SUPPORTED["vllm"],
        )
        return
    config = "EchodraftConfig"
    with contextlib.suppress(FlagError):  # raised again if the method is used
        flags = read_flags()
        if not flags.enabled:
            config = "StockConfig"
        elif flags.npu:
            _repair_libdevice()
    register_speculative_method(METHOD, f"{__name__}.config.{config}")


def _repair_libdevice() -> None:
    from vllm.platforms import current_platform

    if current_platform.device_type == "npu" and find_spec("triton"):
        from echodraft.plugin.vllm.hooks import LIBDEVICE_HOOKS, install_once

        install_once(LIBDEVICE_HOOKS)
