"""Set the shape of each step that a model runner runs. Every pipeline stage has its own."""

import logging
import statistics
from functools import partial
from typing import Any, TypeVar

import torch
from torch.distributed.constants import default_pg_timeout
from vllm.distributed.parallel_state import get_dp_group, get_pp_group
from vllm.distributed.utils import get_cpu_distributed_timeout_or_none
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.ranks import require_same_flags
from echodraft.plugin.vllm import device_lengths, flags_of, graphs, head_steps
from echodraft.plugin.vllm.backends import (
    Support,
    supported_shape,
    takes_unequal_widths,
    widest_fast_step,
)
from echodraft.plugin.vllm.data_parallel import Vote, agree_on_width
from echodraft.plugin.vllm.disaggregation import nixl_misses_state_sizes
from echodraft.plugin.vllm.draft_length import has_default_length, least_width, token_budget
from echodraft.plugin.vllm.hooks import NIXL_HOOKS, TRIM_HOOKS, install_once
from echodraft.plugin.vllm.lengths import DraftLengths, Lengths
from echodraft.plugin.vllm.profiling import time_dummy_step
from echodraft.plugin.vllm.scheduled import cut, reshape_dummy, scheduled_drafts
from echodraft.plugin.vllm.sizing import step_widths, widest_within
from echodraft.plugin.vllm.speculator import choose_backend
from echodraft.plugin.vllm.trimming import Trimming, choose_trimming, ranks_run_in_step
from echodraft.policy.candidates import Candidate
from echodraft.policy.planner import Planner
from echodraft.policy.profile import take_profile
from echodraft.policy.shape import Server, Shape

logger = logging.getLogger("vllm.echodraft")

_Limit = TypeVar("_Limit", Support, int)

_SHAPES = {
    Shape.UNIFORM: "one width a step",
    Shape.RAGGED: "a length for each request, where that pays",
    Shape.DEVICE: "a length for each request, under variable-length graphs",
}


