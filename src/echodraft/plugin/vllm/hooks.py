"""The hooks on vLLM's start-up, scheduler and workers. Only libdevice's come unasked.

See also `request_hooks` and `stream_hooks`.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from echodraft.plugin import patches
from echodraft.plugin.hooks import Hook, install, resolve
from echodraft.plugin.triton_hooks import libdevice_hooks
from echodraft.plugin.vllm.request_hooks import REQUEST_HOOKS

_OURS = "echodraft.plugin.vllm"
RUNNER_MODULE = "vllm.v1.worker.gpu.model_runner"
_RUNNER = f"{RUNNER_MODULE}.GPUModelRunner"
_VERIFY = "vllm.v1.worker.gpu.spec_decode.rejection_sampler.RejectionSampler._verify"

# Applied as the plugin loads where vLLM finds an NPU.
LIBDEVICE_HOOKS = libdevice_hooks()

# Applied as the arguments are read.
ARGUMENT_HOOKS = (
    Hook(
        target="vllm.engine.arg_utils.EngineArgs.create_diffusion_config",
        replacement=f"{_OURS}.config:note_explicit_options",
        reason="enable_adaptive_verification=false cannot be told from its default",
        flag="ECHODRAFT",
        retired_by="None as the default of enable_adaptive_verification",
    ),
)

# Applied as the plugin loads, with ECHODRAFT_JOINT=1.
JOINT_ARGUMENT_HOOKS = (
    Hook(
        target="vllm.engine.arg_utils.EngineArgs.create_speculative_config",
        replacement=f"{_OURS}.joint_config:join_head",
        reason="a plugin cannot add to a built-in speculative method",
        flag="ECHODRAFT_JOINT",
        retired_by="a second method in the speculative config",
    ),
)

# Applied as the arguments are read, if they give no draft length or the flags give 0.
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
    *REQUEST_HOOKS,
    Hook(
        target="vllm.v1.core.sched.output.NewRequestData.from_request",
        replacement=f"{_OURS}.scope:carry_scope",
        reason="a worker is told neither a request's cache_salt nor which choices belong together",
        flag="ECHODRAFT",
        retired_by="cache_salt and the parent request as fields of NewRequestData",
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
        target="vllm.v1.core.sched.scheduler.Scheduler.schedule",
        replacement=f"{_OURS}.scheduling:schedule",
        reason="a draft's length is reserved before the prefills of its step are known",
        flag="ECHODRAFT",
        retired_by="scheduling drafts last, from what is left of the token budget",
    ),
    Hook(
        target="vllm.v1.core.sched.scheduler.Scheduler.get_grammar_bitmask",
        replacement=f"{_OURS}.scheduling:get_grammar_bitmask",
        reason="each request gets grammar masks for the full width, however few rows are verified",
        flag="ECHODRAFT",
        retired_by="the masks' stride as a field of GrammarOutput",
    ),
    Hook(
        target="vllm.v1.engine.core.EngineCore._initialize_effective_attention_block_size",
        replacement=f"{_OURS}.scheduling:start_serving",
        reason="a speculator is not told when the warm-up ends, "
        "nor the scheduler whether the backends take shorter drafts",
        flag="ECHODRAFT",
        retired_by="letting a speculator set each step's draft lengths",
    ),
    *(
        Hook(
            target=f"vllm.v1.{owner}.{method}",
            replacement=f"{_OURS}.{module}:{method}",
            reason="draft tokens past a stop or the length limit count as accepted, "
            "and a worker's own statistics do not reach the front end",
            flag="ECHODRAFT",
            retired_by="counting accepted tokens after the stop checks, "
            "and a speculator's field in SchedulerStats",
        )
        for owner, method, module in (
            ("core.sched.scheduler.Scheduler", "update_from_output", "scheduling"),
            ("engine.output_processor.OutputProcessor", "process_outputs", "counters"),
            ("engine.output_processor.OutputProcessor", "update_scheduler_stats", "counters"),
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

# Applied in every worker, also on the pipeline stages that have no speculator. They are on the
# model runner, so that they hold under any `worker_cls`.
WORKER_HOOKS = (
    Hook(
        target=f"{RUNNER_MODULE}.sort_batch_req_ids",
        replacement=f"{_OURS}.scheduling:sort_batch_req_ids",
        reason="a prefill chunk of the full width is put ahead of the decodes that have no draft",
        flag="ECHODRAFT",
        retired_by="ordering the requests that have no draft by their tokens alone",
        patch=patches.BATCH_ORDER,
    ),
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
    Hook(
        target=f"{_RUNNER}.prepare_inputs",
        replacement=f"{_OURS}.runner:prepare_inputs",
        reason="a speculator is not told which graph a step replays",
        flag="ECHODRAFT",
        retired_by="the graph's descriptor as a field of InputBatch",
    ),
    Hook(
        target=f"{_RUNNER}.prepare_inputs",
        replacement=f"{_OURS}.exact_lengths:prepare_inputs",
        reason="a draft that is cut short can reach a prefill path, whose context lengths async "
        "scheduling overstates",
        flag="ECHODRAFT",
        retired_by="keeping every decode on the backends' decode paths",
    ),
    Hook(
        target="vllm.v1.worker.gpu_worker.Worker.disable_extensible_kv_cache",
        replacement=f"{_OURS}.speculator:disable_extensible_kv_cache",
        reason="a speculator is not told that the memory profile will size the KV cache after all",
        flag="ECHODRAFT",
        retired_by="settling the extensible KV cache before the model runner is made",
    ),
    Hook(
        target=f"{_RUNNER}.sample_tokens",
        replacement=f"{_OURS}.runner:sample_tokens",
        reason="a speculator cannot add to a step's output",
        flag="ECHODRAFT",
        retired_by="a speculator's field in ModelRunnerOutput",
    ),
    Hook(
        target=f"{_RUNNER}.execute_model",
        replacement=f"{_OURS}.runner:execute_model",
        reason="the async scheduler schedules the full length before a draft exists, "
        "and a speculator hears nothing from the scheduler",
        flag="ECHODRAFT",
        retired_by="letting a speculator set each step's draft lengths",
    ),
    Hook(
        target="vllm.v1.worker.worker_base.WorkerBase.echodraft_clear_memory",
        replacement=f"{_OURS}.runner:clear_memory",
        reason="collective_rpc reaches only a worker's methods",
        flag="ECHODRAFT",
        retired_by="an engine call that resets a speculator's state",
        adds=True,
    ),
)
# Applied on vLLM 0.35, in a worker that exchanges recurrent states through NIXL.
NIXL_HOOKS = (
    Hook(
        target="vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker"
        ".NixlBaseConnectorWorker.add_remote_agent",
        replacement=f"{_OURS}.disaggregation:add_remote_agent",
        reason="the handshake accepts a peer whose recurrent states were sized for another draft",
        flag="ECHODRAFT",
        retired_by="vLLM 0.36, whose handshake compares the states' shapes",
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
        target=f"{_RUNNER}.gather_batch_req_state",
        replacement=f"{_OURS}.runner:gather_batch_req_state",
        reason="a graph of one width is preferred to a variable-length one with fewer rows",
        flag="ECHODRAFT_TRIM",
        retired_by="dispatching to the graph with the fewest rows",
    ),
    Hook(
        target="vllm.v1.worker.gpu.structured_outputs.StructuredOutputsWorker"
        ".apply_grammar_bitmask",
        replacement=f"{_OURS}.grammar:apply_masks",
        reason="each request is taken to have grammar masks for the full width",
        flag="ECHODRAFT_TRIM",
        retired_by="the masks' stride as a field of GrammarOutput",
    ),
    Hook(
        target="vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager.capture",
        replacement=f"{_OURS}.device_lengths:capture",
        reason="under adaptive verification, FlashInfer gives up its kernels for one width",
        flag="ECHODRAFT_TRIM",
        retired_by="telling a builder in each step whether the host's lengths are exact",
    ),
    Hook(
        target="vllm.v1.attention.backends.mamba_attn.BaseMambaAttentionMetadataBuilder"
        ".build_for_cudagraph_capture",
        replacement=f"{_OURS}.graphs:capture_any_width",
        reason="the Mamba builders assert that a captured step has the full width",
        flag="ECHODRAFT_TRIM",
        retired_by="dropping that assertion",
        patch=patches.MAMBA_WIDTHS,
    ),
)
JOINT_HOOKS = (
    Hook(
        target="vllm.config.speculative.SpeculativeConfig.use_multi_module_mtp",
        replacement=f"{_OURS}.joint_config:use_multi_module_mtp",
        reason="an MTP head is taken to use a module for each token of the whole draft",
        flag="ECHODRAFT_JOINT",
        retired_by="a second method in the speculative config",
    ),
    Hook(
        target="vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager.dispatch",
        replacement=f"{_OURS}.graphs:dispatch",
        reason="a draft head looks for a graph by itself, though it reads the target's metadata",
        flag="ECHODRAFT_JOINT",
        retired_by="the graph's descriptor as a field of InputBatch",
    ),
    Hook(
        target=_VERIFY,
        replacement=f"{_OURS}.draft_logits:verify",
        reason="with probabilistic drafts, every token is taken to be a draw of the head's",
        flag="ECHODRAFT_JOINT",
        retired_by="a mask of the deterministic tokens in the rejection kernels",
    ),
    *(
        Hook(
            target=f"vllm.v1.worker.gpu.spec_decode.speculator.DraftModelSpeculator.{method}",
            replacement=f"{_OURS}.joint_speculator:JointSpeculator.{method}",
            reason=reason,
            flag="ECHODRAFT_JOINT",
            retired_by="a second method in the speculative config",
            check_only=True,
        )
        for method, reason in (
            ("load_model", "the head's logits must be marked as only part of a draft's"),
            ("set_attn", "the head's builders would read the flag that is set for the target's"),
            ("prepare_propose", "a speculator's propose is not told which requests have a seed"),
        )
    ),
)
SAMPLING_HOOKS = (
    Hook(
        target=_VERIFY,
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
