"""The vLLM plugin. Each vLLM process calls `register` before it reads its arguments."""

import contextlib
import logging
from importlib import metadata

from echodraft.flags import FlagError, read_flags
from echodraft.plugin.versions import SUPPORTED

METHOD = "echodraft"


def register() -> None:
    """The `vllm.general_plugins` entry point. Nothing else happens unless a server names us."""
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
        if not read_flags().enabled:
            config = "StockConfig"
    register_speculative_method(METHOD, f"{__name__}.config.{config}")
