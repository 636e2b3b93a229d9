"""Draft from vLLM's token history with either backend. Requests go by their vLLM slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from echodraft.drafting.config import DraftConfig
from echodraft.drafting.model import PROBABILITY_ONE
from echodraft.drafting.preload import Preload


class Proposal(NamedTuple):
    """A step's drafts on the device, by row. Past a draft's length, everything is zero."""

    num_valid_draft_tokens: torch.Tensor  # [requests] of int32
    tokens: torch.Tensor  # [requests, K] of int64
    probabilities: torch.Tensor  # [requests, K] of int32: Q15 chance to be reached and accepted
    confidences: torch.Tensor  # [requests, K] of float32: chance to be accepted once reached


class TritonSource:
    """Reads the history in place. `tokens` is [slots, max_model_len], `lengths` [slots]."""

    def __init__(
        self,
        config: DraftConfig,
        tokens: torch.Tensor,
        lengths: torch.Tensor,
        preload: Preload | None = None,
    ) -> None:
        from echodraft.drafting.device.launcher import Launcher

        self._launcher = Launcher(config, tokens, lengths, preload)
        self._unopened: dict[int, tuple[int, str]] = {}
        fields = *self._launcher.state, *self._launcher.drafts
        self.device_bytes: int = sum(field.nbytes for field in fields if torch.is_tensor(field))

    def open(self, slot: int, prompt_ids: Sequence[int], scope: str) -> None:
        # vLLM writes the prompt to the device only after it has told the speculator.
        self._unopened[slot] = len(prompt_ids), scope

    def propose(
        self, batch: Any, num_sampled: torch.Tensor, most_new: int, cost: float, max_tokens: int
    ) -> Proposal:
        """Take in up to `most_new` tokens of each request, and draft for those that sampled."""
        for slot in self._unopened.keys() & batch.idx_mapping_np.tolist():
            self._launcher.open(slot, *self._unopened.pop(slot))
        longest = int(batch.seq_lens_cpu_upper_bound.numpy().max())
        self._launcher.settle(batch.idx_mapping, most_new)
        drafts = self._launcher.propose(batch.idx_mapping, num_sampled, longest, cost, max_tokens)
        return Proposal(*(field[: batch.num_reqs] for field in drafts))

    def clear_memory(self) -> None:
        self._launcher.clear_memory()


class HostSource:
    """The same on the host, which waits for each step's tokens."""

    device_bytes = 0

    def __init__(
        self,
        config: DraftConfig,
        tokens: torch.Tensor,
        lengths: torch.Tensor,
        preload: Preload | None = None,
    ) -> None:
        from echodraft.drafting.host.backend import HostBackend

        self._backend = HostBackend(config, preload)
        self._depth = config.max_draft_tokens
        self._tokens, self._lengths = tokens, lengths
        self._known: dict[int, int] = {}

    def open(self, slot: int, prompt_ids: Sequence[int], scope: str) -> None:
        if slot in self._known:
            self._backend.finish(slot)
        self._backend.start(slot, prompt_ids, scope)
        self._known[slot] = len(prompt_ids)

    def propose(
        self, batch: Any, num_sampled: torch.Tensor, most_new: int, cost: float, max_tokens: int
    ) -> Proposal:
        device = self._tokens.device
        lengths = self._lengths[batch.idx_mapping, None]
        tail = (lengths + torch.arange(-most_new, 0, device=device)).clamp(min=0)
        tails = self._tokens[batch.idx_mapping[:, None], tail]
        news = torch.cat((lengths, num_sampled[:, None], tails), dim=1).cpu().numpy()
        for slot, row in zip(batch.idx_mapping_np.tolist(), news, strict=True):
            self._backend.extend(slot, row[len(row) - (row[0] - self._known[slot]) :])
            self._known[slot] = int(row[0])

        sampled = news[:, 1] > 0
        drafts = self._backend.propose(batch.idx_mapping_np[sampled].tolist(), cost, max_tokens)
        tokens = np.zeros((batch.num_reqs, self._depth), np.int64)
        tokens[sampled, :max_tokens] = drafts.tokens
        chances = np.zeros((batch.num_reqs, self._depth + 1), np.float32)
        chances[:, 0] = PROBABILITY_ONE
        chances[sampled, 1 : max_tokens + 1] = drafts.probabilities * PROBABILITY_ONE
        fields = (
            (chances[:, 1:] > 0).sum(axis=1, dtype=np.int32),
            tokens,
            chances[:, 1:].astype(np.int32),
            chances[:, 1:] / np.maximum(chances[:, :-1], 1),
        )
        return Proposal(*(torch.from_numpy(field).to(device) for field in fields))

    def clear_memory(self) -> None:
        self._backend.clear_memory()
