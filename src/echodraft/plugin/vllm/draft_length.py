"""Fit the default draft length to the model and to the scheduler's token budget."""

from collections.abc import Callable, Iterator
from typing import Any

from echodraft.drafting.config import DraftConfig

# A recurrent layer holds a state for every draft token of every request, drafted or not.
_RECURRENT_DRAFT_TOKENS = 3


def defer_default(spec: Any) -> None:
    """The scheduler's configuration does not exist yet. Until then, the length is one that no
    check on the way refuses."""
    spec.num_speculative_tokens = 1
    spec.awaits_default_length = True


def set_default(original: Callable[..., None], vllm_config: Any) -> None:
    """Around `VllmConfig.__post_init__`, which derives much from the length."""
    spec = vllm_config.speculative_config
    if spec is not None and vars(spec).pop("awaits_default_length", False):
        spec.num_speculative_tokens = max(min(_limits(vllm_config)), 1)
    original(vllm_config)


def _limits(vllm_config: Any) -> Iterator[int]:
    yield DraftConfig.max_draft_tokens
    if schedule := vllm_config.speculative_config.num_speculative_tokens_per_batch_size:
        yield max(length for *_, length in schedule)
        return
    # The async scheduler counts a full draft for every request, whatever is verified.
    scheduler = vllm_config.scheduler_config
    yield _token_budget(scheduler) // _max_requests(scheduler) - 1
    if _keeps_a_state_for_each_token(vllm_config):
        yield _RECURRENT_DRAFT_TOKENS
    # If no graph could hold one request's draft, vLLM would capture none for decoding.
    compilation = vllm_config.compilation_config
    if sizes := compilation.cudagraph_capture_sizes:
        yield max(sizes) - 1
    if largest := compilation.max_cudagraph_capture_size:
        yield largest - 1


def describe_capacity(vllm_config: Any) -> list[str]:
    """What the draft length costs in concurrent requests, for the start-up line."""
    scheduler, width = vllm_config.scheduler_config, vllm_config.num_speculative_tokens + 1
    costs = []
    if (fit := _token_budget(scheduler) // width) < _max_requests(scheduler):
        costs.append(f"the token budget holds {fit} of {_max_requests(scheduler)} requests a step")
    if _keeps_a_state_for_each_token(vllm_config):
        costs.append(f"each request holds {width} recurrent states")
    return costs


def _token_budget(scheduler: Any) -> int:
    return scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens


def _max_requests(scheduler: Any) -> int:
    return scheduler.max_num_active_seqs or scheduler.max_num_seqs


def _keeps_a_state_for_each_token(vllm_config: Any) -> bool:
    model = vllm_config.model_config
    recurrent = model.is_hybrid or model.is_attention_free
    return recurrent and not vllm_config.cache_config.use_replayssm
