"""How long a draft the scheduler reserves, in its token budget and in the KV cache.

It would reserve the full length for every request, however little is verified.
"""

import statistics
from collections.abc import Sequence
from itertools import chain
from typing import Any

from echodraft.plugin.vllm import head_steps
from echodraft.plugin.vllm.draft_length import least_width
from echodraft.plugin.vllm.sizing import reserved_width, widest_within

# The most of the token budget that decodes may take while a prefill is short of it.
_DECODE_SHARE = 0.25
_MAX_KV_USAGE = 0.9  # above it, a long draft's blocks could get a request preempted
_MAX_MASKS = 1024  # of grammars in one step: the scheduler fills them one by one


class Reservation:
    """A long draft gets only what neither a prefill nor another request wants.

    Attributes:
        widths: Those that a step may have, and the full one, for which vLLM makes grammar masks.
        grammars: The requests that had one in the last step.
        max_draft: The flag, as it is now.
    """

    def __init__(self, vllm_config: Any, widths: Sequence[int], max_draft: int | None) -> None:
        self.widths = sorted({*widths, vllm_config.uniform_decode_query_len})
        self._step_widths = widths
        self.max_draft = max_draft
        self._head_width = 1 + head_steps(vllm_config)  # which a head alone would always have
        self.grammars = 0
        self._least = least_width(vllm_config)
        self._is_async = vllm_config.scheduler_config.async_scheduling
        self._is_pipeline = vllm_config.parallel_config.pipeline_parallel_size > 1
        self._length = widths[-1] - 1  # that the last step has set
        self._last_planned = 1

    def before_step(self, scheduler: Any) -> None:
        """Shorten the drafts for prefills that have come since they were set."""
        if self._length < self._least:
            return
        free = scheduler.max_num_scheduled_tokens
        chunked = (request for request in scheduler.running if request.is_prefill_chunk)
        for request in chain(scheduler.waiting, scheduler.kv_holding_waiting, chunked):
            free -= request.num_tokens - request.num_computed_tokens
            if free <= 0:
                break
        length = max(self._width(scheduler, free), self._head_width) - 1
        if length < self._length:
            for request in scheduler.running:
                request.spec_token_ids = request.spec_token_ids[:length]

    def after_step(self, scheduler: Any, scheduled: Any) -> None:
        """Set how long the drafts for the next step may be."""
        tokens, drafts = scheduled.num_scheduled_tokens, scheduled.scheduled_spec_decode_tokens
        budget = scheduler.max_num_scheduled_tokens
        width = self._width(scheduler, budget)
        if (
            self._is_async
            and scheduled.total_num_scheduled_tokens >= budget
            and any(count > 1 for request, count in tokens.items() if request not in drafts)
        ):  # so the budget has cut a prefill short
            width = widest_within(
                self._step_widths, min(width, budget * _DECODE_SHARE / len(tokens))
            )
        length = min(scheduled.num_spec_tokens_to_schedule, max(width, self._head_width) - 1)
        if self.max_draft is not None:
            length = min(length, self.max_draft)
        scheduled.num_spec_tokens_to_schedule = self._length = length
        if self._is_pipeline and drafts:
            # The attribute is pickled with the fields.
            scheduled.planned_width = statistics.median_high(
                getattr(scheduler.requests[request], "planned_width", self._last_planned)
                for request in drafts
            )

    def plan_width(self, scheduler: Any, request_ids: Sequence[str], width: int) -> None:
        """Take in what the last pipeline stage has planned for these requests."""
        self._last_planned = width
        for request in filter(None, map(scheduler.requests.get, request_ids)):
            request.planned_width = width

    def _width(self, scheduler: Any, free_tokens: int) -> int:
        if scheduler.kv_cache_manager.usage > _MAX_KV_USAGE:
            free_tokens = 0
        width = reserved_width(self._step_widths, len(scheduler.running), free_tokens, self._least)
        return widest_within(self._step_widths, min(width, _MAX_MASKS / max(self.grammars, 1)))
