"""Every hook that the plugin puts into vLLM. Only libdevice's come without our method."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook, install, resolve
from echodraft.plugin.triton_hooks import libdevice_hooks

_OURS = "echodraft.plugin.vllm"
RUNNER_MODULE = "vllm.v1.worker.gpu.model_runner"
_RUNNER = f"{RUNNER_MODULE}.GPUModelRunner"

# Applied as the plugin loads where vLLM finds an NPU.
LIBDEVICE_HOOKS = libdevice_hooks()

# Applied as the arguments are read, if they give no draft length.
DEFAULT_LENGTH_HOOKS = (
    Hook(
        target="vllm.config.vllm.VllmConfig.__post_init__",
        replacement=f"{_OURS}.draft_length:set_default",
        reason="a speculator must choose its draft length before the scheduler is configured",
        flag="ECHODRAFT",
        retired_by="passing the scheduler's configuration to SpeculatorConfig.configure",
    ),
)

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
        target="vllm.v1.core.sched.scheduler.Scheduler._update_after_schedule",
        replacement=f"{_OURS}.scheduling:update_after_schedule",
        reason="a prompt of one token is padded with drafts, which corrupt a recurrent state, "
        "and drafts that will not be verified take the prefills' token budget",
        flag="ECHODRAFT",
        retired_by="padding only a request with computed tokens, and budgeting by verified ones",
    ),
    Hook(
        target="vllm.v1.engine.core.EngineCore._initialize_effective_attention_block_size",
        replacement=f"{_OURS}.scheduling:ask_whether_workers_trim",
        reason="the scheduler does not know whether the backends take shorter drafts",
        flag="ECHODRAFT",
        retired_by="letting a speculator set each step's draft lengths",
    ),
    *(
        Hook(
            target=f"vllm.v1.{owner}.{method}",
            replacement=f"{_OURS}.counters:{method}",
            reason="draft tokens past a stop or the length limit count as accepted",
            flag="ECHODRAFT",
            retired_by="counting accepted tokens after the stop checks",
        )
        for owner, method in (
            ("core.sched.scheduler.Scheduler", "update_from_output"),
            ("engine.output_processor.OutputProcessor", "process_outputs"),
            ("engine.output_processor.OutputProcessor", "update_scheduler_stats"),
        )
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

# Applied in every worker, also on the pipeline stages that have no speculator.
WORKER_HOOKS = (
    Hook(
        target=f"{RUNNER_MODULE}.sort_batch_req_ids",
        replacement=f"{_OURS}.scheduling:sort_batch_req_ids",
        reason="a prefill chunk of the full width is put ahead of the decodes that have no draft",
        flag="ECHODRAFT",
        retired_by="ordering the requests that have no draft by their tokens alone",
    ),
)

# Applied by the speculator, to the model runner, so that they hold under any `worker_cls`.
RUNNER_HOOKS = (
    Hook(
        target=f"{_RUNNER}.initialize_kv_cache",
        replacement=f"{_OURS}.runner:initialize_kv_cache",
        reason="a speculator can neither see the attention backends nor ask for narrower graphs",
        flag="ECHODRAFT",
        retired_by="passing the attention groups and the graph manager to every speculator",
    ),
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
        reason="the async scheduler schedules the full length before a draft exists",
        flag="ECHODRAFT_TRIM",
        retired_by="letting a speculator set each step's draft lengths",
    ),
    Hook(
        target="vllm.v1.attention.backends.mamba_attn.BaseMambaAttentionMetadataBuilder"
        ".build_for_cudagraph_capture",
        replacement=f"{_OURS}.graphs:capture_any_width",
        reason="the Mamba builders assert that a captured step has the full width",
        flag="ECHODRAFT_TRIM",
        retired_by="dropping that assertion",
    ),
)
SAMPLING_HOOKS = (
    Hook(
        target="vllm.v1.worker.gpu.spec_decode.rejection_sampler.RejectionSampler._verify",
        replacement=f"{_OURS}.sampling:verify",
        reason="the text of a seeded request depends on its drafts",
        flag="ECHODRAFT_SAMPLING",
        retired_by="verifying a deterministic draft against the plain sampler's draws",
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
