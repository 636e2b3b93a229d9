"""Which step shapes a loaded vLLM model takes. What is not known to be safe gets stock's shape."""

from collections.abc import Iterator
from typing import Any

from echodraft.plugin.vllm.backend_rules import PrefillsByHostLengths, Support, qualified_name
from echodraft.plugin.vllm.backend_table import (
    BUILDERS,
    COMPOSITE,
    MODEL_STATES,
    WIDEST_STEPS,
    WRAPPERS,
)
from echodraft.policy.shape import Shape

__all__ = [
    "BUILDERS",
    "Support",
    "backend_name",
    "declares_any_batch",
    "is_recurrent",
    "module_of",
    "replays_gdn_states",
    "supported_shape",
    "takes_unequal_widths",
    "unchecked_options",
    "widest_fast_step",
]


def supported_shape(runner: Any) -> Support:
    """The most that a runner's backends, model and options all take, and what limits it.

    Call it after `initialize_kv_cache`. It reads only what vLLM derives from the configuration
    and the kind of device, so tensor-parallel ranks agree.

    Raises:
        StartupError: If a backend would verify drafts wrongly at every shape.
    """
    limits = []
    for builder, cls in _builders(runner):
        _check_scheduling(builder)
        limits.append(_support_of(builder, cls))
    state = type(runner.model_state)
    unchecked = [] if qualified_name(state) in MODEL_STATES else [state.__name__]
    limits += (
        Support(Shape.FIXED, f"{name} is not checked at other widths")
        for name in unchecked + unchecked_options(runner.vllm_config)
    )
    no_cache = Support(Shape.FIXED, "the model has no attention or state backend")
    return min(limits, key=lambda support: support.shape, default=no_cache)


def takes_unequal_widths(runner: Any) -> bool:
    """Whether every backend is known to take decodes of unequal widths, whatever the options."""
    return all(_support_of(*each).shape >= Shape.RAGGED for each in _builders(runner))


def widest_fast_step(runner: Any) -> int:
    """The full width, or the width above which a backend changes to a slower kernel."""
    full = int(runner.decode_query_len)
    limits = (WIDEST_STEPS.get(qualified_name(cls), full) for _, cls in _builders(runner))
    return min([full, *limits])


def _builders(runner: Any) -> Iterator[tuple[Any, type]]:
    """Each metadata builder, with the class under which the table has it."""
    for groups in runner.attn_groups:
        for group in groups:
            for builder in group.metadata_builders:
                yield from _unwrap(builder, type(builder))


def _unwrap(builder: Any, cls: type) -> Iterator[tuple[Any, type]]:
    name = qualified_name(cls)
    if name in WRAPPERS:
        yield from _unwrap(builder, cls.__bases__[0])
    elif name == COMPOSITE:
        for part in builder.general_builder, builder.causal_builder:
            yield from _unwrap(part, type(part))
    else:
        yield builder, cls


def _check_scheduling(builder: Any) -> None:
    """A subclass keeps the prefill path of its bases, whatever else it changes or declares."""
    for base in type(builder).__mro__:
        if isinstance(row := BUILDERS.get(qualified_name(base)), PrefillsByHostLengths):
            row.check_scheduling(builder)


def _support_of(builder: Any, cls: type) -> Support:
    if (row := BUILDERS.get(qualified_name(cls))) is not None:
        shape, reason = row if isinstance(row, Support) else row(builder)
        return Support(shape, f"{backend_name(cls)} {reason}")
    if declares_any_batch(cls):
        return Support(Shape.RAGGED, f"{cls.__name__} declares that it takes any batch")
    return Support(Shape.FIXED, f"{cls.__name__} is not a backend that echodraft knows")


def backend_name(builder: type) -> str:
    return builder.__name__.removesuffix("Builder").removesuffix("Metadata")


def declares_any_batch(builder: type) -> bool:
    """An inherited declaration says nothing of what the subclass changed."""
    return getattr(vars(builder).get("_cudagraph_support"), "name", None) == "ALWAYS"


def unchecked_options(config: Any) -> list[str]:
    """Those in use under which only stock's shape is known to be safe."""
    parallel, attention = config.parallel_config, config.attention_config
    flashinfer_kernels = getattr(attention, "flashinfer_paged_backend", None)  # new in vLLM 0.36
    in_use = {
        # Ranks that join would take their profile while the others serve.
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        # These four split a batch, or a context, in ways of their own.
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "microbatching (--enable-dbo)": parallel.use_ubatching,
        "HiSparse": attention.hisparse_config is not None,
        # These three have kernels that are built for the full width.
        "--monokernel": config.kernel_config.monokernel,
        "--use-replayssm on KDA": config.cache_config.use_kda_recoverssm,
        "--use-replayssm on FlashInfer": config.use_flashinfer_replayssm,
        # These two replace the kernels that were checked.
        "--use-replayssm on GDN": replays_gdn_states(config),
        "--attention-backend CAKE": flashinfer_kernels == "cake",
        # Its worker asserts that only a rejected row leaves a gap in a request's positions.
        "--enable-return-routed-experts": config.aux_output_config.enabled,
    }
    return [name for name, used in in_use.items() if used]


def replays_gdn_states(config: Any) -> bool:
    """Whether ReplaySSM serves Gated DeltaNet layers, which it does with a kernel of their own."""
    has_gdn = hasattr(config.model_config.hf_text_config, "linear_key_head_dim")
    return bool(config.cache_config.use_replayssm) and has_gdn


def is_recurrent(model_config: Any) -> bool:
    return bool(model_config.is_hybrid or model_config.is_attention_free)


def module_of(model_config: Any) -> str:
    """The name of the module that has the model's class, or "" if a plugin gave the class."""
    return getattr(model_config.registry.models.get(model_config.architecture), "module_name", "")
