"""Mend the steps that vLLM's scheduler makes under speculation, and the order that they run in."""

import logging
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.distributed.parallel_state import get_tp_group

from echodraft.plugin.live_flags import LiveFlags, LiveValues
from echodraft.plugin.vllm import counters, flags_of, is_ours, reports
from echodraft.plugin.vllm.grammar import narrow_masks
from echodraft.plugin.vllm.reservation import Reservation
from echodraft.policy.ranks import on_first_rank

logger = logging.getLogger("vllm.echodraft")


def start_serving(original: Callable[..., None], core: Any) -> None:
    """Around a step of the engine core's start-up that follows the warm-up and the scheduler."""
    original(core)
    if not is_ours(core.vllm_config):
        return
    flags = flags_of(core.vllm_config)
    widths = core.collective_rpc(_start_worker)
    if all(widths):
        core.scheduler.echodraft = Reservation(core.vllm_config, widths[-1], flags.max_draft)
    if flags.live_flags is not None:
        core.scheduler.echodraft_live_flags = LiveFlags(flags, logger)


def _start_worker(worker: Any) -> tuple[int, ...] | None:
    from echodraft.plugin.vllm import runner  # which only a worker can load

    return runner.start_serving(worker.model_runner)


def _reservation(scheduler: Any) -> Reservation | None:
    return getattr(scheduler, "echodraft", None)


def _poll(live: LiveFlags, vllm_config: Any) -> LiveValues:
    """Under an external launcher each rank has a scheduler, and would see a change in its own
    time."""
    if vllm_config.parallel_config.distributed_executor_backend == "external_launcher":
        return on_first_rank(get_tp_group(), live.poll)
    return live.poll()


def schedule(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Around `Scheduler.schedule`. The live flags go with the step, so all ranks change in it."""
    live = getattr(scheduler, "echodraft_live_flags", None)
    values = live and _poll(live, scheduler.vllm_config)
    if reservation := _reservation(scheduler):
        if values:
            reservation.max_draft = values.max_draft
        reservation.before_step(scheduler)
    scheduled = original(scheduler, *args, **kwargs)
    if values:
        scheduled.live_flags = tuple(values)  # the attribute is pickled with the fields
    return scheduled


def update_after_schedule(original: Callable[..., None], scheduler: Any, scheduled: Any) -> None:
    """Around `Scheduler._update_after_schedule`, before the step is accounted for."""
    _unpad_first_tokens(scheduled)
    if reservation := _reservation(scheduler):
        reservation.after_step(scheduler, scheduled)
    original(scheduler, scheduled)


def get_grammar_bitmask(original: Callable[..., Any], scheduler: Any, scheduled: Any) -> Any:
    """Around `Scheduler.get_grammar_bitmask`."""
    output = original(scheduler, scheduled)
    if reservation := _reservation(scheduler):
        requests = output.structured_output_request_ids if output else ()
        reservation.grammars = len(requests)
        if requests:
            drafts = (scheduled.scheduled_spec_decode_tokens.get(each, ()) for each in requests)
            output.grammar_bitmask = narrow_masks(
                output.grammar_bitmask, drafts, reservation.widths
            )
    return output


def update_from_output(
    original: Callable[..., Any], scheduler: Any, scheduled: Any, runner_output: Any
) -> Any:
    """Around `Scheduler.update_from_output`."""
    report = reports.take_from_worker(runner_output)
    if report and report.next_width and (reservation := _reservation(scheduler)):
        reservation.plan_width(scheduler, runner_output.req_ids, report.next_width)
    outputs = counters.update_from_output(original, scheduler, scheduled, runner_output)
    for client in outputs.values():
        # Only our hooks in the Python front end would take the report out again.
        if report and client.scheduler_stats and not envs.VLLM_USE_RUST_FRONTEND:
            counted = counters.count_head_tokens(report, runner_output, outputs)
            reports.send_to_front_end(client.scheduler_stats, counted)
    return outputs


def _unpad_first_tokens(scheduled: Any) -> None:
    """A request that joins with one token to go is padded with placeholder drafts. If that is its
    first token it runs as a prefill, from whose recurrent state they cannot be rolled back."""
    for request in scheduled.scheduled_new_reqs:
        if request.num_computed_tokens == 0:
            padding = len(scheduled.scheduled_spec_decode_tokens.pop(request.req_id, ()))
            scheduled.num_scheduled_tokens[request.req_id] -= padding
            scheduled.total_num_scheduled_tokens -= padding


def sort_batch_req_ids(
    original: Callable[..., list[str]],
    tokens: dict[str, int],
    drafts: dict[str, list[int]],
    decode_query_len: int,
) -> list[str]:
    """Around the order of a batch, which puts a prefill chunk of the full width ahead of the
    decodes that have no draft. Backends take all from the first prefill on for prefills."""
    order = original(tokens, drafts, decode_query_len)
    return sorted(order, key=lambda request: 0 if drafts.get(request) else tokens[request])