class Trimmer:
    """Chooses the server's shape as it starts, and then shortens each step's drafts.

    Attributes:
        server: The steps that the planner may choose, once the KV cache exists.
        device_lengths: If the device shares out totals.
        lengths: Plans the steps, once the warm-up is over, on the stage that drafts.
        is_ragged: Whether the step in hand is to replay no graph of one width, whatever its widths.
        needs_exact_lengths: Whether a step of unequal widths must wait for true context lengths.
    """

    server: Server

    def __init__(self, runner: Any) -> None:
        self._config, self._flags = runner.vllm_config, flags_of(runner.vllm_config)
        _require_same_flags_beyond_the_stage(self._config)
        device = runner.device.type
        waiting_is_free = device == "cpu" or choose_backend(self._flags.backend, device) == "host"
        self.trimming = choose_trimming(self._config, self._flags.trim, waiting_is_free)
        if self.trimming.is_ours:
            install_once(TRIM_HOOKS)
        if nixl_misses_state_sizes(self._config):
            install_once(NIXL_HOOKS)
        self.device_lengths: device_lengths.DeviceLengths | None = None
        self.lengths: DraftLengths | None = None
        self.is_ragged = self.needs_exact_lengths = False
        self._reason = ""
        self._refusal: str | None = None  # of device lengths
        self._serving = self._agrees = False
        self._timed: Candidate | None = None
        self._last_length = 0
        self._head_steps = head_steps(self._config)
        self._max_draft = self._longest_draft = self._config.num_speculative_tokens
        self._limits: tuple[int | None, float | None] | None = None
        self._verified: dict[str, int] = {}  # at most, in the step in hand

    def before_backends(self, runner: Any, kv_cache_config: Any) -> None:
        if runner.speculator is not None:  # vLLM may have fitted the context to its memory
            runner.speculator.drafter.fit_context(runner.req_states.max_model_len)
        if self.trimming.is_ours:
            self._refusal = device_lengths.switch_on_backends(runner, kv_cache_config)

    def after_backends(self, runner: Any, is_profiling: bool) -> None:
        """Choose the shape, and ask for its graphs."""
        config, manager = self._config, runner.cudagraph_manager
        support, widest = supported_shape(runner), widest_fast_step(runner)
        is_async = config.scheduler_config.async_scheduling
        self.needs_exact_lengths = is_async and not takes_unequal_widths(runner)
        if self.trimming.is_ours:
            config.speculative_config.enable_adaptive_verification = False
        if not is_profiling and config.parallel_config.pipeline_parallel_size > 1:
            support, widest = _least_of_all_stages(support), _least_of_all_stages(widest)
        shape, self._reason = support
        if self.trimming.is_ours and shape is Shape.FIXED:
            self.trimming = Trimming.STOCK_SHAPE
            self._check_that_a_head_loses_nothing()
        if not self.trimming.is_ours:
            return
        if shape is Shape.RAGGED and not self._refusal and graphs.has_decode_graphs(manager):
            shape = Shape.DEVICE
        elif self.trimming is Trimming.PIPELINE:
            shape, self._reason = Shape.UNIFORM, "only the last pipeline stage holds the drafts"
        # Variable-length graphs take ranks of any widths, and so does a server with no graphs.
        has_graphs = not config.model_config.enforce_eager
        self._agrees = ranks_run_in_step(config) and has_graphs and shape is not Shape.DEVICE
        if self._agrees:
            shape, self._reason = Shape.UNIFORM, "data-parallel ranks must replay one graph"

        # A long draft must not cost the sampler more memory than a short one could.
        max_rows = get_max_chunk_logits(runner.vocab_size)
        if shape is not Shape.DEVICE:
            max_rows = max(max_rows, runner.max_num_reqs * least_width(config))
        max_rows = self._max_rows = min(max_rows, token_budget(config.scheduler_config))
        if widest < runner.decode_query_len and self._may_shorten_the_draft():
            self._longest_draft = max(widest - 1, self._head_steps)
        # An instance that only prefills may verify no draft, whatever its length.
        widest = min(1 + self._longest_draft, runner.decode_query_len)
        widths = step_widths(widest, min(self._head_steps, widest - 1))
        graphs.set_decode_graphs(manager, widths, shape is Shape.DEVICE, max_rows)
        self.server = graphs.describe_server(manager, shape, widths, max_rows)
        if shape is Shape.DEVICE:
            manager.adaptive_groups = runner.attn_groups
        if shape is Shape.DEVICE and self.trimming is Trimming.LAGGED:
            self.device_lengths = device_lengths.DeviceLengths(runner)
        if self._head_steps and runner.speculator is not None:
            graphs.follow_target(runner.speculator.prefill_cudagraph_manager, manager)

    def describe(self) -> str:
        """For the start-up line."""
        mode = self.trimming.value
        if self.trimming is Trimming.STOCK_SHAPE:
            mode = f"{mode} ({self._reason})"
        if not self.trimming.is_ours:
            may_pause = self._flags.live_flags is not None or self._flags.max_draft == 0
            if may_pause and self.trimming is not Trimming.ADAPTIVE:
                return f"{mode}; so a pause stops the drafter, but every step keeps its draft rows"
            return mode
        if self.device_lengths is not None:
            mode = "the worker sets each step's total and never waits, the device shares it out"
        refusal = f"; {self._refusal} rules out device lengths" if self._refusal else ""
        description = f"{mode}: {_SHAPES[self.server.shape]} ({self._reason}){refusal}"
        if self._is_shortened:
            cause = "the attention backend splits a long context only up to that length"
            return f"{description}; drafts stop at {self._longest_draft} tokens, because {cause}"
        return description

    def start(self, runner: Any) -> None:
        """Call it once the warm-up is over, on all ranks."""
        flags = self._flags
        if self.trimming.is_ours and runner.speculator is not None:
            costs = None if flags.live_flags else flags.token_cost  # the file may go back to auto
            planner = Planner(
                self.server,
                take_profile(self.server, partial(self._time, runner)) if costs is None else costs,
                runner.max_num_reqs,
                lagged=self.trimming in (Trimming.LAGGED, Trimming.PIPELINE),
                head_steps=self._head_steps,
            )
            self.lengths = runner.speculator.plan_with(planner, self.trimming)
        self.set_limits(runner, flags.max_draft, flags.token_cost)
        self._serving = True

    def set_limits(self, runner: Any, max_draft: int | None, token_cost: float | None) -> None:
        """Take the flags as they are now. The buffers and graphs stay as start-up made them."""
        if (max_draft, token_cost) == self._limits:
            return
        self._limits, allocated = (max_draft, token_cost), self._longest_draft
        self._max_draft = allocated if max_draft is None else min(max_draft, allocated)
        if runner.speculator is None:
            return
        runner.speculator.max_draft = self._max_draft
        if self._serving and (max_draft or 0) > allocated:
            message = "echodraft: ECHODRAFT_MAX_DRAFT=%d acts as %d, which start-up made room for"
            logger.warning(message, max_draft, allocated)
        if self._serving and token_cost is not None and self.lengths is None:
            logger.warning("echodraft: ECHODRAFT_TOKEN_COST has no effect: %s", self.trimming.value)
        if self.lengths is not None:
            self.lengths.planner.set_limits(max_draft, token_cost)

    def trim(self, scheduled: Any) -> Any:
        """The step to run. If it `is_ragged`, the device has yet to shorten its drafts."""
        self.is_ragged = False
        if not scheduled.total_num_scheduled_tokens:
            return scheduled
        if self._is_shortened and (scheduled.scheduled_new_reqs or not self._serving):
            # The warm-up's requests, and those that join with one token to go, have the full width.
            drafts = scheduled.scheduled_spec_decode_tokens
            scheduled = cut(scheduled, dict.fromkeys(drafts, self._longest_draft))
        if not self._serving:
            return self._fit_warm_up(scheduled)
        if self.trimming is Trimming.SCHEDULER:
            # The scheduler pads a request that joins with one token to go to the full length.
            joining = [request.req_id for request in scheduled.scheduled_new_reqs]
            lengths = dict.fromkeys(joining, min(self._last_length, self._max_draft))
            return self._fit(cut(scheduled, lengths)) if joining else scheduled
        limits = scheduled_drafts(scheduled)
        prefill_rows = scheduled.total_num_scheduled_tokens - len(limits) - sum(limits.values())
        total, each = self._plan(scheduled, limits, prefill_rows)
        if each is None:
            assert self.device_lengths is not None
            self.device_lengths.total, self.is_ragged = total, True
            self._verified = dict.fromkeys(limits, min(total, self._longest_draft))
            return scheduled
        if self.server.shape is Shape.UNIFORM:
            widest = 1 + min(limits.values(), default=0)
            # A width with no graph may also cost a backend new buffers.
            width = widest_within(self.server.widths, min(1 + max(each, default=0), widest))
            if self._agrees:
                vote = Vote(len(limits), width, widest, prefill_rows > 0)
                width = agree_on_width(vote, self.server.widths) or width
            each = [width - 1] * len(limits)
        self._verified = dict(zip(limits, each, strict=True))
        return cut(scheduled, self._verified)

    def trim_dummy(self, scheduled: Any) -> Any:
        """A step of the profile, or that of an idle data-parallel rank."""
        self.is_ragged = False
        if self._timed is not None:
            step, draft_tokens = self._timed
            self.is_ragged = step.width is None
            return reshape_dummy(scheduled, step.batch_size, step.batch_size + draft_tokens)
        if not (self._serving and ranks_run_in_step(self._config)):
            return scheduled
        width = agree_on_width(Vote(), self.server.widths) if self._agrees else None
        return reshape_dummy(scheduled, 1, width or 1)

    def trim_for_scheduler(self, request_ids: list[str], drafts: list[list[int]]) -> None:
        """Shorten the drafts that a sync scheduler gets for the next step, or an async one for the
        grammar masks of the step in hand."""
        if self._config.scheduler_config.async_scheduling:
            for request, token_ids in zip(request_ids, drafts, strict=True):
                del token_ids[self._verified.get(request, len(token_ids)) :]
        elif self.trimming is Trimming.SCHEDULER and self.lengths is not None and any(drafts):
            _, each = self.lengths.plan(request_ids, 0, max(map(len, drafts)))
            assert each is not None
            for token_ids, length in zip(drafts, each, strict=True):
                del token_ids[length:]
            self._last_length = max(each)

    @property
    def _is_shortened(self) -> bool:
        return bool(self._longest_draft < self._config.num_speculative_tokens)

    def _may_shorten_the_draft(self) -> bool:
        """A length that the command gives is kept, as are those of a schedule by batch size."""
        schedule = self._config.speculative_config.num_speculative_tokens_per_batch_size
        return has_default_length(self._config) and not schedule

    def _check_that_a_head_loses_nothing(self) -> None:
        spec, steps = self._config.speculative_config, self._head_steps
        if 0 < steps < spec.num_speculative_tokens and has_default_length(self._config):
            raise StartupError(
                f"ECHODRAFT_JOINT=1 would have every step verify {spec.num_speculative_tokens} "
                f"draft tokens in place of the head's {steps}, because {self._reason}. Set "
                f"ECHODRAFT_MAX_DRAFT={steps}, or a longer draft that you are willing to pay for."
            )

    def _plan(self, scheduled: Any, limits: dict[str, int], prefill_rows: int) -> Lengths:
        if not any(limits.values()):
            return Lengths(0, [0] * len(limits))
        if self.trimming is Trimming.PIPELINE:
            # It was planned for fewer requests if some have joined since.
            width = min(scheduled.planned_width, self._widest_for(len(limits)))
            length = min(width - 1, self._max_draft)
            return Lengths(length * len(limits), [length] * len(limits))
        assert self.lengths is not None
        usual = statistics.median_high(length for length in limits.values() if length)
        return self.lengths.plan([*limits], prefill_rows, usual)

    def _fit_warm_up(self, scheduled: Any) -> Any:
        """It must run the shapes that it asks for, or their kernels would compile in service. But
        vLLM keeps as much memory free as it took, so it gets the rows of the largest real step."""
        drafts = scheduled.scheduled_spec_decode_tokens
        if len(drafts) + sum(map(len, drafts.values())) <= self._max_rows:
            return scheduled
        widths = [(self._max_rows + index) // len(drafts) for index in range(len(drafts))]
        if self.server.shape is Shape.UNIFORM:
            widths = [min(w for w in self.server.widths if w >= widths[-1])] * len(drafts)
        return cut(scheduled, {r: max(w - 1, 0) for r, w in zip(drafts, widths, strict=True)})

    def _fit(self, scheduled: Any) -> Any:
        """Keep a step that was not planned as a whole to the server's rows."""
        limits = scheduled_drafts(scheduled)
        if len(limits) + sum(limits.values()) <= self._max_rows:
            return scheduled
        return cut(scheduled, dict.fromkeys(limits, self._widest_for(len(limits)) - 1))

    def _widest_for(self, requests: int) -> int:
        return widest_within(self.server.widths, self._max_rows // requests)

    @torch.inference_mode()
    def _time(self, runner: Any, candidate: Candidate) -> float:
        self._timed = candidate
        try:
            return time_dummy_step(runner, candidate.step.rows)
        finally:
            self._timed = None


def _require_same_flags_beyond_the_stage(config: Any) -> None:
    """The speculator has compared its tensor-parallel ranks. Elastic ranks join at any time."""
    parallel = config.parallel_config
    # Another rank may still be compiling its model, so it gets as long as a collective gives it.
    patience = get_cpu_distributed_timeout_or_none() or default_pg_timeout
    if parallel.pipeline_parallel_size > 1:
        require_same_flags(flags_of(config), get_pp_group(), patience)
    if ranks_run_in_step(config) and not parallel.enable_elastic_ep:
        require_same_flags(flags_of(config), get_dp_group(), patience)


def _least_of_all_stages(limit: _Limit) -> _Limit:
    group = get_pp_group()
    stages = [limit] * group.world_size
    torch.distributed.all_gather_object(stages, limit, group=group.cpu_group)
    return min(stages)
