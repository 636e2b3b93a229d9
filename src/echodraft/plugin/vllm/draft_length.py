"""Fit the default draft length to the model, its backends and the scheduler's token budget."""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from echodraft.flags import Flags
from echodraft.plugin.vllm import flags_of, head_steps
from echodraft.plugin.vllm.backend_table import (
    CHOOSE_THEIR_BACKEND,
    COMMON_MODELS,
    LONG_DRAFT_BACKENDS,
    OWN_MODEL_STATES,
)
from echodraft.plugin.vllm.backends import (
    is_recurrent,
    module_of,
    replays_gdn_states,
    unchecked_options,
)
from echodraft.plugin.vllm.disaggregation import shares_state_sized_by_draft
from echodraft.plugin.vllm.hooks import DEFAULT_LENGTH_HOOKS, install_once
from echodraft.plugin.vllm.sizing import LONG_DRAFT_TOKENS, SHORT_DRAFT_TOKENS, short_width

# A recurrent layer holds a state for every draft token of every request, drafted or not.
_RECURRENT_DRAFT_TOKENS = 3
_GDN_REPLAY_DRAFT_TOKENS = 7  # vLLM refuses a longer draft
_WARM_UP_WIDTHS = 7  # vLLM's warm-up runs a request to nearly this many full widths
_COMMON_CACHES = "auto", "float", "bfloat", "fp8", "int", "nvfp4"  # the rest choose a backend


def allocated_length(spec: Any, flags: Flags) -> int | None:
    """What ECHODRAFT_MAX_DRAFT asks for. A pause asks for none, and `set_default` deals with it.

    A server that starts paused keeps room to go on, if a file of live flags could tell it to.
    """
    if flags.max_draft == 0 and not flags.live_flags:
        install_once(DEFAULT_LENGTH_HOOKS)
        spec.is_paused_for_good = True
    return flags.max_draft or None


def defer_default(spec: Any) -> None:
    """The scheduler's configuration does not exist yet. Until then, the length is one that no
    check on the way refuses."""
    install_once(DEFAULT_LENGTH_HOOKS)
    spec.num_speculative_tokens = spec.num_speculative_tokens or 1
    spec.awaits_default_length = spec.length_is_default = True


def has_default_length(vllm_config: Any) -> bool:
    """Whether the plugin chose the draft length, with no option or flag to go by."""
    return getattr(vllm_config.speculative_config, "length_is_default", False)


def set_default(original: Callable[..., None], vllm_config: Any) -> None:
    """Around `VllmConfig.__post_init__`, which derives much from the length."""
    if (spec := vllm_config.speculative_config) is not None:
        if vars(spec).pop("awaits_default_length", False):
            spec.num_speculative_tokens = max(min(_limits(vllm_config)), head_steps(vllm_config), 1)
        is_paused = vars(spec).pop("is_paused_for_good", False)
        if is_paused and not shares_state_sized_by_draft(vllm_config):
            spec.num_speculative_tokens, spec.head_steps = 1, min(head_steps(vllm_config), 1)
    original(vllm_config)


