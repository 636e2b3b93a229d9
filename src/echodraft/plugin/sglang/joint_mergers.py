"""Merge our draft with the head's chain, on the device or on the host."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.runtime_context import get_parallel

from echodraft.drafting.backend import HeadDrafts
from echodraft.drafting.config import ServerConfig
from echodraft.drafting.host.backend import HostBackend
from echodraft.drafting.preload import Preload
from echodraft.plugin.sglang.device_histories import Accepted, DeviceHistories
from echodraft.plugin.sglang.histories import Histories, in_flight
from echodraft.plugin.sglang.joint_chains import Chains, HeadChain
from echodraft.plugin.sglang.relay import req_indices_of, upload
from echodraft.plugin.sglang.timing import StepTimer
from echodraft.policy.forecast import Probabilities
from echodraft.policy.shape import Step


class DeviceMerger:
    """Its kernels are queued between the head's passes and the target's. Nothing waits."""

    def __init__(
        self, config: ServerConfig, preload: Preload | None, model_runner: Any, timer: StepTimer
    ) -> None:
        self._histories = DeviceHistories(config, preload, model_runner, joint=True)
        self.backend, self.finish_all = self._histories.backend, self._histories.clear
        self.device_bytes = self._histories.device_bytes
        self._timer = timer
        self._ones = torch.ones_like(self._histories.table.max_lengths)
        self._columns = torch.arange(config.max_draft_tokens, device=self._ones.device)
        self._drafts: tuple[Any, torch.Tensor] | None = None  # for the planner, a step later

    def join(self, batch: Any) -> list[int]:
        # Before its first decode step, a request's steps have given it one token each.
        last = Accepted(batch.spec_info.bonus_tokens, self._ones[: len(batch.reqs)])
        return self._histories.join(batch, last)

    def merge(
        self, batch: Any, head: HeadChain, cost: float, limit: int, verified: NDArray[np.int32]
    ) -> tuple[Chains, None]:
        self._timer.begin_drafting()
        chain = HeadDrafts(head.tokens)
        if head.probs is not None:
            sampled = batch.sampling_info.top_ks > 1
            chain = chain._replace(sampled=sampled, verified=upload(verified, sampled.device))
        req_indices, on_host = batch.req_pool_indices, req_indices_of(batch).copy()
        drafts = self._histories.propose(batch, req_indices, on_host, cost, limit, chain)
        table = self._histories.table
        self._drafts = on_host, table.keep(req_indices, drafts)
        lengths = table.drafts.lengths.index_select(0, req_indices)
        from_head = drafts.from_head & (self._columns < lengths[:, None])
        tokens = table.drafts.nodes[:, 1:].index_select(0, req_indices)
        return Chains(tokens, lengths, from_head), None

    def launched(self, batch: Any, result: Any, width: int | None, timed: Step | None) -> None:
        """`width` is `None` for a prefill or a mixed step."""
        if width is not None:
            accepted = Accepted(result.next_token_ids, result.accept_lens)
            self._histories.append(batch, accepted, width)
        elif batch.forward_mode.is_mixed():
            accepted = Accepted(result.next_token_ids, self._ones[: len(batch.reqs)])
            self._histories.append(batch, accepted, 1)
        drafts, self._drafts = self._drafts, None
        self._timer.end_step(timed, drafts)

    def finish(self, rid: str) -> None:
        """A row is reset when its next request joins."""


class HostMerger:
    """A step that merges waits for the head's tokens, and the device idles until its input is up.

    So all else is done before that, while the head runs. A step that skips us waits for nothing.
    """

    device_bytes = 0

    def __init__(self, config: ServerConfig, preload: Preload | None, timer: StepTimer) -> None:
        self.backend = HostBackend(config, preload, joint=True)
        self._histories = Histories(self.backend, config.share)
        self.finish, self.finish_all = self._histories.finish, self._histories.clear
        self._config, self._timer = config, timer
        self._last: tuple[list[Any], Any] = [], None  # the last launch's requests and result

    def join(self, batch: Any) -> list[int]:
        return req_indices_of(batch)[self._histories.join(batch)].tolist()

    def merge(
        self, batch: Any, head: HeadChain, cost: float, limit: int, verified: NDArray[np.int32]
    ) -> tuple[Chains, Probabilities]:
        tokens = head.tokens
        self._timer.begin_drafting()
        state = self._histories.update(batch, self._unprocessed_tokens(batch))
        sampled = None
        if head.probs is None:
            self.backend.propose([], 0, 1)  # which learns from the new tokens
        else:  # that has to know what was verified, so it comes with the merge
            sampled = np.array([req.sampling_params.top_k > 1 for req in batch.reqs])
        chain = HeadDrafts(tokens.cpu().numpy(), sampled=sampled, verified=verified)
        depth = self._config.max_draft_tokens
        drafts = self.backend.propose(batch.reqs, cost, depth, chain)
        drafts = get_parallel().tp_group.broadcast_object(drafts, src=0)
        drafts = drafts.truncated([min(left, limit) for left in state.remaining_tokens])
        assert drafts.from_head is not None
        inside = np.arange(depth) < drafts.lengths[:, None]
        padded = np.where(inside, drafts.tokens, self._config.vocab_size - 1)
        columns = padded, drafts.lengths, drafts.from_head
        table = upload(np.column_stack(columns).astype(np.int64), tokens.device)
        chains = Chains(table[:, :depth], table[:, depth], table[:, depth + 1 :].bool())
        return chains, drafts.probabilities

    def launched(self, batch: Any, result: Any, width: int | None, timed: Step | None) -> None:
        self._last = list(batch.reqs), result
        self._timer.end_step(timed)

    def _unprocessed_tokens(self, batch: Any) -> list[list[int]]:
        """From the scheduler's own copy of the last result, which does not wait for the head."""
        lagging, (reqs, result) = in_flight(batch), self._last
        committed = {}
        if any(lagging) and result is not None:
            result.copy_done.synchronize()
            rows = result.next_token_ids.view(len(reqs), -1).tolist()
            counts = [1] * len(reqs) if result.accept_lens is None else result.accept_lens.tolist()
            committed = {req: row[:n] for req, row, n in zip(reqs, rows, counts, strict=True)}
        pairs = zip(batch.reqs, lagging, strict=True)
        return [committed.get(req, []) if lags else [] for req, lags in pairs]
