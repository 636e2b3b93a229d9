"""Draft for a decode batch, and plan its step, on the host or on the device."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.preload import Preload
from echodraft.flags import read_flags
from echodraft.plugin.sglang.corpora import ExternalCorpora
from echodraft.plugin.sglang.device_drafter import DeviceDrafter
from echodraft.plugin.sglang.drafter_choice import Choice, choose_after_loading
from echodraft.plugin.sglang.graph_sizes import drafts_trees, largest_plan
from echodraft.plugin.sglang.host_drafter import HostDrafter
from echodraft.plugin.sglang.limits import cap_fixed_width
from echodraft.plugin.sglang.relay import host_lengths, last_accepted
from echodraft.plugin.sglang.timing import StepTimer
from echodraft.plugin.sglang.verify_input import VerifyInput, chains_for
from echodraft.policy.handover import Handover
from echodraft.policy.planner import Plan, Planner
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Server, Shape, Step

logger = logging.getLogger("echodraft")


def make_drafter(
    config: ServerConfig, preload: Preload | None, corpora: ExternalCorpora, model_runner: Any
) -> "Drafter":
    choice = choose_after_loading(model_runner, read_flags())
    return Drafter(choice, config, preload, corpora, model_runner)


class Drafter:
    """What the worker sees. It calls `draft` before a decode step, and `launched` after any step.

    A server with the Triton drafter hands over to the host's for as long as it has an external
    corpus, and under `auto` also while trees repay the wait. Each drafter has its own planner.

    Attributes:
        lagged: Whether steps may be planned before their drafts are on the host.
    """

    _planners: dict[bool, Planner]  # by whether they are lagged
    _handover: Handover | None
    _plan: Plan
    _lengths: torch.Tensor | None

    def __init__(
        self,
        choice: Choice,
        config: ServerConfig,
        preload: Preload | None,
        corpora: ExternalCorpora,
        model_runner: Any,
    ) -> None:
        self._choice, self._config, self._preload = choice, config, preload
        self._corpora, self._model_runner = corpora, model_runner
        table = model_runner.req_to_token_pool.req_to_token
        self._max_requests = len(table)
        self._host_lengths = host_lengths(model_runner.req_to_token_pool)
        self._no_lengths = table.new_zeros(len(table))
        self._timer = StepTimer((len(table), config.max_draft_tokens), table.device)
        self._device = None
        if choice.backend == "triton":
            chains = replace(config, shape="chain")
            self._device = DeviceDrafter(chains, preload, model_runner, self._timer)
            # On the thread that loads a corpus, so that running requests do not wait for numba.
            corpora.before_load = lambda: self._host
        self.lagged = self._device is not None
        self._active = self._host if corpora.active or not self._device else self._device

    @cached_property
    def _host(self) -> HostDrafter:
        return HostDrafter(self._config, self._preload, self._corpora, self._timer)

    @property
    def planner(self) -> Planner:
        return self._planners[self._active.lagged]

    @property
    def lengths(self) -> torch.Tensor:
        """[requests] of int32: the draft tokens that the planned step verifies, padding aside.

        They are on the host only if the drafts are.
        """
        if self._lengths is None:
            return self._no_lengths[: self._plan.step.batch_size]
        return self._lengths

    def capture(self) -> None:
        if self._device:
            self._device.backend.capture()

    def plan_for(self, server: Server, costs: Profile | float) -> None:
        self._server, self._costs = server, costs
        self._planners = {
            lagged: Planner(server, costs, self._max_requests, lagged=lagged)
            for lagged in {False, self.lagged}
        }
        self._handover, self._measures = None, isinstance(costs, Profile)
        if self._device and self._config.shape == "tree" and isinstance(costs, Profile):
            self._handover = Handover(self._config.memory_mb)
            self._host.backend.capture()  # now, or running requests would wait for the compiler
        if server.shape is Shape.FIXED:
            cap_fixed_width(self._model_runner)

    def set_limits(self, max_draft: int | None, token_cost: float | None) -> None:
        self._measures = token_cost is None and max_draft != 0
        for planner in self._planners.values():
            planner.set_limits(max_draft, token_cost)

    def draft(self, batch: Any, widest: bool, max_draft: int | None = None) -> Plan:
        """With `widest`, the step is the largest that this batch can have."""
        limit = self._config.max_draft_tokens if max_draft is None else max_draft
        self._host_lengths.note(batch)
        self._timer.report(self.planner)
        if self._device:
            self._follow_the_load(batch)
        plan = self._active.plan(batch, self.planner, limit)
        self._plan = largest_plan(self._server, len(batch.reqs), limit) if widest else plan
        verifies = self._active.drafted and self._plan.draft_tokens > 0
        self._lengths = self._active.lengths(batch, self._plan, limit) if verifies else None
        return self._plan

    def last_tokens(self, batch: Any) -> torch.Tensor:
        """[requests] of int64, on the device."""
        return last_accepted(batch.spec_info)

    def require_host_lengths(self, batch: Any) -> None:
        """Set `batch.seq_lens_cpu`. That waits once, and not again while steps have width 1."""
        self._host_lengths.require(batch)

    def verify_input(self, batch: Any, width: int, with_context: bool) -> VerifyInput:
        """The drafts as `width` rows a request."""
        if self._lengths is not None:
            return self._active.verify_input(batch, width, with_context)
        padding = (0, width - 1), "constant", self._config.vocab_size - 1
        tokens = torch.nn.functional.pad(self.last_tokens(batch)[:, None], *padding)
        return chains_for(batch, tokens, self.lengths, with_context)

    def launched(self, batch: Any, result: Any, step: Step | None) -> None:
        """`step` is the one that ran, if it only decoded."""
        if step is None:
            self._timer.report(self.planner)
            self._host_lengths.note(batch)
            if batch.forward_mode.is_mixed():
                self._active.extended(batch, result.next_draft_input)
            self._timer.end_step(None)
            return
        self._host_lengths.advance(batch, step.width)
        # Before a batch's first step the server may have been idle. And a step with no drafts that
        # waited for a wider one is no baseline: plain decoding would not have waited.
        continues = any(req.decode_batch_idx > 1 for req in batch.reqs)
        is_typical = continues and (self._active.drafted or not self._host_lengths.waited)
        self._host_lengths.waited = False
        timed = step if is_typical and isinstance(self._costs, Profile) else None
        self._active.launched(batch, result.next_draft_input, self.planner, timed)

    def finish(self, rid: str) -> None:
        self._active.finish(rid)

    def finish_all(self) -> None:
        self._active.finish_all()

    def clear_memory(self) -> None:
        self._active.backend.clear_memory()

    def describe(self) -> str:
        """For the start-up line."""
        text = f"the host drafter ({self._choice.reason})"
        if self._device:
            mib = self._device.device_bytes / 2**20
            text = f"the Triton drafter ({self._choice.reason}) in {mib:.0f} MiB on the device"
            if self._corpora.active:
                text += ", but the host drafter until no external corpus is left"
            elif self._handover:
                text += ", and the host drafter while its trees repay its wait"
        return f"{text}, at most {self._model_runner.max_running_requests} running requests"

    def _follow_the_load(self, batch: Any) -> None:
        """All ranks switch in the same step: they share their timings and their corpora."""
        assert self._device is not None
        size, on_host = len(batch.reqs), bool(self._corpora.active)
        if self._handover and self._measures and not on_host:
            host, device = (self._planners[lagged].drafting_cost(size) for lagged in (False, True))
            on_host = self._handover.on_host(drafts_trees(self.planner, size), host, device)
        old, new = self._active, self._host if on_host else self._device
        if new is old:
            return
        self._timer.discard()  # or the new one's planner would learn the old one's costs
        old.finish_all()
        old.backend.set_corpora(())  # or it would keep those that were removed alive
        new.backend.import_memory(old.backend.export_memory())
        new.join(batch, resumed=True)
        self._active = new
        if not on_host:
            change = "the Triton drafter, which waits for no step"
        elif self._corpora.active:
            change = "the host drafter, since only it reads external corpora"
        else:
            change = "the host drafter, whose trees may repay its wait at this load"
        if get_parallel().tp_group.rank_in_group == 0:
            logger.info("echodraft switches to %s. The memory is kept.", change)
