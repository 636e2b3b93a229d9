"""The Triton backend for callers that hand over token ids: it keeps their history on the device."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton

from echodraft.drafting.config import DraftConfig
from echodraft.drafting.device.launcher import Launcher
from echodraft.drafting.draft import DraftBatch
from echodraft.drafting.host.state import MAX_RETIRED_BYTES, request_bytes
from echodraft.drafting.model import PROBABILITY_ONE
from echodraft.drafting.preload import Preload
from echodraft.drafting.tokens import TokenIds, as_int32

_FIRST_SHAPE = (8, 256)


def _device() -> torch.device:
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    if not torch.accelerator.is_available():
        raise ValueError("the 'triton' backend found no accelerator: use the 'host' backend")
    return torch.accelerator.current_accelerator()


class TritonBackend:
    """Takes the calls of `HostBackend`, and settles commits at the same moments."""

    def __init__(self, config: DraftConfig, preload: Preload | None = None) -> None:
        self._tokens = torch.zeros(_FIRST_SHAPE, dtype=torch.int32, device=_device())
        self._lengths = self._tokens.new_zeros(len(self._tokens))
        self.launcher = Launcher(config, self._tokens, self._lengths, preload)
        self._slots: dict[Hashable, int] = {}
        self._sizes: dict[int, int] = {}  # of the slots in use
        self._unsettled: dict[int, int] = {}
        self._retired: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        """multiprocessing shares a tensor's memory with the receiver, so hand it copies."""
        tensors = {name: vars(self)[name] for name in ("_tokens", "_lengths", "launcher")}
        return vars(self) | copy.deepcopy(tensors)

    def start(self, request_id: Hashable, prompt_ids: TokenIds, scope: str) -> None:
        if request_id in self._slots:
            raise ValueError(f"request id {request_id!r} is already in use")
        ids = as_int32(prompt_ids)
        slot = self._slots[request_id] = min(set(range(len(self._sizes) + 1)) - set(self._sizes))
        self._sizes[slot] = 0
        self._append(slot, torch.tensor(ids))
        self.launcher.open(slot, len(ids), scope)

    def extend(self, request_id: Hashable, token_ids: TokenIds) -> None:
        slot = self._slot(request_id)
        ids = as_int32(token_ids)
        if len(ids):
            self._append(slot, torch.tensor(ids))
            self._unsettled[slot] = self._unsettled.get(slot, 0) + len(ids)

    def finish(self, request_id: Hashable) -> None:
        slot = self._slot(request_id)
        del self._slots[request_id]
        if slot not in self._unsettled:
            del self._sizes[slot]
            return
        self._retired.append(slot)
        if sum(request_bytes(self._sizes[slot]) for slot in self._retired) > MAX_RETIRED_BYTES:
            self._settle()

    def propose(
        self, request_ids: Iterable[Hashable], token_cost: float, max_tokens: int
    ) -> DraftBatch:
        asked = [self._slot(request_id) for request_id in request_ids]
        self._settle()
        if not asked:
            return DraftBatch.empty(0)
        slots, rows = np.unique(asked, return_inverse=True)
        batch = self._batch(slots.tolist())
        longest = max(self._sizes[slot] for slot in asked)
        wanted = torch.ones_like(batch, dtype=torch.int32)
        drafts = self.launcher.propose(batch, wanted, longest, token_cost, max_tokens)
        lengths, tokens, chances = (field.cpu().numpy()[rows] for field in drafts[:3])
        depth = np.arange(max_tokens, dtype=np.int32)
        return DraftBatch(
            lengths,
            tokens[:, :max_tokens].astype(np.int32),
            (depth - 1) * (depth < lengths[:, None]),
            chances[:, :max_tokens] / PROBABILITY_ONE,
        )

    def _slot(self, request_id: Hashable) -> int:
        if request_id not in self._slots:
            raise KeyError(f"unknown request id {request_id!r}")
        return self._slots[request_id]

    def _batch(self, slots: Sequence[int]) -> torch.Tensor:
        return torch.tensor(slots, dtype=torch.int64, device=self._tokens.device)

    def _append(self, slot: int, ids: torch.Tensor) -> None:
        start, end = self._sizes[slot], self._sizes[slot] + len(ids)
        slots, room = self._tokens.shape
        if slot >= slots or end > room:
            more_slots = slots * (slot >= slots)
            more_room = max(triton.next_power_of_2(end) - room, 0)
            self._tokens = torch.nn.functional.pad(self._tokens, (0, more_room, 0, more_slots))
            self._lengths = torch.nn.functional.pad(self._lengths, (0, more_slots))
            self.launcher.resize(self._tokens, self._lengths)
        self._tokens[slot, start:end] = ids
        self._lengths[slot] = self._sizes[slot] = end

    def _settle(self) -> None:
        if self._unsettled:
            self.launcher.settle(self._batch([*self._unsettled]), max(self._unsettled.values()))
            self._unsettled.clear()
        while self._retired:
            del self._sizes[self._retired.pop()]
