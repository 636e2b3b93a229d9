"""The speculator of Model Runner V2."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.distributed.parallel_state import get_tp_group
from vllm.triton_utils import HAS_TRITON
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from echodraft.drafting.backend import DeviceDrafts, HeadDrafts
from echodraft.drafting.config import MAX_VOCAB_SIZE, ServerConfig
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.memory import describe_memory, shared_preload
from echodraft.plugin.ranks import require_same_flags, take_from_first_rank
from echodraft.plugin.readback import Readback
from echodraft.plugin.vllm import flags_of, head_steps, is_ours
from echodraft.plugin.vllm.config import LOSSLESS_METHODS, tokenizer_of
from echodraft.plugin.vllm.device_lengths import DeviceLengths
from echodraft.plugin.vllm.drafter import RunnerDrafter
from echodraft.plugin.vllm.hooks import SAMPLING_HOOKS, install_once
from echodraft.plugin.vllm.host_copies import copy_context
from echodraft.plugin.vllm.lengths import DraftLengths, Launched, Orders
from echodraft.plugin.vllm.scope import scope_of
from echodraft.plugin.vllm.trimming import Trimming, has_random_drafts
from echodraft.policy.planner import Planner

# Where something else decides what is verified, the drafter skips only the hopeless tokens.
_UNTRIMMED_COST = 0.01


def choose_backend(asked: str | None, device_type: str) -> str:
    if asked == "triton" and not HAS_TRITON:
        raise StartupError("vLLM found no working Triton here: set ECHODRAFT_BACKEND=host")
    return asked or ("triton" if HAS_TRITON and device_type == "cuda" else "host")


def _is_context_fitted_after_profile(vllm_config: Any) -> bool:
    """With `--max-model-len -1`, vLLM lowers the context to fit what its profile leaves free.

    An extensible KV cache is then measured again after the warm-up. So the drafter's token history,
    which takes gigabytes at a model's full context, can stay out of the profile.
    """
    is_fitted = vllm_config.model_config.original_max_model_len == -1
    return is_fitted and bool(vllm_config.cache_config.enable_extensible_kv_cache)


def disable_extensible_kv_cache(original: Callable[..., None], worker: Any) -> None:
    """Around the worker's method. The profile that follows must see the whole token history."""
    original(worker)
    runner = worker.model_runner
    if is_ours(worker.vllm_config) and runner.speculator is not None:
        with worker._maybe_get_memory_pool_context("runtime"):  # so that sleep frees it
            runner.speculator.drafter.fit_context(runner.req_states.max_model_len)


