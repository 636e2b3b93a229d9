"""Add full CUDA graphs for steps that are narrower than the longest draft.

vLLM's configuration is left alone: it sizes the backends' buffers and the prefill graphs too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm.config.compilation import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

# Width 1 serves the saturated batches, in which a padded row costs as much as a real one.
_WIDTH_ONE_SHARE = 0.6
_ALIGNMENT = 8  # the stride of vLLM's own sizes, for which its kernels are tuned


def request_counts(num_graphs: int, most: int) -> list[int]:
    """At most `num_graphs` batch sizes, the last of them `most`.

    They are spaced like squares: padding is nearly free in a small batch, and in a large one it
    costs in proportion.
    """
    if most <= num_graphs:
        return [*range(1, most + 1)]
    sizes = (math.ceil(most * (index / num_graphs) ** 2) for index in range(1, num_graphs + 1))
    aligned = (size + -size % _ALIGNMENT if size > 4 * _ALIGNMENT else size for size in sizes)
    return sorted({min(size, most) for size in aligned})


def share_out_graphs(max_requests: Mapping[int, int], budget: int) -> dict[int, list[int]]:
    """The batch sizes to capture at each width, given the largest, and `budget` graphs in all."""
    widths = sorted(max_requests)[:budget]
    sizes = {}
    for left, width in zip(range(len(widths), 0, -1), widths, strict=True):
        share = _WIDTH_ONE_SHARE if width == 1 and left > 1 else 1 / left
        count = min(math.ceil(budget * share), budget - left + 1)
        sizes[width] = request_counts(count, max_requests[width])
        budget -= len(sizes[width])
    return sizes


def add_narrow_graphs(manager: Any, widths: Sequence[int]) -> None:
    """Have the runner's manager capture `widths` too, in at most as many graphs as it has
    for decoding already, and none larger."""
    stock = [d for d in manager._capture_descs.get(CUDAGraphMode.FULL, []) if d.uniform_token_count]
    if not stock:
        return
    most_tokens = max(desc.num_tokens for desc in stock)
    scheduled = manager.decode_max_reqs
    # A width is run for any batch that the scheduler gives that width or more.
    max_requests = {
        width: min(most_tokens // width, max(n for q, n in scheduled.items() if q > width))
        for width in widths
        if width < max(scheduled) and width not in scheduled and width <= most_tokens
    }
    # LoRA repeats every shape for each number of adapters, ours like vLLM's.
    budget = len({(desc.num_reqs, desc.num_tokens) for desc in stock})
    for width, sizes in share_out_graphs(max_requests, budget).items():
        narrow = CudaGraphManager(
            manager.vllm_config,
            manager.device,
            manager.cudagraph_mode,
            {width: sizes[-1]},
            manager.lora_capture_cases,
            decode_request_sizes=sizes,
        )
        manager._decode_descs |= narrow._decode_descs
        manager._capture_descs[CUDAGraphMode.FULL] += narrow._capture_descs[CUDAGraphMode.FULL]
    # Largest first, so that the rest fit into the memory that the pool then holds.
    manager._capture_descs[CUDAGraphMode.FULL].sort(key=lambda desc: -desc.num_tokens)


def graph_widths(manager: Any, widths: Sequence[int], batch_size: int) -> list[int]:
    """Those of `widths` at which this many requests have a graph that a ragged batch would lose."""
    loras = max(manager.lora_capture_cases)
    return [
        width
        for width in widths
        if manager.dispatch(batch_size, batch_size * width, width, loras).uniform_token_count
    ]


def capture_any_width(original: Callable[..., Any], builder: Any, metadata: Any) -> Any:
    """Around the Mamba builders' `build_for_cudagraph_capture`.

    It asserts that `max_query_len` is the full width, but uses it only as an upper bound.
    """
    full_width = max(metadata.max_query_len, 1 + builder.num_spec_tokens)
    return original(builder, metadata.replace(max_query_len=full_width))
