"""Which shapes of verify step a server allows, and why. Anything unknown gets the stock shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.model_config import AttentionArch
from sglang.srt.configs.model_execution import ModelRole, model_execution_config
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import require_mlp_sync
from sglang.srt.model_executor.cuda_graph_config import Backend as GraphBackend
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import (
    attention_backends,
    get_device,
    get_disagg,
    get_exec,
    get_spec,
)

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.backends import (
    NAMES,
    STATE,
    UNKNOWN,
    UNTESTED,
    VERIFY_KERNELS,
    parts_of,
    row_of,
    shipped_name,
)
from echodraft.plugin.sglang.graph_sizes import joint_widths, step_widths
from echodraft.plugin.sglang.options import fixed_width_options
from echodraft.policy.shape import Shape

# Only the configurations of models with n-gram embeddings have these fields.
NGRAM_LAYER_FIELDS = "ple_layer_ids", "engram_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """A width counts a request's last committed token.

    Attributes:
        backend: The name of the attention backend that verifies.
        min_width, max_width: The range of verify widths. Stock NGRAM has only the widest.
        because: Why the range does not start at 1, if that is so.
        decodes: Whether a step with no draft is a plain decode step, whatever that range.
        shape: The most that a step may be.
        not_ragged: Why that is no more than one width a step, if it is so.
        dense: Whether attention pads ragged rows to the full width.
        trees: Whether a draft may branch.
        full_mask: When anything reads the mask's columns for the context.
        head_width: In joint drafting, that of the head's chain, for which the engine was set up.
        limited_width: The widest that ECHODRAFT_MAX_DRAFT allows, if that is under the head's.
    """

    backend: str
    min_width: int
    max_width: int
    because: str | None
    decodes: bool
    shape: Shape
    not_ragged: str | None
    dense: bool
    trees: bool
    full_mask: str
    head_width: int | None = None
    limited_width: int | None = None

    @property
    def own_width(self) -> int:
        """That of the engine's own backend and graphs."""
        return self.head_width or self.max_width

    @property
    def widths(self) -> tuple[int, ...]:
        """Those that a whole batch may have."""
        ragged = self.shape >= Shape.RAGGED and not self.dense
        if self.head_width is None:
            wanted = {*step_widths(self.max_width, ragged=ragged, trees=self.trees)}
        else:
            wanted = {*joint_widths(self.head_width, self.max_width), self.limited_width or 1}
        return tuple(w for w in sorted(wanted) if w >= self.min_width or (w == 1 and self.decodes))

    def reads_full_mask(self) -> bool:
        """For the current step, since the narrowest widths run at breadth 1."""
        branching = get_spec().speculative_eagle_topk > 1
        return self.full_mask == "always" or (self.full_mask == "for trees" and branching)


def verify_backend(backends: tuple[str | None, str | None], mode: str) -> str:
    """The name of the backend that `--speculative-attention-mode` verifies on."""
    prefill, decode = backends
    return str(decode if mode == "decode" else prefill)


def verifying_part(model_runner: Any) -> Any:
    """A model may put a backend of its own around, or in the place of, the one that was named."""
    return model_runner.attn_backend.resolve(ForwardMode.TARGET_VERIFY)


def has_sliding_window(model_config: Any) -> bool:
    switched_on = getattr(model_config.hf_text_config, "use_sliding_window", True)
    return bool(model_config.sliding_window_size and switched_on)


def model_takes_trees(model_config: Any) -> bool:
    # A window is counted from a node's row and not from its depth, or else is read again for
    # each node. Some MLA kernels ignore the mask, and most recurrent layers follow only a chain.
    windowed = model_config.attention_chunk_size or has_sliding_window(model_config)
    return (
        model_config.attention_arch == AttentionArch.MHA
        and not windowed
        and not model_config.is_encoder_decoder
        and mambaish_config(model_config) is None
    )


