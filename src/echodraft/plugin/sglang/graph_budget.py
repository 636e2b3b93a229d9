"""Bound a step's rows, and keep SGLang's own graphs and warm-up within that bound.

SGLang would capture every batch size at the full width. With hundreds of requests and long drafts,
the logits of such a graph alone take gigabytes that it has not reserved.
"""

import copy
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.cuda_graph_config import Phase
from sglang.srt.model_executor.runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner.base_cuda_graph_runner import (
    get_cuda_graph_batch_size_alignment,
)
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_context, get_exec, get_flags, get_schedule

from echodraft.plugin.sglang.draft_length import STOCK_REQUESTS
from echodraft.plugin.sglang.graph_scratch import GraphScratch
from echodraft.plugin.sglang.graph_sizes import GraphSizes, choose_graphs, max_step_rows
from echodraft.plugin.sglang.shapes import Shapes
from echodraft.policy.shape import Shape


def with_batch_sizes(batch_sizes: list[int]) -> Any:
    """The engine's graph configuration, with other sizes for decode graphs."""
    config = copy.deepcopy(get_exec().graph.cuda_graph_config)
    config.decode.bs = batch_sizes
    return config


class GraphBudget:
    """Make it before the engine captures, while its configuration has the stock sizes.

    Attributes:
        scratch, head_scratch: The buffers that the target's graphs share, and a draft head's.
    """

    def __init__(self, model_runner: Any) -> None:
        self._model_runner = model_runner
        configured = get_exec().graph.cuda_graph_config.decode.bs or [1]
        requests = model_runner.req_to_token_pool.size
        self._batch_sizes = sorted({min(size, requests) for size in configured})
        schedule = get_schedule()
        chunk = schedule.chunked_prefill_size or 0
        self.max_rows = max_step_rows(chunk if chunk > 0 else schedule.max_prefill_tokens or 0)
        context_len = model_runner.model_config.context_len
        self.scratch, self.head_scratch = GraphScratch(context_len), GraphScratch(context_len)

    def choose(self, shapes: Shapes) -> GraphSizes:
        runner = self._model_runner
        gathered = any(runner.decode_graph_gather_requirements())
        given = runner.server_args._cuda_graph_config_locked
        return choose_graphs(
            shapes.widths,
            self._batch_sizes,
            self.max_rows,
            ragged=shapes.shape >= Shape.RAGGED,
            dense=shapes.dense,
            default_sizes=(Phase.DECODE, "bs") not in given,
            alignment=get_cuda_graph_batch_size_alignment(gathered_buffer_required=gathered),
            padded=not get_exec().graph.disable_cuda_graph_padding,
        )

    def limit_the_widest(self, shapes: Shapes) -> None:
        """Have the engine capture only the sizes that can use the full width."""
        if len(shapes.widths) > 1 and not self._graphs_would_fix_the_width():
            sizes = self.choose(shapes).uniform[shapes.max_width]
            self.scratch.serve(self._model_runner.attn_backend)
        elif get_schedule().max_running_requests is None:
            # Only the loaded model showed that the width is fixed, so the cap is still to come.
            sizes = sorted({min(size, STOCK_REQUESTS) for size in self._batch_sizes})
        else:
            return
        get_context().override("echodraft", cuda_graph_config=with_batch_sizes(sizes))

    def _graphs_would_fix_the_width(self) -> bool:
        runner = self._model_runner
        cls = current_platform.get_graph_runner_cls() or runner._decode_cuda_graph_runner_cls()
        return (
            cls is not DecodeCudaGraphRunner
            or runner.lora_manager is not None
            or runner.device == "xpu"
            or (runner.device == "cpu" and get_flags().capture.enable_torch_compile)
        )


def autotune_within_the_bound(original: Callable[..., Any], eager_runner: Any) -> Any:
    """Around the choice of the dummy step that tunes kernels: all requests, at the full width."""
    requests = eager_runner._eager_max_bs
    as_plain = -(-requests // eager_runner.model_runner.decode_num_tokens_per_req())
    largest_graph = max(get_exec().graph.cuda_graph_config.decode.bs or [requests])
    eager_runner._eager_max_bs = min(requests, max(as_plain, largest_graph))
    try:
        return original(eager_runner)
    finally:
        eager_runner._eager_max_bs = requests
