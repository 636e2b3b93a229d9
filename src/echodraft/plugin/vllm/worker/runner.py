"""The controller of a decode step: vLLM's model runner, with our part around each half.

A step goes from `scheduler.scheduler` to `execute_model` and `sample_tokens` below, with the
messages in `wire`. `trimmer` chooses how much of each draft to verify, and `speculator` drafts.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from typing_extensions import override
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from echodraft.plugin.info import Info
from echodraft.plugin.metrics import Counts
from echodraft.plugin.self_check.swaps import swapped
from echodraft.plugin.self_check.verdict import Verdict
from echodraft.plugin.vllm import wire
from echodraft.plugin.vllm.worker import startup
from echodraft.plugin.vllm.worker.graphs import prepare_builders
from echodraft.plugin.vllm.worker.host_copies import HostCopies
from echodraft.plugin.vllm.worker.speculator import EchodraftSpeculator
from echodraft.plugin.vllm.worker.step import WorkerStep
from echodraft.plugin.vllm.worker.trees.attention import TreeLayers
from echodraft.plugin.vllm.worker.trimming.untrimmed import Untrimmed

logger = logging.getLogger("vllm.echodraft")

_BYTES_PER_LOGIT = 10  # the model's own, the sampler's copy in float32, and a filter's scratch
_NO_SCOPES = (
    "echodraft: the scheduler does not pass our messages on, so each request is kept apart and "
    "live flags have no effect. A scheduler_cls must derive from vLLM's Scheduler, and return the "
    "SchedulerOutput that it gave to _update_after_schedule."
)


class EchodraftRunner(GPUModelRunner):
    """Every pipeline stage has one, and the last alone has a speculator.

    Attributes:
        step: The step in hand, from `execute_model` until the next.
        verdict: The self-check's, once it has run.
        info: How the server drafts, from the end of start-up, on the stage that drafts.
        prefills_need_exact_lengths: Whether a step with a prefill waits for true context lengths.
            The self-check sets it if such a step verifies drafts wrongly, since the cause may be
            the lengths that the drafts of the step before have left.
    """

    speculator: EchodraftSpeculator | None
    step: WorkerStep
    verdict: Verdict | None = None
    info: Info | None = None
    prefills_need_exact_lengths = False
    _expects_scopes: bool

    @property
    def tree_layers(self) -> TreeLayers | None:
        return getattr(self.cudagraph_manager, "tree_layers", None)

    # A step.

    @override
    def execute_model(
        self,
        scheduler_output: SchedulerOutput,
        intermediate_tensors: Any = None,
        dummy_run: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The first half: shorten the last step's drafts, and run the model over what is left."""
        note = wire.note_in(scheduler_output)
        if note.live_flags is not None and note.live_flags != self.trimmer.limits:
            self.trimmer.set_limits(note.live_flags)
            self._describe_limits()
        if self.speculator is not None:
            self.speculator.scopes = note.scopes
            if self._expects_scopes and scheduler_output.scheduled_new_reqs and not note.scopes:
                self._expects_scopes = False
                logger.warning(_NO_SCOPES)
        if dummy_run:
            self.step = self.trimmer.trim_dummy(scheduler_output)
        elif scheduler_output.total_num_scheduled_tokens:
            self.step = self.trimmer.trim(scheduler_output, note.planned_width)
        else:  # it only ends requests, or moves KV
            return super().execute_model(
                scheduler_output, intermediate_tensors, False, *args, **kwargs
            )
        with self._device_shares_out(self.step), self._verifying_trees():
            return super().execute_model(
                self.step.scheduled, intermediate_tensors, dummy_run, *args, **kwargs
            )

    @override
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        """The second half: accept what the model agrees with, draft anew, and report."""
        speculator, state = self.speculator, self.execute_model_state
        if speculator is None or state is None:
            return super().sample_tokens(grammar_output)
        batch = state.input_batch
        # The host has this copy once it has the step's output, whose copy is queued later.
        from_head = self.host_copies.to_numpy(speculator.head_tokens_in(batch))
        speculator.orders = self.trimmer.orders(batch, state.num_spec_tokens_to_schedule)
        speculator.verified = None  # the profile leaves its own, and a plain step has none
        with self._verifying_trees(), self._memory_held_for(self.step.spare_rows):
            output: Any = super().sample_tokens(grammar_output)  # verifies, then calls `propose`
        self.trimmer.launched(self.step, batch, speculator.drafts)

        skipped = batch.num_reqs * speculator.skipped_head
        counts = Counts(rows=self.step.rows, steps_with_head_skipped=skipped)
        gauges, account = self.trimmer.gauges(self.step), self.trimmer.account(batch)
        next_width = self.trimmer.next_width(batch)
        # With `enable_kv_checksum`, vLLM wraps the output in one that also waits for the checksums.
        result = getattr(output, "output", output).model_runner_output
        report = wire.Report(counts, gauges, next_width, from_head, account, self.info)
        wire.send_to_scheduler(result, report)
        return output

    def _describe_limits(self) -> None:
        trimmer, speculator, asked = self.trimmer, self.speculator, self.trimmer.limits
        if speculator is None or asked is None:  # the last pipeline stage speaks for all
            return
        flags, trees = wire.settings_of(self.vllm_config).flags, trimmer.tree_server is not None
        in_force, drafter = asked._replace(max_draft=trimmer.max_draft), speculator.backend_name
        self.info = Info.of(flags, trimmer.shape, trees, drafter, self.verdict, in_force)
        self.info.warn_unless_obeyed(asked, logger)

    # What vLLM calls within a step.

    @override
    def gather_batch_req_state(self, *args: Any) -> tuple[BatchReqState | None, int | None]:
        """vLLM would prefer a graph of one width to a variable-length one with fewer rows."""
        state, width = super().gather_batch_req_state(*args)
        return state, None if self.step.is_ragged else width

    @override
    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState,
        batch_desc: BatchExecutionDescriptor,
        *args: Any,
    ) -> InputBatch:
        """This is the first call that knows which graph the step replays."""
        is_the_backends = self._needs_exact_lengths and not self.step.trees
        if (is_the_backends and self.step.has_unequal_drafts()) or (
            self.prefills_need_exact_lengths and batch_req_state.has_prefill
        ):
            self._wait_for_context_lengths(batch_req_state)
        batch = super().prepare_inputs(scheduler_output, batch_req_state, batch_desc, *args)
        prepare_builders(self.cudagraph_manager, is_ragged=not batch_desc.uniform_token_count)
        if batch_desc.max_query_len:
            # FlashAttention 3 schedules by this bound, and its kernel has the graph's.
            batch.max_query_len = batch_desc.max_query_len
        self.step.count_rows(batch_req_state, batch_desc)
        return batch

    @override
    def prepare_attn(self, input_batch: InputBatch) -> Any:
        """vLLM has just found each row's KV slot from its position in a chain."""
        tables_and_slots, batch = super().prepare_attn(input_batch), input_batch
        if self.step.trees and (speculator := self.speculator) and speculator.trees:
            # With its depth for its offset, a row's position less that is still the root's.
            rows = batch.input_ids, batch.positions, batch.expanded_local_pos
            requests = batch.idx_mapping, batch.query_start_loc
            speculator.trees.lay_out(*requests, *rows, speculator.num_valid_draft_tokens)
        return tables_and_slots

    @override
    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """An async scheduler takes the drafts of the step in hand, to make its grammar masks."""
        drafts = super().take_draft_token_ids()
        if drafts is not None and self.scheduler_config.async_scheduling:
            for request, token_ids in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
                del token_ids[self.step.lengths.get(request, len(token_ids)) :]
        return drafts

    @override
    def _remove_request(self, req_id: str) -> bool:
        if (index := self.req_states.req_id_to_index.get(req_id)) is not None:
            self.trimmer.forget(index)
        return super()._remove_request(req_id)

    def _verifying_trees(self) -> AbstractContextManager[object]:
        return swapped(self.tree_layers, is_active=True) if self.step.trees else nullcontext()

    def _memory_held_for(self, rows: int) -> AbstractContextManager[object]:
        """As much as the sampler would take for so many more rows of logits."""
        size = rows * self.vocab_size * _BYTES_PER_LOGIT
        return nullcontext(
            torch.empty(size, dtype=torch.uint8, device=self.device) if size else None
        )

    @contextmanager
    def _device_shares_out(self, step: WorkerStep) -> Iterator[None]:
        """Lend vLLM our manager of adaptive verification, for a step that has only a total."""
        vllms_own, trimmer, total = self.adaptive_verification, self.trimmer, step.device_total
        ours = trimmer.tree_lengths if step.trees else trimmer.device_lengths
        if (trimmer.device_lengths or trimmer.tree_lengths) and self.rejection_sampler is not None:
            # The sampler reads this in the second half, for the rows of each request's logprobs.
            self.rejection_sampler.enable_adaptive_verification = total is not None
        if ours is not None and total is not None:
            self.adaptive_verification, ours.total = ours, total
        prepare_builders(self.cudagraph_manager, is_ragged=True)
        try:
            yield
        finally:
            self.adaptive_verification = vllms_own
            prepare_builders(self.cudagraph_manager, is_ragged=False)

    def _wait_for_context_lengths(self, state: BatchReqState) -> None:
        """Under async scheduling the host counts the drafts of the step in flight as accepted.

        A backend that takes one width, such as most of MLA's, sends a decode of another width down
        its prefill path, which reads those counts. The request would then attend to stale KV. Only
        a step that we do not trim has such widths: the context limit or the budget cuts a draft.
        """
        with gpu_sync_allowed():
            computed = self.req_states.num_computed_tokens.gpu.cpu().numpy()
        rows = state.idx_mapping_np
        self.req_states.num_computed_tokens_np[rows] = computed[rows]

    # Start-up, in the order of the calls.

    def set_up(self) -> None:
        """In place of `__init__`, since vLLM has built the runner."""
        startup.check_other_instances(self.vllm_config)
        self.host_copies = HostCopies(self.device)
        self.trimmer = Untrimmed(self, "the model has no KV cache")
        # The runner of an encoder-only instance has an `execute_model` that never calls ours.
        self.step = WorkerStep(SchedulerOutput.make_empty())
        self._needs_exact_lengths = self._expects_scopes = False

    @override
    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, is_profiling: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        """It makes the attention backends and the graph manager. vLLM also calls it to measure the
        graphs' memory, and so reserves that of ours too."""
        with startup.loaded_facts(self, kv_cache_config) as facts:
            super().initialize_kv_cache(kv_cache_config, is_profiling, *args, **kwargs)
        self.trimmer, self._needs_exact_lengths = startup.choose_shape(self, facts, is_profiling)

    def start_serving(self) -> Sequence[int]:
        if self.speculator is not None:
            # vLLM calls `reset_state` before the last of its warm-up's requests.
            self.speculator.drafter.clear_memory()
        self.trimmer.start()
        self._describe_limits()
        self._expects_scopes = True
        return self.trimmer.all_widths

    @override
    def capture_model(self, **kwargs: Any) -> int:
        graph_bytes = super().capture_model(**kwargs)
        for lengths in filter(None, (self.trimmer.device_lengths, self.trimmer.tree_lengths)):
            lengths.warmup_budget_kernel()
        return graph_bytes
