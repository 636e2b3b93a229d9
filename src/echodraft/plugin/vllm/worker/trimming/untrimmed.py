"""What the runner asks of every trimmer, as one that does not trim answers it."""

from __future__ import annotations

from collections.abc import Sequence

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from echodraft.plugin.live_flags import LiveValues
from echodraft.plugin.vllm.config.sizing import with_trees
from echodraft.plugin.vllm.wire import settings_of
from echodraft.plugin.vllm.worker.device_lengths import DeviceLengths
from echodraft.plugin.vllm.worker.speculator import Drafted, DraftOrders, EchodraftSpeculator
from echodraft.plugin.vllm.worker.step import (
    WorkerStep,
)
from echodraft.policy.forecast import Indices
from echodraft.policy.gauges import Account, Cause, Gauges
from echodraft.policy.planner import recycles_untimed
from echodraft.policy.shape import Server, Shape


class Untrimmed:
    """Every draft is verified at the length that the scheduler gave it, unless vLLM trims.

    Attributes:
        mode: Words for the log.
        widths: Those that a step of chains may have, if we set them.
        tree_server: The steps that verify trees, if there are any.
        device_lengths, tree_lengths: They share a total out among chains, and among trees.
        max_draft: The longest draft, by the flags and the steps that start-up made.
        limits: The flags, as they were asked for. They are `None` until the warm-up is over.
    """

    shape = Shape.FIXED
    limits: LiveValues | None = None
    widths: Sequence[int] = ()
    tree_server: Server | None = None
    device_lengths: DeviceLengths | None = None
    tree_lengths: DeviceLengths | None = None

    def __init__(self, runner: GPUModelRunner, mode: str) -> None:
        self._runner, self.mode = runner, mode
        self._settings = settings_of(runner.vllm_config)
        self.max_draft = self._longest = runner.vllm_config.num_speculative_tokens

    def start(self) -> None:
        """Call it once the warm-up is over, on all ranks."""
        flags = self._settings.flags
        self.set_limits(LiveValues(flags.max_draft, flags.token_cost))

    def set_limits(self, limits: LiveValues) -> None:
        """Take the live flags. The buffers and graphs stay as start-up made them."""
        self.limits, asked = limits, limits.max_draft
        self.max_draft = self._room if asked is None else min(asked, self._room)

    @property
    def all_widths(self) -> Sequence[int]:
        """Those that the scheduler may reserve."""
        return with_trees(self.widths, self.tree_server)

    @property
    def _room(self) -> int:
        """The longest draft of either form."""
        return self.all_widths[-1] - 1 if self.tree_server else self._longest

    def trim(self, scheduled: SchedulerOutput, planned_width: int | None) -> WorkerStep:
        return WorkerStep(scheduled)

    def trim_dummy(self, scheduled: SchedulerOutput) -> WorkerStep:
        return WorkerStep(scheduled)

    def orders(self, batch: InputBatch, reserved: int) -> DraftOrders:
        """How to draft. `reserved` is the longest draft that the scheduler has room for."""
        limit, steps = min(reserved, self.max_draft, self._longest), self._settings.head_steps
        limit *= self._want_drafts(batch.idx_mapping_np)
        return DraftOrders(limit, head_steps=steps, recycles=recycles_untimed(batch.num_reqs))

    def launched(self, step: WorkerStep, batch: InputBatch, drafts: Drafted | None) -> None:
        """The step has been queued on the device, and so has the drafting for the next."""

    def forget(self, index: int) -> None:
        """The request at this index has left."""

    def gauges(self, step: WorkerStep) -> Gauges:
        return Gauges()

    def account(self, batch: InputBatch) -> Account:
        """Call it once for each step."""
        if self.limits is not None and self.limits.max_draft == 0:
            return Account(Cause.PAUSE)
        has_rows = batch.num_draft_tokens_per_req is not None
        return Account(Cause.UNLIKELY_DRAFT if has_rows else Cause.NO_ROOM)

    def _want_drafts(self, indices: Indices) -> bool:
        speculator = self._runner.speculator
        assert isinstance(speculator, EchodraftSpeculator)
        return speculator.limits.want_drafts(indices)

    def next_width(self, batch: InputBatch) -> int | None:
        """The width that the scheduler is to pass on for the next step of these requests."""
        return None
