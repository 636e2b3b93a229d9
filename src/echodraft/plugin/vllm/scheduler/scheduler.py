"""The scheduler's part of a step: reserve room for drafts, and pass our messages on."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from typing_extensions import override
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from echodraft.plugin.hooks import hook
from echodraft.plugin.info import Info, info_changes
from echodraft.plugin.live_flags import LiveFlags, LiveValues
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.vllm import wire
from echodraft.plugin.vllm.hooking import extend
from echodraft.plugin.vllm.scheduler.counting import count_step, decoding_requests
from echodraft.plugin.vllm.scheduler.reservation import Reservation
from echodraft.plugin.vllm.scheduler.scopes import Scopes

logger = logging.getLogger("vllm.echodraft")

_INFO_SECONDS = 5.0  # until the info is sent again, since a front end may make its metrics anew


@hook(
    "vllm.v1.engine.core.EngineCore.__init__",
    retired_by="letting a speculator set each step's draft lengths, and talk to the scheduler",
)
def start_serving(
    original: Callable[..., None], core: EngineCore, *args: Any, **kwargs: Any
) -> None:
    """A speculator is not told when the warm-up ends, and cannot extend the scheduler that the
    command names.

    Setting `scheduler_cls` would displace the user's class, or the one that vLLM picks for a model.
    """
    original(core, *args, **kwargs)
    if not wire.is_ours(core.vllm_config):
        return
    try:
        workers: list[tuple[Sequence[int], Info | None]]
        workers = core.collective_rpc("echodraft_start_serving")
    except BaseException:
        core.shutdown()  # or an engine in the caller's process would keep its workers and memory
        raise
    if isinstance(core.scheduler, Scheduler):
        widths, infos = zip(*workers, strict=True)
        scheduler = extend(core.scheduler, EchodraftScheduler)
        scheduler.set_up(widths[-1] if all(widths) else (), infos[-1])
    else:
        logger.warning(
            "echodraft: %s does not derive from vLLM's Scheduler, so each request is kept apart, "
            "every draft is reserved at full length, and live flags and some metrics are off",
            type(core.scheduler).__name__,
        )


class EchodraftScheduler(Scheduler):
    def set_up(self, widths: Sequence[int], info: Info | None) -> None:
        """`widths` are those that a step may have, if the workers trim."""
        config = self.vllm_config
        flags = wire.settings_of(config).flags
        self._scopes = Scopes(config)
        self._reservation = Reservation(self, widths, flags.max_draft) if widths else None
        if widths and widths[-1] == 1:
            self.num_spec_tokens = 0  # or it would pad a request that joins with one token to go
        self._live_flags = LiveFlags(flags, logger) if flags.live_flags else None
        # What the last pipeline stage has planned for each request, and for its latest batch.
        self._planned_widths: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._last_planned_width = 1
        self._info = info
        self._sent_info: Info | None = None
        self._info_due = 0.0
        # The Rust front end would count our entries in the statistics as LoRA adapters.
        self._reports = self.collect_stats and not envs.VLLM_USE_RUST_FRONTEND

    @override
    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._reservation is not None:
            self._reservation.before_step()
        return super().schedule(*args, **kwargs)

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """`schedule` calls this last, also where a user's class has its own copy of that method.
        An async scheduler then reserves the next step's drafts."""
        super()._update_after_schedule(scheduler_output)
        live_flags = self._poll_live_flags()
        if self._reservation is not None:
            self._reservation.after_step(scheduler_output, live_flags)
        joining = (self.requests[data.req_id] for data in scheduler_output.scheduled_new_reqs)
        scopes = {request.request_id: self._scopes.of(request) for request in joining}
        note = wire.StepNote(scopes, live_flags, self._planned_width(scheduler_output))
        wire.send_to_workers(scheduler_output, note)

    @override
    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput) -> GrammarOutput | None:
        masks = super().get_grammar_bitmask(scheduler_output)
        if self._reservation is not None:
            self._reservation.narrow_masks(masks, scheduler_output)
        return masks

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        report = wire.take_from_worker(model_runner_output)
        if report is None:
            return super().update_from_output(scheduler_output, model_runner_output)
        self._info = report.info
        decodes = decoding_requests(self.requests, model_runner_output) if self._reports else {}
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if report.next_width is not None:
            self._last_planned_width = report.next_width
            for request in filter(None, map(self.requests.get, model_runner_output.req_ids)):
                self._planned_widths[request] = report.next_width
        for client in outputs.values():
            if client.scheduler_stats and self._reports:
                counts = count_step(report, decodes, model_runner_output, outputs)
                wire.send_to_front_end(client.scheduler_stats, report._replace(counts=counts))
        return outputs

    @override
    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        """vLLM also sends statistics once at start-up, so the info metric needs no request."""
        stats = super().make_stats(*args, **kwargs)
        is_due = self._info != self._sent_info or time.monotonic() >= self._info_due
        if stats is not None and self._reports and is_due:
            wire.send_info(stats, info_changes(self._sent_info, self._info))
            self._sent_info, self._info_due = self._info, time.monotonic() + _INFO_SECONDS
        return stats

    def _poll_live_flags(self) -> LiveValues | None:
        if self._live_flags is None:
            return None
        # Here each rank has a scheduler, and would see a change in its own time.
        if self.parallel_config.distributed_executor_backend == "external_launcher":
            return Ranks(get_tp_group()).on_first(self._live_flags.poll)
        return self._live_flags.poll()

    def _planned_width(self, scheduled: SchedulerOutput) -> int | None:
        drafts = scheduled.scheduled_spec_decode_tokens
        if self.parallel_config.pipeline_parallel_size == 1 or not drafts:
            return None
        planned, last = self._planned_widths, self._last_planned_width
        return statistics.median_high(planned.get(self.requests[each], last) for each in drafts)