class EchodraftSpeculator(BaseSpeculator):
    """Drafts from 0 to K tokens for each request.

    Rows past a draft's end hold token 0. If one is verified, it is as a draft like any other, so
    no choice of lengths can change the output.

    Attributes:
        max_draft: The longest draft that the flags allow now.
        num_valid_draft_tokens: [max_num_reqs], on the device: each request's last draft length.
        draft_token_confidence_probs: [requests, K], for vLLM's adaptive verification.
        enable_adaptive_verification: Whether the command asked for that, so that vLLM trims.
        device_lengths: Gets the confidences, where the plugin has the device share out totals.
        skipped_head: Whether a sure copy saved a draft head's later passes in the last step.
        copy_context: Within which each copy to the host must be made.
    """

    skipped_head = False

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        flags, spec = flags_of(vllm_config), vllm_config.speculative_config
        self._config, self._group = vllm_config, get_tp_group()
        require_same_flags(flags, self._group)
        self._req_states = req_states
        self.max_draft = self._depth = spec.num_speculative_tokens
        self.head_steps = head_steps(vllm_config)
        self._has_random_drafts = has_random_drafts(vllm_config)
        backend = choose_backend(flags.backend, device.type)
        self.enable_adaptive_verification = spec.enable_adaptive_verification
        self.honours_seeds = flags.sampling and spec.rejection_sample_method in LOSSLESS_METHODS
        if self.honours_seeds:
            install_once(SAMPLING_HOOKS)

        config = ServerConfig(
            max_draft_tokens=self._depth,
            memory_mb=flags.memory_mb,
            vocab_size=min(req_states.vocab_size, MAX_VOCAB_SIZE),
            share=flags.share,
        )
        preload = shared_preload(
            flags, partial(tokenizer_of, vllm_config.model_config), self._group
        )
        context = 1 if _is_context_fitted_after_profile(vllm_config) else None
        joint = self.head_steps > 0
        self.drafter = RunnerDrafter(backend, config, req_states, preload, joint, context)
        self._shape = (req_states.max_num_reqs, self._depth)
        self.num_valid_draft_tokens = torch.zeros(self._shape[0], dtype=torch.int32, device=device)
        self._no_confidences = torch.zeros(self._shape, device=device)
        self.draft_token_confidence_probs = self._no_confidences
        self._no_drafts = torch.zeros(self._shape, dtype=torch.int64, device=device)
        # The first broadcast builds a communicator, whose memory vLLM must see as it profiles.
        take_from_first_rank([self._no_drafts], self._group)
        self._lengths: DraftLengths | None = None
        self.device_lengths: DeviceLengths | None = None
        in_flight = vllm_config.max_concurrent_batches - 1
        self.copy_context = copy_context(device)
        self._readback: Readback[Launched] = Readback(
            self._shape, in_flight, device, PIN_MEMORY, self.copy_context
        )
        head = f" with {self.head_steps} steps of the {spec.method} head," * bool(self.head_steps)
        self._settings = (
            f"up to {self._depth} draft tokens{head} on the {backend} backend, token cost "
            f"{'measured' if flags.token_cost is None else flags.token_cost}, "
            f"{describe_memory(flags, preload)}"
        )

    @property
    def description(self) -> tuple[str, str]:
        """Clauses for the start-up line."""
        size = self.drafter.device_bytes / 2**20
        return self._settings, f"{size:.0f} MiB of device memory in all"

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """The drafter's graphs depend on none of the target's."""

    def capture(self) -> None:
        self.drafter.backend.capture()
        if self.device_lengths is not None:
            self.device_lengths.warmup_budget_kernel()

    def plan_with(self, planner: Planner, trimming: Trimming) -> DraftLengths:
        """From now on, draft only as far as the planner finds that it pays."""
        in_flight = self._readback.max_in_flight
        # A pipeline's last stage plans as soon as it has launched a step.
        ahead = {Trimming.LAGGED: in_flight, Trimming.PIPELINE: 1}.get(trimming, 0)
        self._lengths = DraftLengths(
            planner,
            self._readback,
            max(in_flight, 1) if self._has_random_drafts else ahead,
            self._req_states,
            self._group,
            blind=self._has_random_drafts,
        )
        return self._lengths

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self.drafter.start(req_index, new_req_data, scope_of(new_req_data, self._config))
        self.num_valid_draft_tokens[req_index].zero_()
        if self._lengths is not None:
            self._lengths.planner.forget(req_index)

    def sources(self, batch: Any) -> NDArray[np.bool_] | None:
        """Which of the drafts being verified are a draft head's."""
        return None

    @torch.inference_mode()
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Any,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        *_: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> torch.Tensor:
        """Returns [requests, K] token ids."""
        batch, size = input_batch, input_batch.num_reqs
        if dummy_run:
            return self._no_drafts[:size]
        orders = self._begin_step(batch, num_speculative_tokens)
        if (proposal := self._draft(batch, num_sampled, orders)) is not None:
            return proposal.tokens
        self.num_valid_draft_tokens.index_fill_(0, batch.idx_mapping, 0)
        return self._no_drafts[:size].zero_()  # vLLM may have written -1 into it

    def _begin_step(self, batch: Any, reserved: int | None) -> Orders:
        """`reserved` is the longest draft that the scheduler has room for."""
        self.drafter.count_new_tokens(batch)
        limit = self.max_draft if reserved is None else min(reserved, self.max_draft)
        if self._lengths is not None:
            return self._lengths.begin_step(batch, limit)
        return Orders(limit, _UNTRIMMED_COST if limit else None, self.head_steps)

    def _timing_head(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._lengths is None else self._lengths.timing_head()

    def _draft(
        self, batch: Any, num_sampled: torch.Tensor, orders: Orders, head: HeadDrafts | None = None
    ) -> DeviceDrafts | None:
        """Ends the step. Returns `None` if the orders are not to draft."""
        proposal = None
        self.draft_token_confidence_probs = self._no_confidences
        if orders.token_cost is not None:
            if self._lengths is not None:
                self._lengths.begin_drafting()
            proposal = self.drafter.propose(
                batch, num_sampled, orders.token_cost, orders.limit, head
            )
            take_from_first_rank(proposal, self._group)
            self.num_valid_draft_tokens.index_copy_(0, batch.idx_mapping, proposal.lengths)
            self.draft_token_confidence_probs = proposal.confidences
        if self.device_lengths is not None:
            confidences = proposal and proposal.confidences
            self.device_lengths.set_confidences(batch.idx_mapping, confidences)
        if self._lengths is not None:
            self._lengths.end_step(batch, proposal and proposal.probabilities)
        return proposal
