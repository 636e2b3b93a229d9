"""Own the drafter's tensors and launch its kernels, over a history that someone else keeps."""

import torch
import triton
import triton.language as tl

from echodraft.drafting import model as m
from echodraft.drafting.config import DraftConfig
from echodraft.drafting.preload import Preload
from echodraft.drafting.prior import load_prior
from echodraft.kernels.drafter import state as s
from echodraft.kernels.drafter.grow import grow_kernel
from echodraft.kernels.drafter.scan import scan_kernel
from echodraft.kernels.drafter.settle import (
    choose_kernel,
    claim_kernel,
    learn_kernel,
    open_kernel,
    sweep_kernel,
)

_ROWS_PER_SWEEPER = 4


class Launcher:
    """Drafts chains on a device. A step allocates nothing and never waits for the device.

    Args:
        config: The drafter's settings.
        tokens: [slots, longest history] of int32, on the device.
        lengths: [slots] of int32: how many tokens each slot holds.
        preload: Text for the memory to start with.
    """

    def __init__(
        self,
        config: DraftConfig,
        tokens: torch.Tensor,
        lengths: torch.Tensor,
        preload: Preload | None = None,
    ) -> None:
        self._config, self._preload = config, preload
        self._device = tokens.device
        self._depth = config.max_draft_tokens
        rows = m.memory_rows(config.memory_mb)
        self.state = s.State(
            # An empty tensor has no address to hand to a kernel.
            memory=self._zeros(max(rows, 1), m.WAYS, dtype=torch.int64),
            overflow=self._zeros(max(rows, 1)),
            learned=self._zeros(m.NUM_WEIGHTS, s.WEIGHT_FIELDS),
            touched=self._zeros(m.NUM_WEIGHTS),
            clocks=self._zeros(s.NUM_CLOCKS, dtype=torch.int64),
            embeddings=torch.from_numpy(load_prior()).to(self._device),
            tables=torch.tensor([*map(int, s.TABLES)], dtype=torch.int32, device=self._device),
            memory_rows=tl.constexpr(rows),
            vocab_size=tl.constexpr(config.vocab_size),
            max_draft_tokens=tl.constexpr(self._depth),
            preloaded=tl.constexpr(preload is not None),
            constants_digest=tl.constexpr(s.CONSTANTS_DIGEST),
            **self._allocate(len(tokens)),
        )
        self._history = s.History(tokens, lengths, tokens.stride(0))
        self._take_in_preload()

    def resize(self, tokens: torch.Tensor, lengths: torch.Tensor) -> None:
        """Follow the history to larger tensors."""
        old, used = self.state, len(self.state.requests)
        self.state = old._replace(**self._allocate(len(tokens)))
        self.state.requests[:used] = old.requests
        self.state.lanes[:used] = old.lanes
        self.state.seen[:used] = old.seen
        self._history = s.History(tokens, lengths, tokens.stride(0))

    def open(self, slot: int, prompt_length: int, scope: str) -> None:
        """Begin a request, whose prompt must already be in its slot."""
        seed = m.scope_seed(scope)
        # In halves, because Triton compiles anew for an integer that needs another type.
        low = (seed + (1 << 31)) % (1 << 32) - (1 << 31)
        open_kernel[(1,)](self.state, self._history, slot, prompt_length, low, seed >> 32)

    def settle(self, slots: torch.Tensor, most_tokens: int) -> None:
        """Take in what the distinct `slots` [rows] gained, at most `most_tokens` each."""
        rows = len(slots)
        learn_kernel[(rows,)](self.state, self._history, slots, num_warps=8)
        for index in range(triton.cdiv(most_tokens, m.ROUND_TOKENS)):
            choose_kernel[(rows,)](self.state, self._history, slots, num_warps=8)
            claim_kernel[(rows,)](self.state, index)
            sweep_kernel[(triton.cdiv(rows, _ROWS_PER_SWEEPER),)](self.state)

    def propose(
        self,
        slots: torch.Tensor,
        wanted: torch.Tensor,
        longest: int,
        token_cost: float,
        max_tokens: int,
    ) -> s.Drafts:
        """Draft for the distinct, settled `slots` [rows] where `wanted` [rows] is positive.

        `longest` estimates the longest history. It sets how many programs scan, not what they
        find. The result has a row for every slot, and the next call overwrites it.
        """
        rows = len(slots)
        parts = min(triton.cdiv(max(longest, 1), s.SCAN_BLOCK), s.SCAN_PARTS)
        cost = round(token_cost * m.PROBABILITY_ONE)
        scan_kernel[(rows, parts)](self.state, self._history, slots, wanted, num_warps=8)
        grow_kernel[(rows,)](
            self.state,
            self._history,
            slots,
            wanted,
            self.drafts,
            parts,
            cost,
            max_tokens,
            num_warps=8,
        )
        return self.drafts

    def clear_memory(self) -> None:
        """Forget what requests taught, and start again from the preloaded text, if any."""
        state = self.state
        if self._preload is not None and not state.clocks.any():
            return  # nothing was taught, and a large text takes seconds
        for learned in (state.memory, state.overflow, state.learned, state.clocks):
            learned.zero_()
        self._take_in_preload()

    def _take_in_preload(self) -> None:
        """The host fills the table, which is far quicker than a launch for every 32 tokens."""
        if self._preload is None:
            return
        from echodraft.drafting.host.backend import HostBackend

        filled = HostBackend(self._config, self._preload).state
        self.state.memory[: len(filled.slots)] = torch.from_numpy(filled.slots)
        self.state.overflow[: len(filled.slots)] = torch.from_numpy(filled.overflow)

    def _allocate(self, slots: int) -> dict[str, torch.Tensor]:
        """Make room for the drafts of `slots` requests, and return their part of the state."""
        shape = (slots, self._depth)
        self.drafts = s.Drafts(
            lengths=self._zeros(slots),
            tokens=self._zeros(*shape, dtype=torch.int64),
            probabilities=self._zeros(*shape),
            confidences=self._zeros(*shape, dtype=torch.float32),
        )
        return {
            "requests": self._zeros(slots, s.REQUEST_FIELDS, dtype=torch.int64),
            "lanes": self._zeros(slots, s.LANE_FIELDS),
            "seen": self._zeros(slots, 1 << m.SEEN_BITS),
            "ballots": self._zeros(slots, s.BALLOT_SIZE),
            "updates": self._zeros(slots, 3, s.UPDATE_FIELD, dtype=torch.int64),
            "rankings": self._zeros(slots, s.SCAN_PARTS, m.LANES, dtype=torch.int64),
            "paths": self._zeros(slots, m.WINDOW + self._depth),
        }

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)
