"""The speculator of Model Runner V2."""

import logging
import math
import re
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.distributed.parallel_state import get_tp_group
from vllm.triton_utils import HAS_TRITON
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from echodraft.drafting.config import MAX_VOCAB_SIZE, DraftConfig
from echodraft.flags import read_flags
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.memory import describe_memory, shared_preload
from echodraft.plugin.vllm.config import tokenizer_of
from echodraft.plugin.vllm.feed import Feed, Step
from echodraft.plugin.vllm.graphs import graph_widths
from echodraft.plugin.vllm.hooks import METRICS_HOOKS, TRIM_HOOKS, install_once
from echodraft.plugin.vllm.planner import Planner
from echodraft.plugin.vllm.scope import scope_of
from echodraft.plugin.vllm.sources import HostSource, Proposal, TritonSource
from echodraft.plugin.vllm.trimming import Trimming, choose_trimming

logger = logging.getLogger("vllm.echodraft")  # under vLLM's, for its handler and level

# Where something else decides what is verified, the drafter skips only the hopeless tokens.
_UNTRIMMED_COST = 0.01
_LOG_SECONDS = 30
_WARM_UP_ID = re.compile(r"_\w*warmup")


def choose_backend(asked: str | None, device_type: str) -> str:
    if asked == "triton" and not HAS_TRITON:
        raise StartupError("vLLM found no working Triton here: set ECHODRAFT_BACKEND=host")
    return asked or ("triton" if HAS_TRITON and device_type == "cuda" else "host")


