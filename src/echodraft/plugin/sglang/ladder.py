"""An attention backend and a set of graphs for each verify width.

Backends read the width when they are made, and a graph replays only the width that it captured.
SGLang's adaptive EAGLE switches between widths in the same way.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.cpu_graph_runner import CPUGraphRunner
from sglang.srt.model_executor.runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_device, get_disagg, get_exec, get_spec
from sglang.srt.utils import get_available_gpu_memory

from echodraft.plugin.sglang.backends import AttentionBackend


def fixed_width_reason(model_runner: Any, backend: AttentionBackend) -> str | None:
    """Why this server can verify only the configured width, if that is so."""
    runner = model_runner.decode_cuda_graph_runner
    if get_exec().deterministic.enable_deterministic_inference:
        return "deterministic mode"
    if get_disagg().disaggregation_mode == "prefill":
        return "a prefill server verifies nothing"
    if get_exec().overlap.enable_two_batch_overlap:
        return "the two-batch-overlap backend cannot be swapped"
    if isinstance(runner, CPUGraphRunner):
        return "the CPU graph backend compiles one width"
    if isinstance(runner, DecodeCudaGraphRunner) and model_runner.lora_manager is not None:
        return "the LoRA backend keeps graph buffers for one width"
    if get_device().device == "npu" and mambaish_config(model_runner.model_config) is not None:
        return "Ascend's recurrent layers take the width from their snapshot buffers"
    return backend.fixed_width


@dataclass
class _Rung:
    settings: dict[str, int]
    attn_backend: Any = None
    graph_runner: Any = None


class Ladder:
    """The widest rung is what the engine built itself, and is in place between steps."""

    def __init__(self, model_runner: Any, widths: Sequence[int]) -> None:
        self._model_runner = model_runner
        self._widest_runner = model_runner.decode_cuda_graph_runner
        self._role = get_disagg().disaggregation_mode
        self.widths = tuple(widths)
        self.captured = isinstance(self._widest_runner, DecodeCudaGraphRunner)
        self.memory_gb = self.seconds = 0.0
        self._rungs: dict[int, _Rung] = {}
        if len(widths) > 1:
            self._build()

    @property
    def is_stale(self) -> bool:
        """Whether a weight update has replaced the engine's graphs, or its role has changed."""
        recaptured = self._model_runner.decode_cuda_graph_runner is not self._widest_runner
        return recaptured or get_disagg().disaggregation_mode != self._role

    @contextmanager
    def use(self, width: int) -> Iterator[None]:
        """Within this, the engine is set up to verify `width` tokens a request."""
        rung = self._rungs.get(width)
        if rung is None:
            yield
            return
        runner = self._model_runner
        widest = runner.attn_backend, runner.decode_cuda_graph_runner
        runner.attn_backend, runner.decode_cuda_graph_runner = rung.attn_backend, rung.graph_runner
        try:
            with get_spec().override(**rung.settings):
                yield
        finally:
            runner.attn_backend, runner.decode_cuda_graph_runner = widest

    def _build(self) -> None:
        runner = self._model_runner
        began, free_gb = time.perf_counter(), get_available_gpu_memory(runner.device, runner.gpu_id)
        # Widest first, so that narrower graphs fit into memory that the pool already holds.
        for width in reversed(self.widths[:-1]):
            settings = {"speculative_num_draft_tokens": width, "speculative_num_steps": width - 1}
            if width <= 2:
                # One draft token cannot branch, so backends may take their cheaper causal path.
                settings["speculative_eagle_topk"] = 1
            rung = self._rungs[width] = _Rung(settings, graph_runner=self._widest_runner)
            with get_spec().override(**settings):
                rung.attn_backend = self._new_attn_backend()
            if self.captured:
                # As at start-up, a runner takes its backend and its width from the engine.
                with self.use(width):
                    rung.graph_runner = type(self._widest_runner)(runner)
        self.seconds = time.perf_counter() - began
        self.memory_gb = free_gb - get_available_gpu_memory(runner.device, runner.gpu_id)

    def _new_attn_backend(self) -> Any:
        runner = self._model_runner
        shared_workspace = runner.init_new_workspace
        try:
            backend = runner._get_attention_backend(init_new_workspace=True)
        finally:
            runner.init_new_workspace = shared_workspace
        # What the engine does to its own backend after making it.
        backend.prefill_attention_backend_str = runner.attn_backend.prefill_attention_backend_str
        backend.decode_attention_backend_str = runner.attn_backend.decode_attention_backend_str
        runner.runner_ids.bind_and_verify_backends([backend])
        return backend
