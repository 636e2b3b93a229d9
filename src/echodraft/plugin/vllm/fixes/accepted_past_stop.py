"""Do not count the draft tokens that a stop token or the length limit cut off as accepted."""

from collections import Counter
from collections.abc import Callable

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from echodraft.plugin.hooks import Patch, hook
from echodraft.plugin.vllm import acceptance

PATCH = Patch(
    "vllm/accepted-past-stop",
    "vllm.v1.core.sched.scheduler",
    adds="len(new_token_ids) - num_sampled",
)


@hook(
    "vllm.v1.core.sched.scheduler.Scheduler.update_from_output",
    retired_by="counting accepted tokens after the stop checks",
    patch=PATCH,
)
def count_only_sent_tokens(
    original: Callable[..., dict[int, EngineCoreOutputs]],
    scheduler: Scheduler,
    scheduled: SchedulerOutput,
    result: ModelRunnerOutput,
) -> dict[int, EngineCoreOutputs]:
    """The scheduler counts accepted tokens before it cuts them at a stop token or the length
    limit."""
    sampled = result.sampled_token_ids or []
    accepting = [(row, len(tokens)) for row, tokens in enumerate(sampled) if len(tokens) > 1]
    outputs = original(scheduler, scheduled, result)
    cut = {result.req_ids[row]: count for row, count in accepting if len(sampled[row]) < count}
    if not cut:
        return outputs
    unsent: Counter[int] = Counter()
    for output in (each for client in outputs.values() for each in client.outputs):
        if output.request_id in cut:
            before, after = cut.pop(output.request_id), len(output.new_token_ids)
            unsent.update(acceptance.unsent_positions(before, after))
            if (own := output.spec_decode_metrics) is not None:
                own.histogram[before - 1] -= 1
                own.histogram[after - 1] += 1
                own.per_step_accepted[-1:] = [after - 1] * bool(own.per_step_accepted)
    for client in outputs.values():
        acceptance.deduct(client.scheduler_stats, unsent)
    return outputs
