"""Run the planner on a vLLM worker: feed it the device's results, and tell all ranks its plans."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from echodraft.plugin.vllm.graphs import graph_widths
from echodraft.plugin.vllm.readback import Readback, Step
from echodraft.policy.costs import Timing
from echodraft.policy.forecast import FINISHED, LatestDrafts
from echodraft.policy.planner import Planner
from echodraft.policy.ranks import Group, on_first_rank

logger = logging.getLogger("vllm.echodraft")

_LOG_SECONDS = 30


class DraftLengths:
    """Every tensor-parallel rank must make the same calls. Only the first rank plans.

    Args:
        drafts: A forecast if steps may be in flight when their successor is planned.
        plans_ahead_by: How many steps may be.
        req_id_to_index: vLLM's own map of its running requests.
    """

    def __init__(
        self,
        planner: Planner,
        drafts: LatestDrafts,
        readback: Readback,
        plans_ahead_by: int,
        req_id_to_index: Mapping[str, int],
        graph_manager: Any,
        group: Group,
    ) -> None:
        self._planner = planner
        self._drafts = drafts
        self._readback = readback
        self._plans_ahead_by = plans_ahead_by
        self._req_id_to_index = req_id_to_index
        self._graph_manager = graph_manager
        self._group = group
        self._steps = 0
        self._next_log = 0.0

    def add_request(self, req_index: int) -> None:
        self._drafts.forget(req_index)

    def plan(self, request_ids: Sequence[str], decodes_only: bool) -> list[int]:
        """How many draft tokens each request should verify next."""
        return on_first_rank(self._group, self._plan, request_ids, decodes_only)

    def last_length(self) -> int:
        """The longest draft of the last step that was planned."""
        return on_first_rank(self._group, lambda: self._planner.width - 1)

    def begin_drafting(self, batch: Any) -> float | None:
        """The token cost to draft at, or `None` to skip drafting in this step."""
        return on_first_rank(self._group, self._begin_drafting, batch)

    def end_step(self, batch: Any, probabilities: torch.Tensor | None) -> None:
        """`probabilities` are the drafter's, [requests, K] on the device, if it drafted."""
        if self._group.rank_in_group == 0:
            # A step in which vLLM asks for no drafts has not yet freed a buffer of the ring.
            self._take_in_results(self._readback.max_in_flight)
            widths = batch.num_scheduled_tokens
            uniform = not batch.has_prefill and widths.min() == widths.max()
            self._steps += 1
            step = Step(self._steps, batch.req_ids, int(widths[0]) if uniform else None)
            self._readback.end_step(step, probabilities)

    def log_token_cost(self, batch_size: int) -> None:
        if self._group.rank_in_group == 0 and time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_SECONDS
            cost = self._planner.token_cost(batch_size)
            logger.info("echodraft: token cost %.3f at batch size %d", cost, batch_size)

    def _plan(self, request_ids: Sequence[str], decodes_only: bool) -> list[int]:
        self._take_in_results(self._plans_ahead_by)
        probabilities = self._drafts.probabilities(self._indices(request_ids))
        if not decodes_only:
            return self._planner.plan(probabilities, decodes_only=False).tolist()
        widths = graph_widths(self._graph_manager, self._planner.widths, len(request_ids))
        return self._planner.plan(probabilities, widths).tolist()

    def _begin_drafting(self, batch: Any) -> float | None:
        self._take_in_results(self._readback.max_in_flight)
        cost = self._planner.begin_drafting(batch.num_reqs, decodes_only=not batch.has_prefill)
        if cost is not None:
            self._readback.begin_drafting()
        return cost

    def _take_in_results(self, in_flight: int) -> None:
        for step, probabilities, seconds, drafting_seconds in self._readback.results(in_flight):
            if probabilities is not None:
                self._drafts.record(self._indices(step.request_ids), probabilities)
            if seconds is not None and step.width is not None:
                size = len(step.request_ids)
                timing = Timing(step.number, size, step.width, seconds, drafting_seconds)
                self._planner.observe(timing)

    def _indices(self, request_ids: Sequence[str]) -> NDArray[np.intp]:
        indices = [self._req_id_to_index.get(request, FINISHED) for request in request_ids]
        return np.array(indices, np.intp)
