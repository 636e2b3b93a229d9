"""The widths of a server that drafts jointly. Where another is not known to be safe, the head's.

SGLang is configured for the head's own width. Like its adaptive EAGLE, we have it size its pools
for a wider one, which must be chosen before any attention backend exists.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.layers.dp_attention import require_mlp_sync
from sglang.srt.runtime_context import (
    attention_backends,
    get_device,
    get_exec,
    get_lora,
    get_parallel,
    get_spec,
    max_speculative_num_draft_tokens,
)

from echodraft.flags import Flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.backends import NAMES, UNKNOWN, UNTESTED, VERIFY_KERNELS, row_of
from echodraft.plugin.sglang.draft_length import narrows_mla, widest_step
from echodraft.plugin.sglang.shapes import (
    Shapes,
    allowed_shapes,
    fixed_by_options,
    verify_backend,
    verify_kernel_limit,
)
from echodraft.policy.ranks import on_first_rank
from echodraft.policy.shape import Shape


def reserve_widest(model_runner: Any, draft_runner: Any, flags: Flags) -> str | None:
    """Call it before the pools are allocated. Returns why only the head's width is safe, if so."""
    spec = get_spec()
    if because := next(_early_limits(model_runner, draft_runner, flags), None):
        return because
    widest = on_first_rank(get_parallel().tp_group, widest_step, model_runner.server_args, flags)
    if mambaish_config(model_runner.model_config) is not None:
        widest = min(widest, get_exec().mamba.mamba_track_interval)  # a step may cross only one
    spec._set("max_speculative_num_draft_tokens", max(widest, spec.speculative_num_draft_tokens))
    return None


def check_fixed_width(because: str | None, flags: Flags) -> None:
    """No step there shows what ours cost, so they cannot be skipped where they do not pay."""
    if because and flags.max_draft is None:
        steps = get_spec().speculative_num_steps
        raise StartupError(
            f"echodraft cannot draft jointly: only the head's own width is safe ({because}). It "
            "could only replace some of the head's tokens, and not measure whether that pays. Set "
            f"ECHODRAFT_MAX_DRAFT={steps} to do so in every step, or unset ECHODRAFT_JOINT."
        )


def joint_shapes(worker: Any, because: str | None, flags: Flags) -> Shapes:
    """Once the backends exist. `because` is what `reserve_widest` returned."""
    runner, own = worker.target_worker.model_runner, worker.speculative_num_draft_tokens
    widest = max_speculative_num_draft_tokens()
    # Past any step, so that a backend's least width cannot be taken for the stock one.
    with get_spec().override(speculative_num_draft_tokens=widest + 1):
        shapes = allowed_shapes(runner, flags.trim)
    if shapes.min_width > widest:
        because = because or shapes.because
    because = because or next(_head_limits(worker.draft_worker, runner), None)
    if because and widest > own and mambaish_config(runner.model_config) is not None:
        raise StartupError(
            f"echodraft has laid out this model's states for drafts of {widest - 1} tokens, but "
            f"only the head's length is safe: {because}. Set ECHODRAFT_MAX_DRAFT={own - 1}."
        )
    shapes = replace(shapes, head_width=own, decodes=False, trees=False, dense=False)
    if because:
        return replace(shapes, min_width=own, max_width=own, because=because, shape=Shape.FIXED)
    limit = flags.max_draft
    return replace(
        shapes,
        max_width=widest,
        shape=Shape.UNIFORM,
        limited_width=limit + 1 if limit and limit < own else None,
    )


def _early_limits(model_runner: Any, draft_runner: Any, flags: Flags) -> Iterator[str]:
    yield from fixed_by_options(model_runner, flags.trim)
    spec = get_spec()
    name = verify_backend(attention_backends(), spec.speculative_attention_mode)
    for runner, backend in (
        (model_runner, name),
        (draft_runner, draft_runner.draft_attention_backend or name),
    ):
        row = NAMES.get(backend, UNKNOWN)
        if row.min_width is None:
            yield f"{backend} {row.why}"
        elif runner.use_mla_backend and not narrows_mla(backend):
            yield f"MLA on {backend} {UNTESTED}"
    if get_lora().enable_lora:
        yield "LoRA keeps buffers for one width"
    if get_exec().features.enable_watermark:
        yield "the watermark keeps buffers for one width"
    dispatches = {get_exec().moe.moe_a2a_backend, spec.speculative_moe_a2a_backend}
    if require_mlp_sync() or dispatches - {None, "none"}:
        yield "MoE dispatch has room for the head's rows alone"
    if get_device().device == "xpu":
        yield f"XPU graphs {UNTESTED.replace('has', 'have')}"
    if mambaish_config(model_runner.model_config) is not None:
        yield from _recurrent_limits()


def _recurrent_limits() -> Iterator[str]:
    mamba = get_exec().mamba
    if get_device().device == "npu":
        yield "Ascend's recurrent layers take the width from their snapshot buffers"
    if mamba.enable_linear_replayssm_spec:
        yield f"a ReplaySSM ring under a draft head {UNTESTED}"
    for why in filter(None, map(verify_kernel_limit, VERIFY_KERNELS)):
        yield f"the recurrent layers' {why}"


def _head_limits(head: Any, model_runner: Any) -> Iterator[str]:
    backend = head.draft_extend_attn_backend
    # It is unset before the capture. After that, `JointRunners` reads it with no default.
    graphs = getattr(head, "cuda_graph_runner_for_draft_extend", None)
    if row_of(backend).min_width != 1:
        yield f"the head's {type(backend).__name__} {row_of(backend).why}"
    if graphs is not None and type(graphs).__name__ != "EAGLEDraftExtendCudaGraphRunner":
        yield f"{type(graphs).__name__} {UNTESTED}"
    if get_device().device == "npu" and not (
        backend.needs_cpu_seq_lens and model_runner.attn_backend.needs_cpu_seq_lens
    ):
        yield "without the lengths on the host, ascend takes the last step to be as wide as this"
