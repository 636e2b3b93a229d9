"""SGLang's EAGLE worker, which verifies the head's chain merged with our draft."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

from echodraft.drafting.config import ServerConfig
from echodraft.plugin.sglang import hooks, joint_chains, worker_hooks
from echodraft.plugin.sglang.base_worker import DraftingWorker
from echodraft.plugin.sglang.graph_sizes import largest_plan
from echodraft.plugin.sglang.joint_drafter import JointDrafter
from echodraft.plugin.sglang.joint_graphs import JointRunners, joint_budget
from echodraft.plugin.sglang.joint_shapes import check_fixed_width, joint_shapes, reserve_widest
from echodraft.plugin.sglang.metrics import HeadShare
from echodraft.plugin.sglang.profiling import DummyJointSteps
from echodraft.plugin.sglang.relay import download
from echodraft.plugin.sglang.verify_backend import check_sliding_window
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Shape, Step

_STOCK_ATTRIBUTES = {"speculative_num_draft_tokens", "speculative_num_steps", "_draft_worker"}


class JointWorker(DraftingWorker, EAGLEWorkerV2):
    """Hands the stock step a verify input, so verifying and draft-extend are SGLang's own."""

    _drafter: JointDrafter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_drafting(_STOCK_ATTRIBUTES, "ECHODRAFT_JOINT")
        runners = self.target_worker.model_runner, self.draft_worker.draft_runner
        self._fixed_because = reserve_widest(*runners, self._flags)
        check_fixed_width(self._fixed_because, self._flags)
        if not self._fixed_because:
            hooks.install_now(worker_hooks.GRAPH_OVERRIDES)

    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        check_sliding_window(self.target_worker.model_runner)
        self._budget = joint_budget(self, joint_shapes(self, self._fixed_because, self._flags))

    def init_cuda_graphs(self) -> None:
        super().init_cuda_graphs()
        self._build_runners()
        if self._server.shape is Shape.FIXED:
            because = self._shapes.because or "no other width could be captured"
            check_fixed_width(because, self._flags)
        self._make_drafter()
        self._plan_afresh()
        steps = self.speculative_num_steps
        drafts = f"chains merged with the head's {steps} step{'s' * (steps > 1)}"
        self._announce(drafts, "draft-extend has no ragged form")

    def forward_batch_generation(
        self,
        batch: Any,
        on_publish: Callable[[torch.Tensor], None] | None = None,
        pp_proxy_tensors: Any = None,
    ) -> Any:
        if not batch.forward_mode.is_decode():
            result = super().forward_batch_generation(batch, on_publish, pp_proxy_tensors)
            self._drafter.launched(batch, result, None)
            return result
        if self._runners.is_stale:
            self._rebuild()

        self._wait_for_fused_hicache_load(batch)
        drafter, size = self._drafter, len(batch.reqs)
        draft = drafter.draft(batch)
        step = self._largest_step(size) if self._measuring_memory else draft.step
        self._measuring_memory = False
        assert step.width is not None
        chains = draft.chains.cut(step.width, pad=drafter.config.vocab_size - 1)
        with self._runners.use(step), ExitStack() as extending:

            def publish(new_seq_lens: torch.Tensor) -> None:
                """It is called between the target's pass and draft-extend."""
                if on_publish is not None:
                    on_publish(new_seq_lens)
                extending.enter_context(drafter.head_timer.timing())

            batch.spec_info = joint_chains.verify_input(self, batch, draft.head, chains)
            with drafter.until_launched(self.target_worker, draft.merged):
                result = super().forward_batch_generation(batch, publish, pp_proxy_tensors)
        drafter.launched(batch, result, step, draft.merged)

        lengths, from_head = chains.lengths, chains.from_head
        if isinstance(lengths, int):
            lengths = torch.full((size,), lengths, dtype=torch.int32)
        result.cap_lens = 1 + lengths
        share = HeadShare(None if from_head is None else download(from_head), draft.head_skipped)
        self.step_metrics.launched(batch, step.rows, self._gauges(size), share)
        return result

    def _largest_step(self, batch_size: int) -> Step:
        """A smaller batch may fill the bound on rows, so this one has to pass it."""
        server = replace(self._server, max_rows=2 * (self._server.max_rows or 0) or None)
        return largest_plan(server, batch_size, server.widths[-1] - 1).step

    def _build_runners(self) -> None:
        self._shapes = joint_shapes(self, self._fixed_because, self._flags)
        runners = JointRunners(self, self._shapes, self._budget)
        self._adopt(runners, self.target_worker.model_runner.max_running_requests)

    def _make_drafter(self) -> None:
        config = ServerConfig(
            max_draft_tokens=self._server.widths[-1] - 1,
            shape="chain",
            memory_mb=self._flags.memory_mb,
            vocab_size=self.target_worker.model_runner.model_config.vocab_size,
            share=self._flags.share,
        )
        self._drafter = JointDrafter(config, self._preload, self)
        if self._runners.captured:
            self._drafter.capture()

    def _rebuild(self) -> None:
        widest = self._server.widths[-1]
        self._runners.release()
        self._build_runners()
        if self._server.widths[-1] != widest:  # its graphs failed to capture, now or at first
            self._make_drafter()
        self._plan_afresh()

    def _profile(self) -> Profile:
        rows = self._budget.max_rows
        largest = min(self._server.max_batch_size, max(rows // self._shapes.own_width, 1))
        graphs = self._server.uniform_graphs.get(self._shapes.own_width, ())
        largest = min(max(largest, *graphs, 1), self._server.max_batch_size)
        rows = max(rows, largest * self._shapes.own_width)
        server = replace(self._server, max_batch_size=largest, max_rows=rows)
        return DummyJointSteps(self, self._runners, self._shapes).profile(server)