def allowed_shapes(model_runner: Any, trim: bool = True) -> Shapes:
    """What a loaded server allows, once it has its backend. Its graphs may then allow less."""
    spec, model_config = get_spec(), model_runner.model_config
    name = verify_backend(attention_backends(), spec.speculative_attention_mode)
    parts = parts_of(model_runner.attn_backend)
    verifier = verifying_part(model_runner)
    named, actual = NAMES.get(name, UNKNOWN), row_of(verifier)
    known = all(row_of(part) is not UNKNOWN for part in parts)

    widest = spec.speculative_num_draft_tokens
    fixing = [
        *fixed_by_options(model_runner, trim),
        *(reason for part in parts for reason in _kernel_limits(part)),
    ]
    if named is UNKNOWN:
        fixing.append(f"{name} {UNKNOWN.why}")
    decodes = not fixing and all(row_of(part).decodes for part in parts)
    if model_config.attention_arch == AttentionArch.MLA and actual.min_width and not actual.mla:
        fixing.append(f"MLA on {name} {UNTESTED}")
    floors: list[tuple[int, str | None]] = [(1, None), *((widest, reason) for reason in fixing)]
    for part in parts:
        row = row_of(part)
        floors.append((row.min_width or widest, f"{type(part).__name__} {row.why}"))
    min_width, because = max(floors, key=lambda floor: floor[0])
    not_ragged = because or next(_ragged_limits(model_runner, name, verifier), None)
    if not not_ragged:
        shape = Shape.DEVICE if actual.ragged == "device" else Shape.RAGGED
    else:
        shape = Shape.UNIFORM if decodes or min_width < widest else Shape.FIXED
    return Shapes(
        backend=name,
        min_width=min_width,
        max_width=widest,
        because=because,
        decodes=decodes,
        shape=shape,
        not_ragged=not_ragged,
        dense=actual.dense,
        trees=(
            spec.speculative_eagle_topk > 1
            and known
            and "never" not in (named.trees, actual.trees)
            and model_takes_trees(model_config)
            and model_runner.sliding_window_size in (None, -1)
        ),
        full_mask=_full_mask({named.full_mask, actual.full_mask if known else "always"}),
    )


def fixed_by_options(model_runner: Any, trim: bool) -> Iterator[str]:
    """The reasons for the stock width that do not depend on a backend."""
    if not trim:
        yield "ECHODRAFT_TRIM=0"
    yield from fixed_width_options()
    yield from _server_limits(model_runner)
    yield from _model_limits(model_runner)


def check_ragged_mode(not_ragged: str | None) -> None:
    """Stock NGRAM ignores `SGLANG_RAGGED_VERIFY_MODE`. Here `static` and `compact` are obeyed."""
    mode = envs.SGLANG_RAGGED_VERIFY_MODE.get()
    if mode == "cap-accept":
        cause = "it computes rows that it may not accept, and echodraft leaves those out"
    elif mode == "compact" and not_ragged:
        cause = not_ragged
    else:
        return
    raise StartupError(
        f"echodraft cannot follow SGLANG_RAGGED_VERIFY_MODE={mode}: {cause}. Unset the variable, "
        "and each request gets its own length wherever that is possible."
    )


def _ragged_limits(model_runner: Any, name: str, verifier: Any) -> Iterator[str]:
    mode, graph = envs.SGLANG_RAGGED_VERIFY_MODE, get_exec().graph
    has_graphs = _graph_runner(model_runner) is not None or (
        graph.cuda_graph_config and graph.cuda_graph_config.decode.backend != GraphBackend.DISABLED
    )
    ragged, model_config = row_of(verifier).ragged, model_runner.model_config
    if mode.is_set() and mode.get() == "static":
        yield "SGLANG_RAGGED_VERIFY_MODE=static"
    for part in parts_of(model_runner.attn_backend):
        if shipped_name(part) in STATE and row_of(part).ragged == "never":
            yield f"{type(part).__name__} takes no ragged rows"
    if ragged == "host":
        if has_graphs:
            yield f"{name} takes ragged rows only without graphs"
    elif ragged == "never" or not getattr(verifier, "supports_ragged_verify_graph", False):
        yield f"{name} takes no ragged rows"
    yield from _switched_on(verifier, name, row_of(verifier).uniform_by)
    windowed = model_runner.sliding_window_size not in (None, -1)
    if model_config.attention_chunk_size or (
        windowed and model_config.attention_arch == AttentionArch.MLA
    ):
        yield "the model's local attention needs whole windows of rows"
    if model_runner.lora_manager is not None:
        yield "LoRA finds a request's rows by the width"
    if require_mlp_sync():
        yield "the ranks count their gathered rows by the width"
    if has_graphs and graph.disable_cuda_graph_padding:
        yield "--disable-cuda-graph-padding leaves no graph for most totals"


