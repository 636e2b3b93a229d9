"""vLLM's EAGLE and MTP speculators, with our drafter's tokens merged into their drafts.

The head's first pass runs over the rows that the target has just verified, and writes the head's KV
for those that were accepted, whoever drafted them. So it is never skipped.
"""

import copy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from echodraft.drafting.backend import HeadDrafts
from echodraft.plugin.ranks import take_from_first_rank
from echodraft.plugin.vllm.hooks import JOINT_HOOKS, install_once
from echodraft.plugin.vllm.sampling import has_seeded_sample
from echodraft.plugin.vllm.speculator import EchodraftSpeculator


class JointSpeculator(EchodraftSpeculator):
    """Comes before a head's speculator, `head`, among the bases of a class."""

    head: ClassVar[Any]

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        install_once(JOINT_HOOKS)
        self.head.__init__(self, vllm_config, device)
        super().__init__(vllm_config, device, req_states)
        self.num_speculative_steps = self.head_steps
        self.use_acceptance_estimator = False  # it would grade the head by our tokens
        # [max_num_reqs, K]: the head's tokens, and those of them that it drew at random.
        self._from_head = torch.zeros(self._shape, dtype=torch.bool, device=device)
        self._drawn = torch.zeros_like(self._from_head)
        self._greedy = torch.zeros_like(self.temperature)
        self._holds_seeds = False
        self._is_unmerged = np.zeros(self._shape[0], np.bool_)  # each request's last draft

    def load_model(self, target_model: Any) -> None:
        self.head.load_model(self, target_model)
        if self.draft_logits is not None:
            self.draft_logits.drawn = self._drawn

    def set_attn(self, *args: Any) -> None:
        """The head's later passes have one width, whatever the target's builders were told."""
        spec = self.speculative_config
        told = spec.enable_adaptive_verification
        spec.enable_adaptive_verification = self.enable_adaptive_verification
        self.head.set_attn(self, *args)
        spec.enable_adaptive_verification = told

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The first pass is as wide as the target's. A fused graph of the rest has their number."""
        self.num_speculative_steps = self._depth
        self.head.init_cudagraph_manager(self, cudagraph_mode)
        self.num_speculative_steps = self.head_steps
        config = self.decode_cudagraph_manager.vllm_config = copy.copy(self.vllm_config)
        config.speculative_config = copy.copy(self.speculative_config)
        config.speculative_config.num_speculative_tokens = self.head_steps
        if self.head_steps == 1:  # vLLM goes by the whole draft's length, and would capture them
            self.decode_cudagraph_manager._capture_descs.clear()

    def capture(self) -> None:
        self.head.capture(self)
        super().capture()

    def sources(self, batch: Any) -> NDArray[Any]:
        """Which of the drafts being verified are the head's: [requests, K]. The host has them once
        it has the step's output, whose copy is queued next."""
        with self.copy_context(self._from_head[batch.idx_mapping]) as from_head:
            sources: NDArray[Any] = async_copy_to_np(from_head)
        return sources

    def prepare_propose(
        self, input_batch: Any, num_sampled: Any, num_rejected: Any, sampler: Any
    ) -> None:
        self.head.prepare_propose(self, input_batch, num_sampled, num_rejected, sampler)
        if self.draft_logits is not None and self.honours_seeds:
            self._holds_seeds = has_seeded_sample(sampler, input_batch.idx_mapping_np)

    @torch.inference_mode()
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        num_speculative_tokens: int | None = None,
        **options: Any,
    ) -> torch.Tensor:
        """Returns [requests, K] token ids."""
        batch, dp_state = input_batch, options.get("dp_sync_state")
        inputs = (
            *(batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states),
            *(num_sampled, num_rejected, last_sampled, next_prefill_tokens),
            # With a seed in the batch a draft must equal the target's draw, as the likeliest does
            # more often than another draw.
            self._greedy if self._holds_seeds else temperature,
            seeds,
        )
        # Each pass is a collective, so busy and idle data-parallel ranks must make the same number.
        steps = 0 if dp_state is not None and dp_state.skip_drafts else self.head_steps
        tokens: torch.Tensor
        if options.get("dummy_run"):
            if dp_state is not None and hasattr(self.prefill_cudagraph_manager, "follows"):
                # vLLM 0.35 makes a dummy batch anew with its padding, so its width may differ.
                options["dp_sync_state"] = replace(dp_state, uniform_token_count=None)
            tokens = self.head.propose(self, *inputs, num_speculative_tokens=steps, **options)
            return tokens

        orders = self._begin_step(batch, num_speculative_tokens)
        if dp_state is None:
            steps = min(orders.head_steps, orders.limit)
        self.skipped_head = steps < min(self.head_steps, orders.limit)
        with self._timing_head():
            tokens = self.head.propose(self, *inputs, num_speculative_tokens=steps, **options)

        steps, rows = min(steps, orders.limit), batch.idx_mapping
        sampled = verified = None
        if self.draft_logits is not None:
            sampled = self.temperature[rows] > 0
            verified = (num_sampled + num_rejected - 1).clamp_(min=0).int()
            if self._is_unmerged[batch.idx_mapping_np].any():
                verified.zero_()  # the drafter's own last draft is an older one
            self._is_unmerged[batch.idx_mapping_np] = orders.token_cost is None
        head = HeadDrafts(tokens[:, :steps], None, sampled, verified)
        if (merged := self._draft(batch, num_sampled, orders, head)) is not None:
            tokens, from_head = merged.tokens, merged.from_head
        else:
            tokens[:, steps:] = 0
            take_from_first_rank([tokens], self._group)
            self.num_valid_draft_tokens.index_fill_(0, rows, steps)
            from_head = (torch.arange(self._depth, device=rows.device) < steps).expand_as(tokens)
        self._from_head.index_copy_(0, rows, from_head)
        if sampled is not None:
            self._drawn.index_copy_(0, rows, from_head & sampled[:, None])
        return tokens


class JointEagleSpeculator(JointSpeculator, EagleSpeculator):
    head = EagleSpeculator


class JointMTPSpeculator(JointSpeculator, MTPSpeculator):
    head = MTPSpeculator


class JointGemma4Speculator(JointSpeculator, Gemma4Speculator):
    head = Gemma4Speculator
