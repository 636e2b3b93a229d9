"""Every hook that the plugin puts into vLLM. Only libdevice's come without our method."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook, install, resolve
from echodraft.plugin.triton_hooks import libdevice_hooks

_OURS = "echodraft.plugin.vllm"
_RUNNER = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"

# Applied as the plugin loads where vLLM finds an NPU.
LIBDEVICE_HOOKS = libdevice_hooks()

# Applied in every process.
ENGINE_HOOKS = (
    Hook(
        target="vllm.v1.core.sched.output.NewRequestData.from_request",
        replacement=f"{_OURS}.scope:carry_cache_salt",
        reason="a request's cache_salt does not reach the worker",
        flag="ECHODRAFT",
        retired_by="cache_salt as a field of NewRequestData",
        patch=patches.CACHE_SALT,
    ),
    Hook(
        target="vllm.config.vllm.VllmConfig.get_decode_cudagraph_query_lens",
        replacement=f"{_OURS}.graphs:add_query_lens",
        reason="full graphs are captured only for drafts of the full length",
        flag="ECHODRAFT",
        retired_by="letting a speculator name its decode query lengths",
    ),
    *(
        Hook(
            target=f"vllm.v1.metrics.loggers.{target}",
            replacement=f"{_OURS}.metrics:{replacement}",
            reason="vLLM does not count the steps that have no draft",
            flag="ECHODRAFT",
            retired_by="a count of draftless steps in SpecDecodingStats",
        )
        for target, replacement in (
            ("PrometheusStatLogger.record", "record_in_prometheus"),
            ("LoggingStatLogger.record", "record_for_log"),
            ("LoggingStatLogger.log", "log"),
        )
    ),
)

# Applied in the worker, to the model runner, so that they hold under any `worker_cls`.
METRICS_HOOKS = (
    Hook(
        target=f"{_RUNNER}._get_num_drafted_and_verified",
        replacement=f"{_OURS}.runner:count_drafted_and_verified",
        reason="padding counts as drafted unless it is -1, which the embedding cannot take",
        flag="ECHODRAFT",
        retired_by="num_valid_draft_tokens from the speculator",
        patch=patches.DRAFT_COUNTS,
    ),
)
TRIM_HOOKS = (
    Hook(
        target=f"{_RUNNER}.take_draft_token_ids",
        replacement=f"{_OURS}.runner:take_draft_token_ids",
        reason="the scheduler is told that every draft has the full length",
        flag="ECHODRAFT_TRIM",
        retired_by="letting a speculator set each step's draft lengths",
    ),
    Hook(
        target=f"{_RUNNER}.execute_model",
        replacement=f"{_OURS}.runner:execute_model",
        reason="the async scheduler books the full length before a draft exists",
        flag="ECHODRAFT_TRIM",
        retired_by="letting a speculator set each step's draft lengths",
    ),
)


def _wrap(target: str, replacement: Callable[..., Any]) -> None:
    owner, _, name = target.rpartition(".")
    bound = resolve(target)
    original = getattr(bound, "__func__", bound)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    is_classmethod = isinstance(bound, classmethod)
    setattr(pkgutil.resolve_name(owner), name, classmethod(wrapper) if is_classmethod else wrapper)


@functools.cache
def install_once(hooks: tuple[Hook, ...]) -> None:
    """Apply the hooks and check them, or raise `StartupError`."""
    install(hooks, _wrap)()