def _limits(config: Any) -> Iterator[int]:
    if shares_state_sized_by_draft(config):
        # The other instance has a budget and graphs of its own, and must reach the same length.
        yield head_steps(config) or _RECURRENT_DRAFT_TOKENS
        return
    if replays_gdn_states(config):
        yield _GDN_REPLAY_DRAFT_TOKENS
    if schedule := config.speculative_config.num_speculative_tokens_per_batch_size:
        yield min(max(length for *_, length in schedule), SHORT_DRAFT_TOKENS)
        return
    if steps := head_steps(config):
        yield from _limits_with_a_head(config, steps)
    short = least_width(config) - 1
    if _pays_only_for_verified_rows(config):
        room = config.model_config.max_model_len // _WARM_UP_WIDTHS
        room = min(room, token_budget(config.scheduler_config) // 2)
        yield max(min(LONG_DRAFT_TOKENS, room - 1), short)
    else:
        yield short
    if _keeps_a_state_for_each_token(config):
        yield _RECURRENT_DRAFT_TOKENS
    # If no graph could hold one request's draft, vLLM would capture none for decoding.
    compilation = config.compilation_config
    for largest in (
        max(compilation.cudagraph_capture_sizes or [0]),
        compilation.max_cudagraph_capture_size,
        compilation.max_decode_cudagraph_capture_tokens,
    ):
        if largest:
            yield largest - 1


def _limits_with_a_head(config: Any, steps: int) -> Iterator[int]:
    """A step of the head's own length must cost what it does with the head alone."""
    is_fixed = unchecked_options(config) or not flags_of(config).trim
    if is_fixed or _keeps_a_state_for_each_token(config):
        yield steps
    if has_native_indexer(config, steps):
        lengths = range(steps, max(steps, SHORT_DRAFT_TOKENS) + 1)
        yield max(length for length in lengths if has_native_indexer(config, length))


def has_native_indexer(config: Any, length: int) -> bool:
    """Whether a sparse indexer takes a request's rows together, on a server with drafts this long.
    If not, it reads its KV again for each row, in steps of any width."""
    if not hasattr(config.model_config.hf_text_config, "index_topk"):
        return False
    from vllm.v1.attention.backends.mla import indexer

    return bool(indexer._supports_native_decode(1 + length))


def _pays_only_for_verified_rows(config: Any) -> bool:
    """Whether the plugin is sure to trim, and the scheduler to reserve by the load.

    The backends are chosen only as the model loads, so any doubt about them is a no.
    """
    flags, model, attention = flags_of(config), config.model_config, config.attention_config
    named = {attention.backend, *attention.backend_per_kind.values()} - {None}
    package, _, name = module_of(model).rpartition(".")
    return (
        flags.enabled
        and flags.trim
        and not config.speculative_config.enable_adaptive_verification
        and config.lora_config is None  # vLLM asks for a budget that holds every full draft
        and not unchecked_options(config)
        and current_platform.device_type in ("cuda", "cpu")  # ROCm's is "cuda" too
        and package.startswith(COMMON_MODELS)
        and name not in OWN_MODEL_STATES
        and not name.startswith(CHOOSE_THEIR_BACKEND)
        # Some decode kernels of MLA take 8 tokens a request, and its rows are seldom free.
        and not (model.use_mla or model.is_encoder_decoder or is_recurrent(model))
        and config.cache_config.cache_dtype.startswith(_COMMON_CACHES)
        and all(backend.name in LONG_DRAFT_BACKENDS for backend in named)
        and not any(backend.is_overridden() for backend in AttentionBackendEnum)
    )


def describe_capacity(config: Any, reserves_by_load: bool) -> list[str]:
    """What the draft length costs in concurrent requests, for the start-up line."""
    scheduler, width = config.scheduler_config, config.uniform_decode_query_len
    costs = []
    fit = token_budget(scheduler) // width
    if fit < _max_requests(scheduler) and not reserves_by_load:
        costs.append(f"the token budget holds {fit} of {_max_requests(scheduler)} requests a step")
    if width > 1 and _keeps_a_state_for_each_token(config):
        costs.append(f"each request holds {width} recurrent states")
        if width == 1 + head_steps(config):
            costs.append("ECHODRAFT_MAX_DRAFT buys a longer draft than the head's with more")
    if shares_state_sized_by_draft(config):
        length = config.num_speculative_tokens
        costs.append(f"instances that share its KV cache need a draft length of {length} too")
    return costs


def least_width(config: Any) -> int:
    """What the scheduler can reserve for each request at any load."""
    scheduler = config.scheduler_config
    short = short_width(token_budget(scheduler), _max_requests(scheduler))
    return max(short, 1 + head_steps(config))


def token_budget(scheduler: Any) -> int:
    return scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens


def _max_requests(scheduler: Any) -> int:
    return scheduler.max_num_active_seqs or scheduler.max_num_seqs


def _keeps_a_state_for_each_token(config: Any) -> bool:
    return is_recurrent(config.model_config) and not config.cache_config.use_replayssm
