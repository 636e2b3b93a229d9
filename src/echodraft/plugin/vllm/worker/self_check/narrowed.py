"""Keep a server to the shapes that have passed the self-check."""

from dataclasses import replace
from typing import Any

from typing_extensions import override
from vllm.v1.core.sched.output import SchedulerOutput

from echodraft.plugin.self_check.verdict import Verdict
from echodraft.plugin.vllm.hooking import extend
from echodraft.plugin.vllm.worker import graphs, startup
from echodraft.plugin.vllm.worker.runner import EchodraftRunner
from echodraft.plugin.vllm.worker.step import WorkerStep, cut, scheduled_drafts
from echodraft.plugin.vllm.worker.trimming.local import LocalTrimmer


class NarrowedTrimmer(LocalTrimmer):
    """It also narrows the steps whose shape the planner does not choose."""

    def avoid_dropped_shapes(self) -> None:
        # A draft that a grammar has cut would make a step ragged.
        self._short_drafts_stand_alone = False

    @override
    def trim(self, scheduled: SchedulerOutput, *args: Any, **kwargs: Any) -> WorkerStep:
        """Under pipeline parallelism a width is planned before anyone knows of the prefill."""
        decodes = scheduled_drafts(scheduled)
        has_prefill = len(decodes) < len(scheduled.num_scheduled_tokens)
        if has_prefill and not self.server.drafts_beside_prefill:
            scheduled = cut(scheduled, dict.fromkeys(decodes, 0))
        return super().trim(scheduled, *args, **kwargs)


def narrow(runner: EchodraftRunner, verdict: Verdict) -> None:
    """Call it before the profile is taken. Raises `StartupError` if the server cannot comply."""
    trimmer = runner.trimmer
    if not isinstance(trimmer, LocalTrimmer):
        raise verdict.refusal(trimmer.mode)
    server = verdict.narrow(trimmer.server)
    if not verdict.shapes.ragged:
        # A step of one width would replay them too, if it is too large for that width's graphs.
        graphs.drop_ragged(runner.cudagraph_manager)
        server = replace(server, ragged_graphs={})
    trees = trimmer.tree_server if verdict.shapes.trees else None
    narrowed = startup.make_trimmer(
        runner, trimmer.mode, server, trimmer.lag, server.widths[-1] - 1, trees
    )
    extend(narrowed, NarrowedTrimmer, outermost=True).avoid_dropped_shapes()
    runner.trimmer = narrowed
    if server.widths[-1] > 1 and not server.drafts_beside_prefill:
        runner.prefills_need_exact_lengths = bool(runner.scheduler_config.async_scheduling)
