"""What our NGRAM worker and our EAGLE worker have in common: all but the step itself."""

from abc import abstractmethod
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_model, get_serving
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from typing_extensions import override

from echodraft.drafting.config import ServerConfig
from echodraft.flags import read_flags
from echodraft.plugin.live_flags import LiveValues
from echodraft.plugin.memory import describe_memory, shared_preload
from echodraft.plugin.sglang.config.capabilities import Capabilities
from echodraft.plugin.sglang.config.drafter_choice import choose_after_loading
from echodraft.plugin.sglang.config.verify_backend import check_sliding_window
from echodraft.plugin.sglang.draft.corpora import ExternalCorpora
from echodraft.plugin.sglang.draft.source import DraftSource
from echodraft.plugin.sglang.features.draws import attach_params
from echodraft.plugin.sglang.features.live_limits import LiveLimits
from echodraft.plugin.sglang.features.metrics import StepMetrics
from echodraft.plugin.sglang.features.sampling import describe_sampling
from echodraft.plugin.sglang.graphs.runners import StepRunners
from echodraft.plugin.sglang.ranks import model_ranks
from echodraft.plugin.sglang.worker.start_line import announce, describe_steps
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Server, Shape
from echodraft.tokenizer import TokenizerSource


class DraftingWorker(BaseSpecWorker):
    """It goes before a stock worker among a class's bases.

    Attributes:
        allowed: The steps that the server may run.
        server: Those for which it has backends and graphs.
        keeps_memory: Whether a cache flush leaves the drafter's memory alone.
    """

    source: DraftSource
    allowed: Capabilities
    server: Server
    _runners: StepRunners

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._flags = read_flags()
        self._preload = shared_preload(self._flags, _tokenizer, model_ranks())
        self._measuring_memory = False
        self.keeps_memory = self._flags.keep_memory
        self.limits = LiveLimits(self._flags)
        self.step_metrics = StepMetrics()

    @property
    def target_runner(self) -> ModelRunner:
        return self.target_worker.model_runner

    @override
    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        check_sliding_window(self.target_runner)

    @override
    def prewarm_sampling(self) -> Any:
        # If SGLang sizes its KV pool by what is left, it next measures one step for the headroom.
        self._measuring_memory = self.target_runner.token_to_kv_pool.post_capture_active
        return super().prewarm_sampling()

    @override
    def note_request_finished(self, *, rid: str, natural_stop: bool) -> None:
        self.source.finish(rid)

    @override
    def clear_cache_pool(self) -> None:
        self.source.flush(self.keeps_memory)

    def set_limits(self, values: LiveValues) -> None:
        """All ranks call it between the same two steps."""
        self.limits.values = values
        cost = 0.0 if self.server.shape is Shape.FIXED else values.token_cost
        self.source.loop.planner.set_limits(self._limit_for(values.max_draft), cost)

    def _limit_for(self, max_draft: int | None) -> int | None:
        return max_draft

    @abstractmethod
    def _make_runners(self) -> StepRunners:
        """Settle `allowed`, and build the backends and graphs for it."""

    @abstractmethod
    def _profile(self) -> Profile: ...

    def _build_runners(self) -> None:
        runners = self._runners = self._make_runners()
        self.server = runners.describe(self.target_runner.max_running_requests)
        if runners.captured:
            self._additional_graph_memory_usage["target_verify"] = runners.memory_gb
            self._additional_graph_time_usage["target_verify"] = runners.seconds

    def _make_source(self, corpora: ExternalCorpora | None = None, head_steps: int = 0) -> None:
        runner, flags = self.target_runner, self._flags
        self._choice = choose_after_loading(runner, flags)
        on_host = self._choice.backend == "host"
        config = ServerConfig(
            max_draft_tokens=self.server.widths[-1] - 1,
            shape="tree" if self.allowed.trees and on_host else "chain",
            memory_mb=flags.memory_mb,
            vocab_size=runner.model_config.vocab_size,
            share=flags.share,
        )
        if on_host:
            from echodraft.plugin.sglang.draft.host import HostSource

            self.source = HostSource(config, self._preload, runner, corpora, head_steps)
        else:
            from echodraft.plugin.sglang.draft.device import DeviceSource

            self.source = source = DeviceSource(config, self._preload, runner, corpora, head_steps)
            if self._runners.captured:
                source.history.capture()

    def _plan_afresh(self) -> None:
        cost = self._flags.token_cost
        if self.server.shape is Shape.FIXED:
            self.source.plan_for(self.server, 0.0)
        elif cost is None or self._flags.live_flags:  # which may set the cost back to auto
            self.source.plan_for(self.server, self._profile())
        else:
            self.source.plan_for(self.server, cost)
        self.set_limits(self.limits.values)

    def _rebuild(self) -> None:
        """After a weight update has replaced SGLang's own graphs."""
        self._runners.release()
        self._build_runners()

    def _begin_step(self, batch: ScheduleBatch) -> None:
        if self._flags.sampling:
            attach_params(batch.sampling_info, batch.reqs)
        if batch.forward_mode.is_decode() and self._runners.is_stale:
            self._rebuild()
            self._plan_afresh()

    def _announce(self, drafts: str, not_ragged: str | None, *more: str) -> None:
        steps = describe_steps(
            self.allowed, self._runners, self.server, not_ragged, self._flags, self.limits.values
        )
        memory = describe_memory(self._flags, self._preload)
        drafter = self.source.describe(self._choice.reason)
        announce(drafts, self.allowed, [*steps, memory, describe_sampling(), drafter, *more])


def _tokenizer() -> TokenizerSource:
    model = get_model()
    return TokenizerSource(get_serving().tokenizer_path, model.revision, model.trust_remote_code)
