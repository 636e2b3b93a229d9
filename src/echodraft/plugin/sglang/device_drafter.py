"""Draft with the Triton kernels, from a token history on the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.preload import Preload
from echodraft.plugin.sglang.device_histories import DeviceHistories
from echodraft.plugin.sglang.relay import last_accepted, req_indices_of, upload
from echodraft.plugin.sglang.timing import StepTimer
from echodraft.plugin.sglang.verify_input import VerifyInput, chains_for
from echodraft.policy.planner import Plan, Planner
from echodraft.policy.shape import Step


class DeviceDrafter:
    """Each step ends by drafting for the next, and the host never waits for either.

    The next is planned from the drafts before those, which have reached the host by then.

    Attributes:
        drafted: Whether the step that was planned last has drafts.
    """

    lagged = True

    def __init__(
        self, config: ServerConfig, preload: Preload | None, model_runner: Any, timer: StepTimer
    ) -> None:
        self._histories = DeviceHistories(config, preload, model_runner)
        self._table, self.backend = self._histories.table, self._histories.backend
        self.finish_all = self._histories.clear
        self.drafted = False
        self._config, self._timer, self._device = config, timer, self._table.max_lengths.device
        self._newcomers: list[int] = []  # since the last plan
        self._has_draft = np.zeros(len(self._table.max_lengths), np.bool_)
        self._token_cost: float | None = None  # that the next step's drafts are made at

    @property
    def device_bytes(self) -> int:
        return self._histories.device_bytes

    def join(self, batch: Any, resumed: bool = False) -> None:
        if new := self._histories.join(batch, batch.spec_info, resumed):
            self._newcomers += new
            self._has_draft[new] = False

    def plan(self, batch: Any, planner: Planner, max_draft: int) -> Plan:
        self.join(batch)
        req_indices = req_indices_of(batch)
        if len(self._newcomers) == len(req_indices):  # no step has decided for these
            self._token_cost = planner.begin_drafting(len(req_indices))
        while self._newcomers:
            planner.forget(self._newcomers.pop())
        self.drafted = self._token_cost is not None and planner.max_draft > 0
        missing = req_indices[~self._has_draft[req_indices]]
        if self.drafted and len(missing):
            self._propose(batch, upload(missing, self._device), missing, planner)
        return planner.plan(req_indices, max_draft=max_draft)

    def lengths(self, batch: Any, plan: Plan, max_draft: int) -> torch.Tensor:
        req_indices = batch.req_pool_indices
        if plan.lengths is None:
            self._lengths = self._table.share_out(req_indices, plan.draft_tokens, max_draft)
        else:
            width, drafted = plan.step.width, self._table.drafts.lengths[req_indices]
            limit = width - 1 if width else upload(plan.lengths.astype(np.int32), self._device)
            self._lengths = drafted.clamp_(max=limit)
        return self._lengths

    def verify_input(self, batch: Any, width: int, with_context: bool) -> VerifyInput:
        tokens = self._table.drafts.nodes[:, :width].index_select(0, batch.req_pool_indices)
        # The root is the engine's own, so that the output never depends on our history.
        tokens[:, 0] = last_accepted(batch.spec_info)
        return chains_for(batch, tokens, self._lengths, with_context)

    def launched(self, batch: Any, relayed: Any, planner: Planner, timed: Step | None) -> None:
        req_indices = req_indices_of(batch).copy()
        self._append(batch, relayed, 1 + self.drafted * self._config.max_draft_tokens)
        self._token_cost = planner.begin_drafting(len(req_indices))
        if self._token_cost is None:
            self._timer.end_step(timed)
            return
        self._timer.begin_drafting()
        probabilities = self._propose(batch, batch.req_pool_indices, req_indices, planner)
        self._timer.end_step(timed, (req_indices, probabilities))

    def extended(self, batch: Any, relayed: Any) -> None:
        """After a mixed step."""
        self._append(batch, relayed, 1)

    def finish(self, rid: str) -> None:
        """A row is reset when its next request joins."""

    def _append(self, batch: Any, relayed: Any, at_most: int) -> None:
        self._histories.append(batch, relayed, at_most)
        self._has_draft[req_indices_of(batch)] = False

    def _propose(
        self, batch: Any, req_indices: torch.Tensor, on_host: NDArray[np.int64], planner: Planner
    ) -> torch.Tensor:
        """Draft for some of the batch. Returns their probabilities [requests, K] on the device."""
        assert self._token_cost is not None
        self._has_draft[on_host] = True
        limits = self._token_cost, planner.max_draft
        drafts = self._histories.propose(batch, req_indices, on_host, *limits)
        return self._table.keep(req_indices, drafts)
