"""Do not pad a prompt of one token with placeholder drafts."""

from collections.abc import Callable

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler

from echodraft.plugin.hooks import Patch, hook

PATCH = Patch(
    "vllm/one-token-prompt",
    "vllm.v1.core.sched.scheduler",
    adds="and not prefill_scheduled\n                        and num_computed_tokens > 0\n",
)


@hook(
    "vllm.v1.core.sched.scheduler.Scheduler._update_after_schedule",
    retired_by="padding only a request that has computed tokens",
    patch=PATCH,
)
def unpad_first_tokens(
    original: Callable[..., None], scheduler: Scheduler, scheduled: SchedulerOutput
) -> None:
    """A prompt of one token is padded with placeholder drafts. It runs as a prefill, from whose
    recurrent state they cannot be rolled back."""
    for request in scheduled.scheduled_new_reqs:
        if request.num_computed_tokens == 0:
            padding = len(scheduled.scheduled_spec_decode_tokens.pop(request.req_id, ()))
            scheduled.num_scheduled_tokens[request.req_id] -= padding
            scheduled.total_num_scheduled_tokens -= padding
    original(scheduler, scheduled)