def _graph_runner(model_runner: Any) -> Any:
    """`None` if there are no decode graphs, or none yet.

    SGLang sets both attributes as it captures. After that `StepRunners` reads the runner with no
    default, so a renamed attribute stops start-up.
    """
    runner = getattr(model_runner, "decode_cuda_graph_runner", None)
    return None if runner is getattr(model_runner, "eager_runner", None) else runner


def _full_mask(backends_read: set[str]) -> str:
    if get_device().device == "cpu":
        return "never"
    if get_exec().features.enable_watermark or get_exec().overlap.enable_two_batch_overlap:
        return "always"
    return max(backends_read, key=("never", "for trees", "always").index)


def _server_limits(model_runner: Any) -> Iterator[str]:
    graphs = _graph_runner(model_runner)
    if get_disagg().disaggregation_mode == "prefill":
        yield "a prefill server verifies nothing"
    if graphs is None:
        return
    if shipped_name(graphs) != "DecodeCudaGraphRunner":
        yield f"{type(graphs).__name__} {UNTESTED}"
    if model_runner.lora_manager is not None:
        yield "the LoRA backend keeps graph buffers for one width"


def _model_limits(model_runner: Any) -> Iterator[str]:
    model_config = model_runner.model_config
    if model_config.attention_arch.name not in ("MHA", "MLA", "SSM"):
        yield f"{model_config.attention_arch.name} is not a kind of model that echodraft knows"
    if model_config.is_encoder_decoder:
        yield f"cross-attention {UNTESTED}"
    if model_config.use_ngram_embedding or any(
        getattr(model_config.hf_text_config, layers, None) for layers in NGRAM_LAYER_FIELDS
    ):
        yield "the model's n-gram embeddings keep a history outside its backends"


def verify_kernel_limit(option: str) -> str | None:
    """Why the kernel that this option chooses needs the stock width, if it does."""
    if option == "mamba_backend":
        kernel = get_exec().mamba.mamba_backend
    # The option may be unset, or name a kernel that this device lacks.
    elif linear := model_execution_config(ModelRole.TARGET).linear_attn_backends:
        kernel = linear.verify.value
    else:
        return None
    why = VERIFY_KERNELS[option].get(kernel, "is not one that echodraft knows")
    return why and f"{kernel} kernel {why}"


def _kernel_limits(backend: Any) -> Iterator[str]:
    row, name = row_of(backend), type(backend).__name__
    if row.verify_kernels and (why := verify_kernel_limit(row.verify_kernels)):
        yield f"{name}'s {why}"
    if name in STATE and name != "GDNAttnBackend" and get_exec().mamba.enable_linear_replayssm_spec:
        yield f"{name}'s ReplaySSM ring {UNTESTED}"
    yield from _switched_on(backend, name, row.fixed_by)


def _switched_on(backend: Any, name: str, switches: tuple[tuple[str, str], ...]) -> Iterator[str]:
    """A switch that is missing counts as on, since SGLang may only have renamed it."""
    for attribute, why in switches:
        if not hasattr(backend, attribute):
            yield f"{name} lacks {attribute}, by which echodraft tells whether it {why}"
        elif getattr(backend, attribute):
            yield f"{name} {why}"