class EchodraftSpeculator(BaseSpeculator):
    """Drafts from 0 to K tokens for each request.

    Rows past a draft's end hold token 0. If one is verified, it is as a draft like any other, so
    no choice of lengths can change the output.

    Attributes:
        num_valid_draft_tokens: [slots], on the device: the length of each request's last draft.
        draft_token_confidence_probs: [requests, K], for vLLM's adaptive verification.
        warming_up: Whether every request so far was one of vLLM's own.
    """

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        flags = read_flags()
        self._flags = flags
        self._req_states = req_states
        self._depth = vllm_config.speculative_config.num_speculative_tokens
        backend = choose_backend(flags.backend, device.type)
        waiting_is_free = backend == "host" or device.type == "cpu"
        self.trimming = choose_trimming(vllm_config, flags.trim, waiting_is_free)
        self.enable_adaptive_verification = self.trimming is Trimming.ADAPTIVE
        install_once(METRICS_HOOKS)
        if self.trimming.is_ours:
            install_once(TRIM_HOOKS)

        config = DraftConfig(
            max_draft_tokens=self._depth,
            memory_mb=flags.memory_mb,
            vocab_size=min(req_states.vocab_size, MAX_VOCAB_SIZE),
        )
        source = TritonSource if backend == "triton" else HostSource
        history = req_states.all_token_ids.gpu, req_states.total_len.gpu
        preload = shared_preload(
            flags, partial(tokenizer_of, vllm_config.model_config), get_tp_group()
        )
        self._source = source(config, *history, preload)
        self._shape = (req_states.max_num_reqs, self._depth)
        self.num_valid_draft_tokens = torch.zeros(self._shape[0], dtype=torch.int32, device=device)
        self.draft_token_confidence_probs = torch.zeros(self._shape, device=device)
        self._no_drafts = torch.zeros(self._shape, dtype=torch.int64, device=device)
        # At most this many of each request's tokens are news to the drafter.
        self._unread = np.zeros(self._shape[0], np.int64)
        self._steps = 0
        self._next_log = 0.0 if flags.token_cost is None else math.inf
        self.warming_up = True
        self._has_graphs = False
        self._in_flight = vllm_config.max_concurrent_batches - 1
        self._feed = Feed(self._shape, self._in_flight, device, PIN_MEMORY)
        self.planner = self._make_planner()
        logger.info(
            "echodraft: up to %d draft tokens on the %s backend, token cost %s, %s; %s",
            self._depth,
            backend,
            "measured" if flags.token_cost is None else flags.token_cost,
            describe_memory(flags, preload),
            self.trimming.value,
        )

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        self._has_graphs = cudagraph_mode.has_full_cudagraphs()

    def capture(self) -> None:
        """The drafter has no graph of its own."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """A resumed request starts anew, with what it has generated as part of its prompt."""
        # Some of the warm-up comes after vLLM's own call to `reset_state`.
        if self.warming_up and not _WARM_UP_ID.match(new_req_data.req_id):
            self.warming_up = False
            self.reset_state()
        self._source.open(req_index, new_req_data.prefill_token_ids, scope_of(new_req_data))
        self.num_valid_draft_tokens[req_index].zero_()
        self._unread[req_index] = 0
        self.planner.forget(req_index)

    def reset_state(self) -> None:
        """Forget the warm-up's text, and its timings, which include compilation."""
        self._source.clear_memory()
        self.planner.take_in(self._feed.receive(leave=0))
        self.planner = self._make_planner()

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
        verified = batch.num_draft_tokens_per_req
        self._unread[batch.idx_mapping_np] += 1 if verified is None else 1 + verified
        limit = self._depth if num_speculative_tokens is None else num_speculative_tokens
        if not self.trimming.is_ours:
            return self._draft(batch, num_sampled, _UNTRIMMED_COST, limit).tokens

        self._steps += 1
        self.planner.take_in(self._feed.receive(leave=self._in_flight))
        self.planner.share_timings(self._steps)
        self._log_token_cost(size)
        widths = batch.num_scheduled_tokens
        uniform = not batch.has_prefill and widths.min() == widths.max()
        step = Step(self._steps, batch.req_ids, int(widths[0]) if uniform else None)
        if self.planner.rests(size, decodes_only=not batch.has_prefill):
            self.num_valid_draft_tokens.index_fill_(0, batch.idx_mapping, 0)
            self._feed.send(step, None)
            return self._no_drafts[:size].zero_()  # vLLM may have written -1 into it
        self._feed.begin_drafting()
        cost = self.planner.drafting_cost(size, self._has_graphs)
        proposal = self._draft(batch, num_sampled, cost, limit)
        self._feed.send(step, proposal.probabilities)
        return proposal.tokens

    def draft_lengths(self, request_ids: Sequence[str], graphs: Any | None) -> list[int]:
        """How many draft tokens each request should verify next.

        `graphs` is the runner's graph manager, or `None` unless the step only decodes.
        """
        leave = self._in_flight if self.trimming is Trimming.LAGGED else 0
        self.planner.take_in(self._feed.receive(leave))
        widths = graphs and graph_widths(graphs, self.planner.widths, len(request_ids))
        return self.planner.plan(request_ids, widths).tolist()

    def _draft(self, batch: Any, num_sampled: torch.Tensor, cost: float, limit: int) -> Proposal:
        most_new = int(self._unread[batch.idx_mapping_np].max())
        self._unread[batch.idx_mapping_np] = 0
        proposal = self._source.propose(batch, num_sampled, most_new, cost, limit)
        self.num_valid_draft_tokens.index_copy_(
            0, batch.idx_mapping, proposal.num_valid_draft_tokens
        )
        self.draft_token_confidence_probs = proposal.confidences
        return proposal

    def _log_token_cost(self, batch_size: int) -> None:
        if self.warming_up or time.monotonic() < self._next_log:
            return
        self._next_log = time.monotonic() + _LOG_SECONDS
        if get_tp_group().rank_in_group == 0:
            cost = self.planner.token_cost(batch_size)
            logger.info("echodraft: token cost %.3f at batch size %d", cost, batch_size)

    def _make_planner(self) -> Planner:
        lagged = self.trimming is Trimming.LAGGED
        slots = self._req_states.req_id_to_index
        return Planner(slots, self._shape, self._flags.token_cost, lagged, get_tp_group())
