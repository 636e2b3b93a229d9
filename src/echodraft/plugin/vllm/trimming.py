"""Choose how a server's drafts get their lengths."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

_OPTION = "async_trim"
_VALUES = ("auto", "exact", "lagged")


class Trimming(Enum):
    """The modes, each with its words for the log."""

    SCHEDULER = "the scheduler gets each draft's length"
    EXACT = "the worker waits for each draft and trims it"
    LAGGED = "the worker trims by earlier drafts and never waits for the step in flight"
    ADAPTIVE = "vLLM's adaptive verification trims by our confidences"
    OFF = "drafts are verified at full length (ECHODRAFT_TRIM=0)"
    UNSUPPORTED = "drafts are verified at full length, since some ranks do not hold them"
    STOCK_SHAPE = "drafts are verified at full length, as in stock speculation"

    @property
    def is_ours(self) -> bool:
        """Whether the plugin sets the lengths."""
        return self in (Trimming.SCHEDULER, Trimming.EXACT, Trimming.LAGGED)


def read_async_trim(options: Mapping[str, Any] | None) -> str:
    """Check `speculator_options`, and return its one option."""
    options = options or {}
    if unknown := sorted(set(options) - {_OPTION}):
        raise ValueError(f"echodraft's speculator_options take only {_OPTION!r}, got {unknown}")
    value = options.get(_OPTION, "auto")
    if value not in _VALUES:
        raise ValueError(f"{_OPTION} must be one of {', '.join(_VALUES)}, got {value!r}")
    return str(value)


def choose_trimming(vllm_config: Any, trim: bool, waiting_is_free: bool) -> Trimming:
    """`trim` is the flag. Waiting is free where the host has the drafts anyway."""
    spec, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    if spec.enable_adaptive_verification:
        return Trimming.ADAPTIVE
    if not trim:
        return Trimming.OFF
    # These ranks must agree on a step's shape, but do not all hold the same drafts.
    if (
        parallel.pipeline_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1
        or (parallel.data_parallel_size > 1 and vllm_config.model_config.is_moe)
    ):
        return Trimming.UNSUPPORTED
    if not vllm_config.scheduler_config.async_scheduling:
        return Trimming.SCHEDULER
    mode = read_async_trim(spec.speculator_options)
    exact = waiting_is_free if mode == "auto" else mode == "exact"
    return Trimming.EXACT if exact else Trimming.LAGGED
