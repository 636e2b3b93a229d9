"""Decide whose worker serves NGRAM."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.hooks import WORKER_HOOKS, install_now

logger = logging.getLogger("echodraft")


def create_worker(original: Callable[..., type], algorithm: Any, server_args: Any) -> type:
    """Around `SpeculativeAlgorithm.create_worker`, which returns a class."""
    stock = original(algorithm, server_args)
    if not algorithm.is_ngram():
        return stock
    if not read_flags().drafter:
        logger.info("echodraft: SGLang's own drafter is active (ECHODRAFT_DRAFTER=0)")
        return stock
    worker = _our_worker()
    if not issubclass(worker, stock):
        raise StartupError(
            f"echodraft cannot replace {stock.__qualname__}, which a platform or another plugin "
            "chose for NGRAM. Set ECHODRAFT_DRAFTER=0 to use that worker."
        )
    return worker


@cache
def _our_worker() -> type:
    install_now(WORKER_HOOKS)
    from echodraft.plugin.sglang.worker import EchodraftWorker

    return EchodraftWorker
