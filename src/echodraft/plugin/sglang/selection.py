"""Switch on what the flags and the device call for in each process, and choose the worker."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.runtime_context import get_device, get_spec

from echodraft.flags import read_flags
from echodraft.platforms import ASCEND, platform_of
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang import (
    draft_hooks,
    hooks,
    joint_hooks,
    output_hooks,
    rust_front_end,
    stream_hooks,
    worker_hooks,
)
from echodraft.plugin.sglang.algorithms import is_ours, we_draft
from echodraft.plugin.sglang.launch_flags import adopt_flags, check_other_nodes

logger = logging.getLogger("echodraft")


def create_worker(original: Callable[..., type], algorithm: Any, server_args: Any) -> type:
    """Around `SpeculativeAlgorithm.create_worker`, which returns a class."""
    adopt_flags(server_args)
    if not is_ours(algorithm.name):
        return original(algorithm, server_args)
    check_other_nodes()
    ours = _prepare_ngram() if algorithm.is_ngram() else _prepare_joint()
    stock = original(algorithm, server_args)
    if ours is not None and not issubclass(ours, stock):
        raise StartupError(
            f"echodraft cannot replace {stock.__qualname__}, which a platform or another plugin "
            f"chose for {algorithm.name}. Set ECHODRAFT=0 to use that worker."
        )
    return ours or stock


def publish(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around the call that gives a process its configuration and its role."""
    context = original(*args, **kwargs)
    if kwargs["role"] == "tokenizer" and we_draft(get_spec().speculative_algorithm):
        rust_front_end.check_parser()
        prepare_front_end()
    return context


@cache
def prepare_front_end() -> None:
    hooks.install_now(draft_hooks.PREDICTION_HOOKS + stream_hooks.STREAM_HOOKS)


@cache
def _prepare_verify() -> bool:
    """Install the hooks that any of our verify steps needs. Returns whether this is Ascend."""
    flags = read_flags()
    platform = platform_of(get_device().device)
    on_ascend = flags.npu and platform is ASCEND
    if on_ascend:
        from echodraft.platforms.ascend.support import import_tree_reconstruction

        import_tree_reconstruction()
        hooks.install_now(hooks.ASCEND_IMPORT_HOOKS + hooks.ASCEND_HOOKS)
    hooks.install_now(output_hooks.STOP_HOOKS)
    if platform is not ASCEND:
        hooks.install_now(worker_hooks.WINDOW_HOOKS)
    if flags.sampling:
        hooks.install_now(output_hooks.SAMPLING_HOOKS)
    if flags.drafter:
        hooks.install_now(draft_hooks.DRAFT_HOOKS + output_hooks.COUNTER_HOOKS)
        hooks.install_now(draft_hooks.LIVE_HOOKS if flags.live_flags else ())
    return on_ascend


@cache
def _prepare_joint() -> type:
    _prepare_verify()
    if read_flags().sampling:
        hooks.install_now(joint_hooks.JOINT_SAMPLING_HOOKS)
    hooks.install_now(
        joint_hooks.JOINT_HOOKS + joint_hooks.JOINT_OVERRIDES + joint_hooks.JOINT_SEAMS
    )
    from echodraft.plugin.sglang.joint_worker import JointWorker

    return JointWorker


@cache
def _prepare_ngram() -> type | None:
    """Install the hooks. Returns our worker class, or `None` if the stock one serves."""
    on_ascend = _prepare_verify()
    from echodraft.plugin.sglang.sampling import describe_sampling

    hooks.install_now(output_hooks.CAPTURE_HOOKS + worker_hooks.BACKEND_CHECK_HOOKS)
    if read_flags().drafter:
        hooks.install_now(worker_hooks.WORKER_HOOKS + draft_hooks.RELAY_HOOKS)
        hooks.install_now(worker_hooks.WORKER_OVERRIDES)
        from echodraft.plugin.sglang.worker import EchodraftWorker

        return EchodraftWorker
    logger.info(
        "echodraft: SGLang's own drafter is active (ECHODRAFT_DRAFTER=0)%s, %s.",
        ", reduced to chains for Ascend" if on_ascend else "",
        describe_sampling(),
    )
    if on_ascend:
        hooks.install_now(worker_hooks.STOCK_CHAIN_HOOKS)
    elif get_spec().speculative_ngram_max_bfs_breadth == 1:
        hooks.install_now(worker_hooks.BREADTH_ONE_HOOKS)
    return None
