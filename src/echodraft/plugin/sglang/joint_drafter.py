"""Run the head, merge our draft with its chain where that pays, and plan the step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from sglang.srt.runtime_context import get_parallel, get_spec

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.preload import Preload
from echodraft.flags import read_flags
from echodraft.plugin.sglang.drafter_choice import choose_drafter
from echodraft.plugin.sglang.joint_chains import (
    Chains,
    HeadChain,
    run_head,
    take_first_ranks_tokens,
)
from echodraft.plugin.sglang.joint_mergers import DeviceMerger, HostMerger
from echodraft.plugin.sglang.relay import req_indices_of
from echodraft.plugin.sglang.timing import HeadTimer, StepTimer
from echodraft.policy.planner import Planner
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Server, Shape, Step

logger = logging.getLogger("echodraft")


class JointDraft(NamedTuple):
    step: Step
    head: HeadChain
    chains: Chains
    merged: bool  # or else the chains are the head's alone
    head_skipped: bool


class JointDrafter:
    """The worker calls `draft` before a decode step, and `launched` after any step."""

    planner: Planner

    def __init__(self, config: ServerConfig, preload: Preload | None, worker: Any) -> None:
        runner = worker.target_worker.model_runner
        table = runner.req_to_token_pool.req_to_token
        self.config, self._head, self._max_requests = config, worker.draft_worker, len(table)
        self._context_len = runner.model_config.context_len
        self._choice = choose_drafter(runner.server_args, read_flags())
        # Of each request's last merged draft, the tokens that were verified.
        self._verified = np.zeros(len(table), np.int32)
        self._timer = StepTimer((len(table), config.max_draft_tokens), table.device)
        self.head_timer = HeadTimer(table.device)
        on_device = self._choice.backend == "triton"
        self._merger = (
            DeviceMerger(config, preload, runner, self._timer)
            if on_device
            else HostMerger(config, preload, self._timer)
        )
        # Rejection sampling is exact only if no width is chosen by the tokens that it may cut.
        self._lagged = on_device or get_spec().speculative_use_rejection_sampling
        self.finish, self.finish_all = self._merger.finish, self._merger.finish_all
        self.capture, self.clear_memory = (
            self._merger.backend.capture,
            self._merger.backend.clear_memory,
        )

    def plan_for(self, server: Server, costs: Profile | float) -> None:
        steps = self._head.speculative_num_steps
        self._is_profiled = isinstance(costs, Profile)
        self.planner = Planner(
            server, costs, self._max_requests, lagged=self._lagged, head_steps=steps
        )

    def set_limits(self, max_draft: int | None, token_cost: float | None) -> None:
        """Under the head's length, the limit is that of a step that the server can run."""
        server, steps = self.planner.server, self._head.speculative_num_steps
        self._head_alone = False
        if max_draft is not None and max_draft < steps:
            fitting = [width - 1 for width in server.widths if width - 1 <= max_draft]
            asked, max_draft = max_draft, max(fitting, default=server.widths[0] - 1)
            # The rows are computed anyway, so the head may as well fill them.
            self._head_alone = server.shape is Shape.FIXED
            if max_draft != asked and get_parallel().tp_group.rank_in_group == 0:
                message = "echodraft has no step for ECHODRAFT_MAX_DRAFT=%d, and drafts %d tokens."
                logger.warning(message, asked, max_draft)
        self.planner.set_limits(max_draft, token_cost)

    def draft(self, batch: Any) -> JointDraft:
        planner, indices = self.planner, req_indices_of(batch)
        self._timer.report(planner)
        self.head_timer.begin_step(planner, len(indices))
        for index in self._merger.join(batch):
            planner.forget(index)
            self._verified[index] = 0
        cost = None if self._head_alone else planner.begin_drafting(len(indices))
        limit = self._max_draft(batch)
        steps = planner.head_steps(indices)
        with self.head_timer.timing():
            head = run_head(self._head, batch, steps)
        if cost is None:
            take_first_ranks_tokens(head)
            length = min(head.tokens.shape[1], limit)
            chains, probabilities = Chains(head.tokens[:, :length], length), None
        else:
            verified = self._verified[indices]
            chains, probabilities = self._merger.merge(batch, head, cost, limit, verified)
        if probabilities is not None and not self._lagged:
            planner.record(indices, probabilities)
        step = planner.plan(indices, max_draft=limit).step
        if probabilities is not None and self._lagged:
            planner.record(indices, probabilities)
        skipped = steps < min(self._head.speculative_num_steps, planner.max_draft)
        return JointDraft(step, head, chains, cost is not None, skipped)

    @contextmanager
    def until_launched(self, target: Any, merged: bool) -> Iterator[None]:
        """Around the stock step. After the host's merge, the device idles until then."""
        if not merged or self._choice.backend == "triton":
            if merged:
                self._timer.end_drafting()
            yield
            return
        forward = target.forward_batch_generation

        def launch(*args: Any, **kwargs: Any) -> Any:
            self._timer.end_drafting()
            return forward(*args, **kwargs)

        target.forward_batch_generation = launch
        try:
            yield
        finally:
            del target.forward_batch_generation

    def launched(self, batch: Any, result: Any, step: Step | None, merged: bool = False) -> None:
        """`step` is the one that ran, if it only decoded."""
        width = step.width if step else None
        self._verified[req_indices_of(batch)] = width - 1 if merged and width else 0
        if step is None:
            self._timer.report(self.planner)
        # Before a batch's first step the server may have been idle.
        is_timed = self._is_profiled and any(req.decode_batch_idx > 1 for req in batch.reqs)
        self._merger.launched(batch, result, width, step if is_timed else None)

    def describe(self) -> str:
        """For the start-up line."""
        if self._choice.backend == "host":
            return f"the host drafter ({self._choice.reason})"
        mib = self._merger.device_bytes / 2**20
        return f"the Triton drafter ({self._choice.reason}) in {mib:.0f} MiB on the device"

    def _max_draft(self, batch: Any) -> int:
        """SGLang keeps only the head's width free at the end of the context.

        The host's lengths may lag by a step, and one more is launched after a request's last.
        """
        room = self._context_len - max(req.seqlen for req in batch.reqs)
        if room < 3 * (1 + self.config.max_draft_tokens):
            return int(min(self.planner.max_draft, self._head.speculative_num_steps))
        return self.planner.max_draft
