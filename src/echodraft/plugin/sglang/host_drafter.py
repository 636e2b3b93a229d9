"""Draft on the host, from the tokens of the step before."""

from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel

from echodraft.drafting.config import ServerConfig
from echodraft.drafting.draft import DraftBatch
from echodraft.drafting.host.backend import HostBackend
from echodraft.drafting.host.corpus import Corpus
from echodraft.drafting.layout import lay_out
from echodraft.drafting.preload import Preload
from echodraft.plugin.sglang.corpora import ExternalCorpora
from echodraft.plugin.sglang.graph_sizes import drafts_trees
from echodraft.plugin.sglang.histories import Histories
from echodraft.plugin.sglang.relay import host_lengths, upload
from echodraft.plugin.sglang.timing import StepTimer
from echodraft.plugin.sglang.verify_input import VerifyInput, from_host
from echodraft.policy.planner import Plan, Planner
from echodraft.policy.shape import Step


class HostDrafter:
    """A step that drafts waits for the last one, so it is planned by the drafts themselves.

    A step that skips drafting waits for nothing, and its tokens are caught up later.

    Attributes:
        drafted: Whether the step that was planned last has drafts.
    """

    lagged = False

    def __init__(
        self,
        config: ServerConfig,
        preload: Preload | None,
        corpora: ExternalCorpora,
        timer: StepTimer,
    ) -> None:
        self.backend = HostBackend(config, preload)
        self.drafted = False
        self._config, self._corpora, self._timer = config, corpora, timer
        self._histories = Histories(self.backend, config.share)
        self.join, self.finish = self._histories.join, self._histories.finish
        self.finish_all = self._histories.clear
        # Compile the rest now, so that no request waits for it.
        lay_out(DraftBatch.empty(1), [0], np.zeros(1, np.int64), width=1, pad=0)
        Corpus([0])

    def plan(self, batch: Any, planner: Planner, max_draft: int) -> Plan:
        size = len(batch.reqs)
        indices, cost = np.arange(size), planner.begin_drafting(size)
        trees = self._config.shape == "tree" and drafts_trees(planner, size)
        is_behind, self.drafted = not self.drafted, cost is not None
        if cost is None:
            self.join(batch)
            return planner.plan(indices, max_draft=max_draft, uniform=trees)

        # From the end of the step in flight the device idles, and all of that is drafting's cost.
        self._timer.begin_drafting()
        self.join(batch)
        if is_behind:
            # While the device is still busy, learn from the steps that skipped drafting.
            self._histories.catch_up(batch)
            self.backend.propose([], 0, 1)
        self._state = self._histories.update(batch)
        host_lengths(batch.req_to_token_pool).require(batch)
        self.backend.set_corpora(self._corpora.active)
        self.backend.trees = trees
        drafts = self.backend.propose(batch.reqs, cost, self._config.max_draft_tokens)
        drafts = get_parallel().tp_group.broadcast_object(drafts, src=0)
        limits = [min(left, planner.max_draft) for left in self._state.remaining_tokens]
        self._drafts = drafts.truncated(limits)
        planner.record(indices, self._drafts.probabilities)
        plan = planner.plan(indices, max_draft=max_draft, uniform=trees)
        self._timer.end_drafting()
        return plan

    def lengths(self, batch: Any, plan: Plan, max_draft: int) -> torch.Tensor:
        assert plan.lengths is not None
        self._lengths = np.minimum(self._drafts.lengths, plan.lengths).astype(np.int32)
        return torch.from_numpy(self._lengths)

    def verify_input(self, batch: Any, width: int, with_context: bool) -> VerifyInput:
        seq_lens, pad = batch.seq_lens_cpu.long().numpy(), self._config.vocab_size - 1
        rows = lay_out(self._drafts, self._state.last_tokens, seq_lens, width, pad=pad)
        # Drafts end at a request's limit, but padding may run past the model's last position.
        np.minimum(rows.table[1], batch.model_config.context_len - 1, out=rows.table[1])
        lengths = upload(self._lengths, batch.seq_lens.device)
        verify_input = from_host(rows, lengths, seq_lens if with_context else None)
        self._timer.end_drafting()
        return verify_input

    def launched(self, batch: Any, relayed: Any, planner: Planner, timed: Step | None) -> None:
        self._timer.end_step(timed)

    def extended(self, batch: Any, relayed: Any) -> None:
        """The tokens of a mixed step are caught up like any others."""
