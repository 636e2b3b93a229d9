"""SGLang's graph runner, as a further set of graphs beside the engine's own."""

from typing import Any

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import DecodeCudaGraphRunner
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout
from sglang.srt.speculative.spec_info import SpecInput
from typing_extensions import override

from echodraft.plugin.sglang.worker.ragged import attention_input


class BesideAnother:
    """For a graph runner that captures into another's memory pool."""

    backend: Any

    def __init__(self, owner: Any, first: Any) -> None:
        self._first = first
        super().__init__(owner)  # type: ignore[call-arg]

    def capture(self) -> None:
        # On a GPU the pool is global anyway. On an NPU each graph backend would make its own.
        self.backend._pool = self._first.backend._pool
        try:
            super().capture()  # type: ignore[misc]
        except Exception:
            self.backend.cleanup()
            raise


class AddedGraphRunner(BesideAnother, DecodeCudaGraphRunner):
    """The target's graphs for one more kind of step."""


class _Tier(int):
    """In the place of a batch size, which the capture multiplies by the width to get the rows."""

    def __mul__(self, _width: int) -> int:
        return int(self)


class RaggedGraphRunner(AddedGraphRunner):
    """Has a graph for each tier of rows, and not only for whole batches at the full width.

    It is in SGLang's compact mode whatever `SGLANG_RAGGED_VERIFY_MODE` says, since that variable
    would put the runners of one width into it too.
    """

    capture_bs: list[int]

    def __init__(self, model_runner: ModelRunner, first: Any, tiers: list[int]) -> None:
        self._tiers = tiers
        # Backends take the rows over the requests for the width, as the engine's own tiers end so.
        backend, width = model_runner.attn_backend, model_runner.decode_num_tokens_per_req()
        init_state = backend.init_cuda_graph_state
        vars(backend)["init_cuda_graph_state"] = lambda slots, _rows: init_state(
            slots, slots * width
        )
        try:
            super().__init__(model_runner, first)
        finally:
            del backend.init_cuda_graph_state

    @property
    def ragged_verify_mode(self) -> bool:
        return True

    @ragged_verify_mode.setter
    def ragged_verify_mode(self, _engines_choice: bool) -> None:
        pass

    @override
    def get_spec_info(
        self, num_tokens: int, ragged_verify_layout: RaggedVerifyLayout | None = None
    ) -> SpecInput:
        return attention_input(self.attn_backend, ragged_verify_layout, self.captured_req_width)

    @override
    def _build_ragged_verify_token_buckets(self) -> list[int]:
        return self._tiers

    @override
    def _capture_one_stream(self) -> None:
        # That graph is keyed by the batch size, and would replay the first step's lengths.
        self._metadata_glue = None
        batch_sizes, self.capture_bs = self.capture_bs, [_Tier(rows) for rows in self._tiers]
        try:
            super()._capture_one_stream()
        finally:
            self.capture_bs = batch_sizes
