"""SGLang's NGRAM worker with our drafter, and with a shape chosen for each step."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.observability.req_time_stats import set_time_batch
from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.ngram_worker import NGRAMWorker
from sglang.srt.speculative.spec_utils import record_stream_for_v2_verify

from echodraft.drafting.config import ServerConfig
from echodraft.plugin.sglang import hooks, ragged, steps, worker_hooks
from echodraft.plugin.sglang.base_worker import DraftingWorker
from echodraft.plugin.sglang.drafters import Drafter, make_drafter
from echodraft.plugin.sglang.graph_budget import GraphBudget
from echodraft.plugin.sglang.graphs import StepRunners, is_ragged
from echodraft.plugin.sglang.profiling import DummySteps
from echodraft.plugin.sglang.shapes import allowed_shapes, check_ragged_mode
from echodraft.policy.planner import Plan
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Graph, Shape, Step

# What our step reads from the stock worker.
_STOCK_ATTRIBUTES = {"draft_token_num", "ngram_corpus", "model_runner"}


class EchodraftWorker(DraftingWorker, NGRAMWorker):
    """Drafts for a decode batch, and runs its step. Prefills are left to the stock worker."""

    _drafter: Drafter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_drafting(_STOCK_ATTRIBUTES, "ECHODRAFT_DRAFTER")
        if self._flags.trim:
            hooks.install_now(worker_hooks.GRAPH_OVERRIDES)
            if get_exec().mamba.enable_linear_replayssm_spec:
                hooks.install_now(worker_hooks.REPLAY_RING_HOOKS)

    def init_attention_backends(self) -> None:
        super().init_attention_backends()
        shapes = allowed_shapes(self.model_runner, self._flags.trim)
        check_ragged_mode(shapes.not_ragged)
        if shapes.shape is Shape.RAGGED:
            hooks.install_now(worker_hooks.ASCEND_RAGGED_HOOKS)
        self._budget = GraphBudget(self.model_runner)
        self._budget.limit_the_widest(shapes)

    def init_cuda_graphs(self) -> None:
        super().init_cuda_graphs()
        self._build_runners()
        check_ragged_mode(self._not_ragged())
        config = ServerConfig(
            max_draft_tokens=self.draft_token_num - 1,
            shape="tree" if self._shapes.trees else "chain",
            memory_mb=self._flags.memory_mb,
            vocab_size=self.model_runner.model_config.vocab_size,
            share=self._flags.share,
        )
        self._drafter = make_drafter(config, self._preload, self.ngram_corpus, self.model_runner)
        self._plan_afresh()
        if self._runners.captured:
            self._drafter.capture()
        self._announce("trees" if self._shapes.trees else "chains", self._not_ragged())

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
            self._runners.release()
            self._build_runners()
            self._plan_afresh()

        stream = torch.get_device_module(self.device).current_stream()
        record_stream_for_v2_verify(batch, None, stream)
        size, max_draft = len(batch.reqs), self._max_draft(batch)
        measuring, self._measuring_memory = self._measuring_memory, False
        set_time_batch(batch.reqs, "set_spec_draft_start_time", trace_only=True)
        plan = self._drafter.draft(batch, widest=measuring, max_draft=max_draft)
        set_time_batch(batch.reqs, "set_spec_draft_end_time", trace_only=True)
        with self._runners.use(plan.step):
            if plan.step.width == 1 and self._shapes.decodes:
                result = self._decode(batch, plan.step)
            else:
                result = self._verify(batch, plan, max_draft)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        result.next_draft_input = self._relay(result)
        self._drafter.launched(batch, result, plan.step)
        self.step_metrics.launched(batch, plan.step.rows, self._gauges(size))
        return result

    def _max_draft(self, batch: Any) -> int:
        """Logits that are spread to a rectangle must stay within the bound on rows too."""
        width, max_rows = 1 + self._drafter.planner.max_draft, self._budget.max_rows
        if self._server.shape >= Shape.RAGGED and ragged.needs_rectangle(batch):
            width = min(width, max(max_rows // len(batch.reqs), 1))
        return int(width - 1)

    def _decode(self, batch: Any, step: Step) -> Any:
        runner = self.model_runner
        reads_lengths = runner.attn_backend.needs_cpu_seq_lens or runner.model_config.model_is_mrope
        # Without them, an eager step would size its page tables for the whole context window.
        if reads_lengths or step.graph is Graph.NONE:
            self._drafter.require_host_lengths(batch)
        result = steps.decode(self.target_worker, batch, self._drafter.last_tokens(batch))
        result.cap_lens = torch.ones(len(batch.reqs), dtype=torch.int32)
        return result

    def _verify(self, batch: Any, plan: Plan, max_draft: int) -> Any:
        width = plan.step.width or max_draft + 1
        # No backend reads a mask for packed rows, but the watermark does.
        masked = not is_ragged(plan.step) or batch.sampling_info.facts.watermark
        drafts = self._drafter.verify_input(batch, width, masked and self._shapes.reads_full_mask())
        packed = None
        if is_ragged(plan.step):
            assert drafts.is_chain, "a tree cannot be verified in packed rows"
            if self._server.shape is Shape.RAGGED:
                self._drafter.require_host_lengths(batch)
            tokens = drafts.draft_token.view(-1, width)
            packed = ragged.pack(batch, tokens, drafts.draft_lens, plan, self.draft_token_num)
        result = steps.verify(self, batch, drafts, packed)
        result.cap_lens = 1 + self._drafter.lengths
        return result

    def _relay(self, result: Any) -> Any:
        """The scheduler carries accepted tokens to the next step at the configured width."""
        width = result.speculative_num_draft_tokens
        tokens = result.next_token_ids.view(-1, width)
        return NgramVerifyInput(
            draft_token_num=self.draft_token_num,
            new_seq_lens=result.new_seq_lens,
            accept_tokens=torch.nn.functional.pad(tokens, (0, self.draft_token_num - width)).view(
                -1
            ),
            accept_lens=result.accept_lens,
        )

    def _build_runners(self) -> None:
        self._shapes = allowed_shapes(self.model_runner, self._flags.trim)
        runners = StepRunners(self.model_runner, self._shapes, self._budget)
        self._adopt(runners, self.max_batch_size)

    def _profile(self) -> Profile:
        return DummySteps(self.model_runner, self._runners, self._shapes).profile(self._server)

    def _not_ragged(self) -> str | None:
        if self._server.shape >= Shape.RAGGED:
            return None
        return self._shapes.not_ragged or "its graphs could not be captured"

    # The stock worker's buffers and its corpus have no part here.

    def _init_preallocated_tensors(self) -> None:
        pass

    def insert_prompt_tails(self, batch: Any) -> None:
        pass
