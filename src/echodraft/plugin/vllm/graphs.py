"""Have full graphs captured for a few draft lengths, and find out which a batch has."""

from collections.abc import Callable, Sequence
from typing import Any

from echodraft.drafting.width import width_ladder
from echodraft.flags import read_flags
from echodraft.plugin.vllm import METHOD
from echodraft.plugin.vllm.trimming import choose_trimming


def add_query_lens(
    original: Callable[..., dict[int, int]], vllm_config: Any, decode_query_len: int
) -> dict[int, int]:
    """Around `VllmConfig.get_decode_cudagraph_query_lens`: the most requests for each length."""
    lens = original(vllm_config, decode_query_len)
    spec = vllm_config.speculative_config
    if spec is None or spec.custom_method != METHOD:
        return lens
    if not choose_trimming(vllm_config, read_flags().trim, waiting_is_free=False).is_ours:
        return lens
    # A width is run for any batch that the scheduler gives that width or more.
    return lens | {
        width: max(requests for length, requests in lens.items() if length >= width)
        for width in width_ladder(decode_query_len)
        if width <= max(lens)
    }


def graph_widths(manager: Any, widths: Sequence[int], batch_size: int) -> list[int]:
    """Those of `widths` at which this many requests have a graph that a ragged batch would lose."""
    loras = max(manager.lora_capture_cases)
    return [
        width
        for width in widths
        if manager.dispatch(batch_size, batch_size * width, width, loras).uniform_token_count
    ]
