"""Trim by the plans of the worker's own planner.

A `LocalTrimmer` is either exact or lagged. An exact one waits for the drafts, so a GPU idles while
the next step is prepared. A lagged one plans from a forecast. With device lengths only the total is
a forecast. Without them, the lengths are a step late where a copy starts or ends.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from typing_extensions import override
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from echodraft.plugin.live_flags import LiveValues
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.readback import Readback
from echodraft.plugin.vllm.config.facts import ranks_run_in_step
from echodraft.plugin.vllm.config.sizing import widest_within
from echodraft.plugin.vllm.worker.data_parallel import Vote, agree_on_width
from echodraft.plugin.vllm.worker.device_lengths import DeviceLengths
from echodraft.plugin.vllm.worker.host_copies import HostCopies
from echodraft.plugin.vllm.worker.profiling import DummySteps
from echodraft.plugin.vllm.worker.speculator import Drafted, DraftOrders
from echodraft.plugin.vllm.worker.step import (
    WorkerStep,
    cut,
    ends_a_prefill,
    reshape_dummy,
    scheduled_drafts,
)
from echodraft.plugin.vllm.worker.trimming.untrimmed import Untrimmed
from echodraft.policy.forecast import FINISHED
from echodraft.policy.gauges import Account, Gauges
from echodraft.policy.loop import Orders, PlanLoop
from echodraft.policy.planner import Planner
from echodraft.policy.profile import Dummy, Profile
from echodraft.policy.shape import Server, Shape

_STEPS_PER_GAUGES = 16  # from one report of the planner's estimates to the next


class Choice(NamedTuple):
    lengths: list[int] | int  # each request's, or else a total for the device to share out
    trees: bool = False


class LocalTrimmer(Untrimmed):
    """The worker plans each step just before it runs the step.

    Args:
        server: The steps that the planner may choose.
        longest: The longest chain.
        lag: How many steps may be unfinished when the next is planned. With 0 the host waits for
            the drafts. Otherwise it plans by a forecast from earlier drafts.
        blind: As in `PlanLoop`.

    Attributes:
        loop: Exists once the warm-up is over, on the stage that drafts.
    """

    def __init__(
        self,
        runner: GPUModelRunner,
        mode: str,
        server: Server,
        longest: int,
        lag: int,
        blind: bool = False,
        tree_server: Server | None = None,
    ) -> None:
        super().__init__(runner, mode)
        self.server, self.shape, self.widths = server, server.shape, server.widths
        self.lag, self._blind = lag, blind
        self.max_draft = self._longest = longest
        assert server.max_rows is not None
        self._max_rows = server.max_rows
        if server.shape is Shape.DEVICE and lag:
            self.device_lengths = DeviceLengths(runner, max(longest, 1))
        self.tree_server = tree_server
        if tree_server is not None and tree_server.shape is Shape.DEVICE and lag:
            self.tree_lengths = DeviceLengths(runner, tree_server.widths[-1] - 1)
        self._ranks = Ranks(get_tp_group())
        config = runner.vllm_config
        self._in_step = ranks_run_in_step(config)
        # Variable-length graphs take ranks of any widths, and so does a server with no graphs.
        has_graphs = not config.model_config.enforce_eager
        self._votes = self._in_step and has_graphs and server.shape is not Shape.DEVICE
        # Where each step ends before the next is scheduled, a grammar cuts a draft at its first
        # invalid token. That must not shorten the others, and the host's lengths are exact.
        overlaps = config.scheduler_config.async_scheduling or config.max_concurrent_batches > 1
        self._short_drafts_stand_alone = not overlaps and not self._votes
        self.loop: PlanLoop | None = None
        self._clock: Readback | None = None  # on the rank that plans
        self._timed: tuple[Dummy, bool] | None = None  # and whether it is of `tree_server`
        self._decodes = 0
        self._was_outvoted = False  # so that the step in hand is not the one that was priced

    @override
    def trim(self, scheduled: SchedulerOutput, planned_width: int | None) -> WorkerStep:
        is_warm_up = self.limits is None
        if is_warm_up or scheduled.scheduled_new_reqs:
            # The warm-up's requests, and those that join with one token to go, have the full width.
            drafts = scheduled.scheduled_spec_decode_tokens
            scheduled = cut(scheduled, dict.fromkeys(drafts, self._longest))
        if is_warm_up:
            scheduled = self._fit_warm_up(scheduled)
            # It has only as many requests as the budget holds at the full width.
            most = min(self._max_rows, self._runner.max_num_reqs * (1 + self._room))
            spare = max(most - scheduled.total_num_scheduled_tokens, 0) * bool(drafts)
            return WorkerStep(scheduled, spare_rows=spare)
        limits = scheduled_drafts(scheduled)
        prefill_rows = scheduled.total_num_scheduled_tokens - len(limits) - sum(limits.values())
        plan, trees = Choice([0] * len(limits))
        if any(limits.values()):
            takes_trees = not scheduled.scheduled_new_reqs
            plan, trees = self._plan(limits, prefill_rows, planned_width, takes_trees)
        if isinstance(plan, int):
            longest = self._room if trees else self._longest
            if max(limits.values()) > longest:
                scheduled = cut(scheduled, dict.fromkeys(limits, longest))
            lengths = dict.fromkeys(limits, min(plan, longest))
            return WorkerStep(scheduled, lengths, device_total=plan, is_ragged=True, trees=trees)
        if self.server.shape is Shape.UNIFORM and not trees:
            plan = [self._one_width(plan, limits, prefill_rows) - 1] * len(limits)
        lengths = dict(zip(limits, plan, strict=True))
        return WorkerStep(cut(scheduled, lengths), lengths, is_ragged=trees, trees=trees)

    @override
    def orders(self, batch: InputBatch, reserved: int) -> DraftOrders:
        orders = super().orders(batch, reserved)._replace(clock=self._clock)
        if self.loop is None or not orders.limit:
            return orders
        if ends_a_prefill(batch):
            self.loop.welcome()
        (token_cost, steps, trees), recycles = self._ranks.on_first(self._ask_orders, batch)
        orders = orders._replace(token_cost=token_cost, head_steps=steps, recycles=recycles)
        return orders._replace(tree_limit=min(reserved, self.max_draft)) if trees else orders

    def _ask_orders(self, batch: InputBatch) -> tuple[Orders, bool]:
        """And whether to recycle the step's logits."""
        assert self.loop is not None
        orders = self.loop.orders(batch.idx_mapping_np)
        top_k = getattr(self._runner.speculator, "top_k", None)
        if top_k is None or orders.token_cost is None:
            return orders, False
        return orders, self.loop.planner.recycles(batch.num_reqs, top_k.row_seconds)

    @override
    def launched(self, step: WorkerStep, batch: InputBatch, drafts: Drafted | None) -> None:
        if self.device_lengths is not None:
            self.device_lengths.set_confidences(batch.idx_mapping, drafts and drafts.confidences)
        if self.tree_lengths is not None and drafts and drafts.tree_confidences is not None:
            self.tree_lengths.set_confidences(batch.idx_mapping, drafts.tree_confidences)
        if self.loop is not None and self._clock is not None:
            wait = self._clock.end_step(None if drafts is None else drafts.probabilities)
            timed, load = step.as_timed(self.server, batch)
            self.loop.launched(batch.idx_mapping_np, timed, wait, drafts is not None, load)

    @override
    def forget(self, index: int) -> None:
        if self.loop is not None:
            self.loop.forget(index)

    @override
    def gauges(self, step: WorkerStep) -> Gauges:
        if self.loop is None or step.decode is None:
            return Gauges()
        is_due, self._decodes = self._decodes % _STEPS_PER_GAUGES == 0, self._decodes + 1
        return self.loop.gauges(step.decode.batch_size) if is_due else Gauges()

    @override
    def account(self, batch: InputBatch) -> Account:
        if self.loop is None:
            return super().account(batch)
        account = self.loop.account(batch.num_reqs)
        return account._replace(time=None) if self._was_outvoted else account

    def _plan(
        self, limits: dict[str, int], prefill_rows: int, planned_width: int | None, trees: bool
    ) -> Choice:
        among = max if self._short_drafts_stand_alone else statistics.median_high
        usual = among([length for length in limits.values() if length])
        return self._ranks.on_first(self._ask_planner, limits, prefill_rows, usual, trees)

    def _ask_planner(
        self, request_ids: Iterable[str], prefill_rows: int, max_draft: int, takes_trees: bool
    ) -> Choice:
        assert self.loop is not None
        states = self._runner.req_states
        running = states.req_id_to_index  # a request that joins has no draft
        indices = np.array([running.get(request, FINISHED) for request in request_ids], np.intp)
        if not self._want_drafts(indices):
            return Choice([0] * len(indices))
        # The host's counts are those of the step before, which may have been the end of a prefill.
        contexts = np.maximum(states.num_computed_tokens_np, states.prefill_len.np)[indices]
        contexts[indices == FINISHED] = 0
        _, total, lengths, trees = self.loop.plan(
            indices, prefill_rows, max_draft, contexts=contexts, takes_trees=takes_trees
        )
        return Choice(int(total) if lengths is None else [*map(int, lengths)], trees)

    def _one_width(self, plan: list[int], limits: dict[str, int], prefill_rows: int) -> int:
        among = max if self._short_drafts_stand_alone else min
        widest = 1 + among(limits.values(), default=0)
        # A width with no graph may also cost a backend new buffers.
        width = widest_within(self.widths, min(1 + max(plan, default=0), widest))
        if not self._votes:
            return width
        vote = Vote(len(limits), width, widest, prefill_rows > 0)
        agreed = agree_on_width(vote, self.widths) or width
        self._was_outvoted = agreed != width
        return agreed

    # Start-up, and steps with no requests.

    @override
    def start(self) -> None:
        runner, flags, trees = self._runner, self._settings.flags, self.tree_server
        if runner.speculator is not None:
            cost = None if flags.live_flags else flags.token_cost  # the file may go back to auto
            planner = Planner(
                self.server,
                self._costs(self.server, cost),
                runner.max_num_reqs,
                lagged=self.lag > 0,
                head_steps=self._settings.head_steps,
                trees=(trees, self._costs(trees, cost)) if trees else None,
            )
            in_flight = runner.vllm_config.max_concurrent_batches - 1
            self.loop = PlanLoop(planner, in_flight, self.lag, blind=self._blind)
            if self._ranks.is_first:
                # A tree comes with its best path.
                rows = max(runner.max_num_reqs, 2 * (trees or self.server).max_batch_size)
                shape = rows, runner.vllm_config.num_speculative_tokens
                copying = HostCopies(runner.device).copying
                self._clock = Readback(shape, in_flight, runner.device, PIN_MEMORY, copying)
        super().start()

    def _costs(self, server: Server, fixed: float | None) -> Profile | float:
        if fixed is not None:
            return fixed
        trees = server is self.tree_server
        return DummySteps(self._runner, partial(self._timing, trees), trees).profile(server)

    @override
    def set_limits(self, limits: LiveValues) -> None:
        super().set_limits(limits)
        if self.loop is not None:
            self.loop.planner.set_limits(*limits)

    @override
    def trim_dummy(self, scheduled: SchedulerOutput) -> WorkerStep:
        """A step of the profile, or that of an idle data-parallel rank."""
        if self._timed is not None:
            (step, draft_tokens, _), trees = self._timed
            scheduled = reshape_dummy(scheduled, step.batch_size, step.batch_size + draft_tokens)
            return WorkerStep(
                scheduled, is_ragged=step.width is None, trees=trees and draft_tokens > 0
            )
        if self.limits is not None and self._in_step:
            width = agree_on_width(Vote(), self.widths) if self._votes else None
            scheduled = reshape_dummy(scheduled, 1, width or 1)
        return WorkerStep(scheduled)

    def _fit_warm_up(self, scheduled: SchedulerOutput) -> SchedulerOutput:
        """It must run the shapes that it asks for, or their kernels would compile in service. But
        vLLM keeps as much memory free as it took, so it gets the rows of the largest real step."""
        drafts = scheduled.scheduled_spec_decode_tokens
        if len(drafts) + sum(map(len, drafts.values())) <= self._max_rows:
            return scheduled
        widths = [(self._max_rows + index) // len(drafts) for index in range(len(drafts))]
        if self.server.shape is Shape.UNIFORM:
            widths = [min(w for w in self.widths if w >= widths[-1])] * len(drafts)
        return cut(scheduled, {r: max(w - 1, 0) for r, w in zip(drafts, widths, strict=True)})

    @contextmanager
    def _timing(self, trees: bool, dummy: Dummy) -> Iterator[None]:
        self._timed = dummy, trees
        try:
            yield
        finally:
            self._timed = None
