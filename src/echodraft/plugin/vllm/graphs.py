"""Give vLLM's graph manager our decode graphs, and tell the planner which it has.

vLLM's configuration is left alone: it sizes the backends' buffers and the prefill graphs too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from vllm.config.compilation import CUDAGraphMode, decode_cudagraph_capture_max_tokens
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from echodraft.plugin.vllm import head_steps
from echodraft.plugin.vllm.sizing import head_batch_sizes, largest_graph, largest_step, plan_graphs
from echodraft.policy.shape import Graph, Server, Shape


def _uniform_sizes(descs: Iterable[Any]) -> dict[int, list[int]]:
    """LoRA repeats every shape for each number of adapters, ours like vLLM's."""
    sizes: dict[int, list[int]] = {}
    shapes = {(d.uniform_token_count, d.num_reqs) for d in descs if d.uniform_token_count}
    for width, size in sorted(shapes):
        sizes.setdefault(width, []).append(size)
    return sizes


def has_decode_graphs(manager: Any) -> bool:
    return bool(manager._decode_descs)


def set_decode_graphs(
    manager: Any, widths: Sequence[int], ragged: bool, max_step_rows: int | None = None
) -> None:
    """Have the manager capture `widths`, and variable-length graphs if `ragged`.

    `max_step_rows` limits a step with drafts, so a larger graph would never replay.
    """
    if not has_decode_graphs(manager):
        return
    config, stock = manager.vllm_config, _uniform_sizes(manager._capture_descs[CUDAGraphMode.FULL])
    limit = decode_cudagraph_capture_max_tokens(config.compilation_config)
    limit = min(limit, largest_step(manager.max_num_reqs, widths[-1], max_step_rows))
    max_rows = largest_graph(stock, manager.max_num_reqs, limit)
    # That grid ends at a multiple of the full width, just short of `max_rows`.
    grid = config.get_varlen_decode_cudagraph_token_sizes(widths[-1])[:-1] if ragged else None
    graphs = plan_graphs(stock, widths, manager.decode_max_reqs, max_rows, grid)
    steps = head_steps(config)
    most = min(max_rows // (1 + steps), manager.max_num_reqs)
    if steps and most and 1 + steps in widths:
        graphs.uniform[1 + steps] = head_batch_sizes(
            config.compilation_config.decode_cudagraph_capture_request_sizes,
            config.compilation_config.prefill_cudagraph_capture_token_sizes,
            1 + steps,
            most,
        )

    descs = []
    manager._decode_descs.clear()
    for width, sizes in graphs.uniform.items():
        one_width = CudaGraphManager(
            config,
            manager.device,
            manager.cudagraph_mode,
            {width: sizes[-1]},
            manager.lora_capture_cases,
            decode_request_sizes=sizes,
        )
        manager._decode_descs |= one_width._decode_descs
        descs += one_width._capture_descs[CUDAGraphMode.FULL]
    for smaller, rows in zip([0, *graphs.ragged], graphs.ragged, strict=False):
        requests = min(rows, manager.max_num_reqs)
        desc = BatchExecutionDescriptor(
            CUDAGraphMode.FULL, rows, requests, max_query_len=widths[-1]
        )
        descs.append(desc)
        for tokens in range(smaller + 1, rows + 1):
            manager._candidates.setdefault((tokens, 0), []).insert(0, desc)
    # Largest first, so that the rest fit into the memory that the pool then holds.
    manager._capture_descs[CUDAGraphMode.FULL] = sorted(descs, key=lambda desc: -desc.num_tokens)


def follow_target(head_manager: Any, manager: Any) -> None:
    """A head's first pass reads the target's attention metadata, which is built for one graph. So
    it gets the target's graphs, less their adapters, and replays the one that the target did."""
    head_manager._capture_descs = {
        mode: [*dict.fromkeys(replace(desc, num_active_loras=0) for desc in descs)]
        for mode, descs in manager._capture_descs.items()
    }
    head_manager.follows = manager
    if hasattr(manager, "adaptive_groups"):
        head_manager.adaptive_groups = manager.adaptive_groups


def dispatch(original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `CudaGraphManager.dispatch`."""
    if (target := getattr(manager, "follows", None)) is None:
        manager.dispatched = original(manager, *args, **kwargs)
        return manager.dispatched
    desc = target.dispatched
    return replace(desc, num_active_loras=0) if desc.num_active_loras else desc


def describe_server(manager: Any, shape: Shape, widths: Sequence[int], max_rows: int) -> Server:
    full = manager._capture_descs.get(CUDAGraphMode.FULL, [])
    piecewise = manager._capture_descs.get(CUDAGraphMode.PIECEWISE, [])
    uniform = _uniform_sizes(full)
    return Server(
        shape,
        tuple(sorted({*widths, *uniform})),
        min(manager.max_num_reqs, manager.vllm_config.scheduler_config.max_num_batched_tokens),
        uniform,
        dict(sorted((d.num_tokens, d.num_reqs) for d in full if not d.uniform_token_count)),
        sorted({desc.num_tokens for desc in piecewise}),
        max_rows,
    )


def kind_of(desc: Any) -> Graph:
    if desc.cg_mode is CUDAGraphMode.FULL:
        return Graph.UNIFORM if desc.uniform_token_count else Graph.RAGGED
    return Graph.PIECEWISE if desc.cg_mode is CUDAGraphMode.PIECEWISE else Graph.NONE


def capture_any_width(original: Callable[..., Any], builder: Any, metadata: Any) -> Any:
    """Around the Mamba builders' `build_for_cudagraph_capture`.

    It asserts that `max_query_len` is the full width, but uses it only as an upper bound.
    """
    full_width = max(metadata.max_query_len, 1 + builder.num_spec_tokens)
    return original(builder, metadata.replace(max_query_len=full_width))
