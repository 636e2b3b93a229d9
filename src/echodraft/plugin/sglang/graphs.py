"""An attention backend and a set of graphs for each verify width.

Backends read the width when they are made, and a graph replays only the width that it captured.
SGLang's adaptive EAGLE switches between widths in the same way.
"""

import copy
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sglang.srt.model_executor.model_runner_components.cuda_graph_setup import (
    release_decode_cuda_graph,
)
from sglang.srt.model_executor.runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner.base_cuda_graph_runner import (
    get_cuda_graph_batch_size_alignment,
)
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_spec
from sglang.srt.utils import get_available_gpu_memory

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.backends import parts_of
from echodraft.plugin.sglang.graph_sizes import narrow_batch_sizes

logger = logging.getLogger("echodraft")


@dataclass
class _Width:
    settings: dict[str, int]
    attn_backend: Any = None
    graph_runner: Any = None


def _describe_failure(width: int, error: Exception) -> str:
    logger.warning("echodraft cannot verify at width %d.", width, exc_info=error)
    return f"{type(error).__name__}: {error}".splitlines()[0]


class _NarrowGraphRunner(DecodeCudaGraphRunner):
    """Widths never run together, so all of them capture into the memory pool of the widest."""

    def __init__(self, model_runner: Any, widest: Any) -> None:
        self._widest = widest
        super().__init__(model_runner)

    def capture(self) -> None:
        # On a GPU the pool is global anyway. On an NPU each graph backend would make its own.
        if (pool := getattr(self._widest.backend, "_pool", None)) is not None:
            self.backend._pool = pool
        try:
            super().capture()
        except Exception:
            self.backend.cleanup()
            raise


class GraphsByWidth:
    """The widest is what the engine built itself, and is in place between steps.

    Attributes:
        widths: Those of the widths asked for that can run, ascending.
        dropped: Why each of the others cannot.
        added_graphs, memory_gb, seconds: What the narrower widths took.
    """

    def __init__(self, model_runner: Any, widths: Sequence[int]) -> None:
        self._model_runner = model_runner
        self._widest_runner = model_runner.decode_cuda_graph_runner
        self._role = get_disagg().disaggregation_mode
        self._narrow: dict[int, _Width] = {}
        self.captured = isinstance(self._widest_runner, DecodeCudaGraphRunner)
        self.dropped: dict[int, str] = {}
        self.added_graphs = 0
        self.memory_gb = self.seconds = 0.0
        if len(widths) > 1:
            self._build(widths)
        self.widths = (*sorted(self._narrow), widths[-1])

    @property
    def is_stale(self) -> bool:
        """Whether a weight update has replaced the engine's graphs, or its role has changed."""
        recaptured = self._model_runner.decode_cuda_graph_runner is not self._widest_runner
        return recaptured or get_disagg().disaggregation_mode != self._role

    def release(self) -> None:
        """Free the narrower widths' graphs, which the garbage collector never would."""
        while self._narrow:
            runner = self._narrow.popitem()[1].graph_runner
            if runner is not self._widest_runner:
                eager_runner = self._model_runner.eager_runner
                release_decode_cuda_graph(decode_runner=runner, eager_runner=eager_runner)

    @contextmanager
    def use(self, width: int) -> Iterator[None]:
        """Within this, the engine is set up to verify `width` tokens a request."""
        if width == self.widths[-1]:
            yield
        else:
            with self._swapped_in(self._narrow[width]):
                yield

    @contextmanager
    def _swapped_in(self, narrow: _Width) -> Iterator[None]:
        runner = self._model_runner
        widest = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend = narrow.attn_backend
        runner.decode_cuda_graph_runner = narrow.graph_runner
        try:
            with get_spec().override(**narrow.settings):
                yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = widest

    def _build(self, widths: Sequence[int]) -> None:
        runner = self._model_runner
        began, free_gb = time.perf_counter(), get_available_gpu_memory(runner.device, runner.gpu_id)
        batch_sizes = self._batch_sizes(widths)
        # Widest first, so that narrower graphs fit into memory that the pool already holds.
        for width in reversed(widths[:-1]):
            if width in batch_sizes:
                self._add(width, batch_sizes[width])
            else:
                self.dropped[width] = "no room among SGLang's graph sizes"
        self.seconds = time.perf_counter() - began
        self.memory_gb = max(free_gb - get_available_gpu_memory(runner.device, runner.gpu_id), 0.0)

    def _batch_sizes(self, widths: Sequence[int]) -> dict[int, list[int]]:
        if not self.captured:
            return {width: [] for width in widths}
        widest = self._widest_runner
        alignment = get_cuda_graph_batch_size_alignment(
            gathered_buffer_required=widest.require_gathered_buffer
        )
        return narrow_batch_sizes(
            widths, widest.capture_bs, alignment=alignment, padded=not widest.disable_padding
        )

    def _add(self, width: int, batch_sizes: list[int]) -> None:
        settings = {"speculative_num_draft_tokens": width, "speculative_num_steps": width - 1}
        if width <= 2:
            # One draft token cannot branch, so backends may take their cheaper causal path.
            settings["speculative_eagle_topk"] = 1
        narrow, failure = _Width(settings, graph_runner=self._widest_runner), None
        group = get_parallel().tp_group
        try:
            with get_spec().override(**settings):
                narrow.attn_backend = self._new_attn_backend()
        except Exception as error:
            failure = _describe_failure(width, error)
        # A width that one rank lacks would hang the others.
        failure = next(filter(None, group.all_gather_object(failure)), None)
        if self.captured and not failure:
            try:
                narrow.graph_runner = self._capture(narrow, batch_sizes)
            except Exception as error:  # SGLang reports a failed capture as a bare Exception
                failure = _describe_failure(width, error)
                if group.world_size > 1:  # the others may be waiting in the capture's collectives
                    raise StartupError(
                        f"echodraft cannot capture graphs at width {width}: {failure}. "
                        "Set ECHODRAFT_TRIM=0 to verify at the full width."
                    ) from error
        if failure:
            self.dropped[width] = failure
        else:
            self._narrow[width] = narrow
            self.added_graphs += len(batch_sizes)

    def _capture(self, narrow: _Width, batch_sizes: list[int]) -> Any:
        # As at start-up, a runner takes its backend, its width and its sizes from the engine.
        config = copy.deepcopy(get_exec().graph.cuda_graph_config)
        config.decode.bs = batch_sizes
        with self._swapped_in(narrow), get_exec().graph.override(cuda_graph_config=config):
            return _NarrowGraphRunner(self._model_runner, self._widest_runner)

    def _new_attn_backend(self) -> Any:
        runner, widest = self._model_runner, self._model_runner.attn_backend
        backend = runner._get_attention_backend()
        # A workspace is scratch for one kernel. Most backends share theirs already, but not AITER.
        for part, first in zip(parts_of(backend), parts_of(widest), strict=True):
            own, shared = (getattr(each, "workspace_buffer", None) for each in (part, first))
            if own is not None and shared is not None and own.nbytes <= shared.nbytes:
                vars(part)["workspace_buffer"] = shared
        # What the engine does to its own backend after making it.
        backend.prefill_attention_backend_str = widest.prefill_attention_backend_str
        backend.decode_attention_backend_str = widest.decode_attention_backend_str
        runner.runner_ids.bind_and_verify_backends([backend])
        return backend
