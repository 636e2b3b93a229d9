"""Trim under pipeline parallelism.

The width that the last stage plans reaches the other stages one or two of their steps later.
"""

from __future__ import annotations

from functools import cached_property

from typing_extensions import override
from vllm.v1.worker.gpu.input_batch import InputBatch

from echodraft.plugin.vllm.config.sizing import widest_within
from echodraft.plugin.vllm.worker.trimming.local import Choice, LocalTrimmer
from echodraft.policy.gauges import Account


class PipelineTrimmer(LocalTrimmer):
    """Only the last stage holds the drafts. It plans one width as soon as it has launched a step,
    and the scheduler tells every stage when those requests next run."""

    @cached_property
    def _accounts(self) -> dict[int, Account]:
        """Of the step that was planned for each request. Other batches run in between."""
        return {}

    @override
    def account(self, batch: InputBatch) -> Account:
        planned = filter(None, map(self._accounts.get, batch.idx_mapping_np.tolist()))
        return next(planned, Account())

    @override
    def forget(self, index: int) -> None:
        super().forget(index)
        self._accounts.pop(index, None)

    @override
    def next_width(self, batch: InputBatch) -> int | None:
        if self.loop is None:
            return None
        plan, _ = self._ranks.on_first(self._ask_planner, batch.req_ids, 0, self._longest, False)
        assert isinstance(plan, list)
        self._accounts |= dict.fromkeys(batch.idx_mapping_np.tolist(), super().account(batch))
        return 1 + sum(plan) // batch.num_reqs

    @override
    def _plan(
        self, limits: dict[str, int], prefill_rows: int, planned_width: int | None, trees: bool
    ) -> Choice:
        # The width was planned for fewer requests if some have joined since.
        fitting = widest_within(self.widths, self._max_rows // len(limits))
        width = min(planned_width or fitting, fitting, 1 + self.max_draft)
        return Choice([width - 1] * len(limits))
