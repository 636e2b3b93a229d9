"""Run the planner on a vLLM worker: feed it the device's results, and tell all ranks its plans."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from echodraft.plugin import readback
from echodraft.plugin.metrics import Gauges
from echodraft.policy.costs import Timing
from echodraft.policy.forecast import FINISHED
from echodraft.policy.planner import Planner
from echodraft.policy.ranks import Group, on_first_rank
from echodraft.policy.shape import Step

_STEPS_PER_HEAD_TIMING = 8


class Launched(NamedTuple):
    """What the host knows of a step when it launches it."""

    number: int
    request_ids: list[str]
    step: Step | None  # if it only decodes
    head_events: tuple[Any, Any] | None  # around a draft head's passes


class Lengths(NamedTuple):
    """A plan, as it goes to the other ranks."""

    total: int
    each: list[int] | None  # or `None` for the device to share `total` out


class Orders(NamedTuple):
    """How the step in hand drafts."""

    limit: int
    token_cost: float | None  # or `None` to leave our drafter out
    head_steps: int


class DraftLengths:
    """Every tensor-parallel rank must make the same calls. Only the first rank plans.

    Args:
        plans_ahead_by: How many steps may be in flight when their successor is planned.
        blind: Whether the planner may see a draft only once it has been verified. Rejection
            sampling is exact only if a drawn token has no say in whether it is verified.

    Attributes:
        running: The step that the runner is launching, if it only decodes.
    """

    def __init__(
        self,
        planner: Planner,
        results: readback.Readback[Launched],
        plans_ahead_by: int,
        req_states: Any,
        group: Group,
        blind: bool = False,
    ) -> None:
        self.planner = planner
        self.running: Step | None = None
        self._readback = results
        self._plans_ahead_by = plans_ahead_by
        self._req_states = req_states
        self._group = group
        self._blind = blind
        self._drafted = False  # in the last step
        self._steps = 0
        self._head_share = 0.0  # of the last step that was timed
        self._last_steps = np.zeros(req_states.max_num_reqs, np.int64)  # of each request
        self._head_events: tuple[Any, Any] | None = None

    def plan(self, request_ids: Sequence[str], prefill_rows: int, max_draft: int) -> Lengths:
        """How many draft tokens these requests should verify next."""
        return on_first_rank(self._group, self._plan, request_ids, prefill_rows, max_draft)

    def gauges(self, batch_size: int) -> Gauges:
        """A pause is not planned: its steps are plain ones, but for a head's first pass."""
        planner = self.planner
        speedup = planner.speedup(batch_size) if planner.max_draft else 1 - self._head_share
        return Gauges(planner.token_cost(batch_size), speedup)

    def begin_step(self, batch: Any, limit: int) -> Orders:
        """Call it once the step has verified its drafts."""
        self._steps += 1
        if self._blind:
            self._last_steps[batch.idx_mapping_np] = self._steps
        if not limit:
            return Orders(0, None, 0)
        return Orders(limit, *on_first_rank(self._group, self._begin_step, batch))

    @contextlib.contextmanager
    def timing_head(self) -> Iterator[None]:
        if self._group.rank_in_group or self._steps % _STEPS_PER_HEAD_TIMING:
            yield
            return
        began, ended = (readback.make_event(self._req_states.device) for _ in range(2))
        began.record()
        yield
        ended.record()
        self._head_events = began, ended

    def begin_drafting(self) -> None:
        if self._group.rank_in_group == 0:
            self._readback.begin_drafting()

    def end_step(self, batch: Any, probabilities: torch.Tensor | None) -> None:
        """`probabilities` are the drafter's, [requests, K] on the device, if it drafted."""
        if self._group.rank_in_group == 0:
            # A step in which vLLM asks for no drafts has not yet freed a buffer of the ring.
            self._take_in_results(self._readback.max_in_flight)
            launched = Launched(self._steps, batch.req_ids, self.running, self._head_events)
            self._readback.end_step(launched, probabilities)
            self._drafted, self._head_events = probabilities is not None, None

    def _plan(self, request_ids: Sequence[str], prefill_rows: int, max_draft: int) -> Lengths:
        ahead = self._plans_ahead_by if self._drafted else self._readback.max_in_flight
        self._take_in_results(ahead)
        plan = self.planner.plan(self._indices(request_ids), prefill_rows, max_draft)
        return Lengths(plan.draft_tokens, None if plan.lengths is None else plan.lengths.tolist())

    def _begin_step(self, batch: Any) -> tuple[float | None, int]:
        self._take_in_results(self._readback.max_in_flight)
        cost = self.planner.begin_drafting(batch.num_reqs)
        return cost, self.planner.head_steps(batch.idx_mapping_np)

    def _take_in_results(self, in_flight: int) -> None:
        for result in self._readback.results(in_flight):
            number, request_ids, step, head_events = result.step
            if result.probabilities is not None:
                indices = self._indices(request_ids)
                if self._blind:  # the scheduler may have left a request out since
                    indices[self._last_steps[indices] == number] = FINISHED
                longest = self.planner.server.widths[-1] - 1  # the buffers may have room for more
                self.planner.record(indices, result.probabilities[:, :longest])
            if result.seconds is not None and step is not None:
                self.planner.observe(Timing(step, result.seconds, result.drafting_seconds))
                if head_events is not None:
                    began, ended = head_events
                    seconds = began.elapsed_time(ended) / 1e3
                    self.planner.observe_head(step.batch_size, seconds)
                    self._head_share = seconds / result.seconds

    def _indices(self, request_ids: Sequence[str]) -> NDArray[np.intp]:
        running = self._req_states.req_id_to_index
        return np.array([running.get(request, FINISHED) for request in request_ids], np.intp)
