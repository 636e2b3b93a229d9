"""What stands in for parts of the runner, so that a step goes as the check has written it."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import override
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch

from echodraft.plugin.self_check.driver import PLAIN, Decode, Form, Kind, steer
from echodraft.plugin.vllm.hooking import extend
from echodraft.plugin.vllm.worker.device_lengths import DeviceLengths
from echodraft.plugin.vllm.worker.runner import EchodraftRunner
from echodraft.plugin.vllm.worker.speculator import DraftOrders
from echodraft.plugin.vllm.worker.step import WorkerStep, cut
from echodraft.plugin.vllm.worker.trimming.untrimmed import Untrimmed


class ScriptedTrimmer(Untrimmed):
    """It puts given drafts in the place of the drafter's, and has each verified at its length.

    It has no planner and leaves the drafter out, so neither learns anything from these steps.

    Args:
        also_host_lengths: Whether the host sets the lengths of some ragged steps on a server with
            device lengths, as the planner has it do beside a long context.
    """

    def __init__(self, runner: EchodraftRunner, also_host_lengths: bool) -> None:
        super().__init__(runner, "the drafts are scripted")
        self._runner, self._also_host_lengths = runner, also_host_lengths
        self.device_lengths = runner.trimmer.device_lengths
        self.tree_lengths = runner.trimmer.tree_lengths
        # Where vLLM trims, its manager would choose a total by its costs. The copy takes ours.
        self._always_shares_out = runner.adaptive_verification is not None
        if self._always_shares_out:
            self.device_lengths = extend(copy.copy(runner.adaptive_verification), DeviceLengths)
        self.load(PLAIN, {})

    def load(self, kind: Kind, decodes: Mapping[str, Decode]) -> None:
        """Set the next step's drafts, by request id."""
        self._kind, self._lengths = kind, {name: len(d.tokens) - 1 for name, d in decodes.items()}
        states, speculator = self._runner.req_states, self._runner.speculator
        for name, decode in decodes.items():
            index, draft = states.req_id_to_index[name], decode.tokens[1:]
            if kind.form is Form.TREE and speculator is not None and speculator.trees is not None:
                speculator.trees.put(index, decode.tokens, decode.parents)
            else:
                states.draft_tokens[index, : len(draft)] = torch.tensor(draft, dtype=torch.int64)
            if self._lengths_in_use is not None:
                self._lengths_in_use.make_certain(index, len(draft))
            if speculator is not None and speculator.drawn is not None:
                speculator.drawn[index] = False

    @property
    def _lengths_in_use(self) -> DeviceLengths | None:
        return self.tree_lengths if self._kind.form is Form.TREE else self.device_lengths

    @override
    def trim(self, scheduled: SchedulerOutput, planned_width: int | None) -> WorkerStep:
        lengths, total = self._lengths, sum(self._lengths.values())
        trees = self._kind.form is Form.TREE and total > 0
        is_ragged = trees or self._kind.form is Form.RAGGED
        on_device = is_ragged and (total % 2 if self._also_host_lengths else total)
        if self._always_shares_out or (on_device and self._lengths_in_use is not None):
            return WorkerStep(scheduled, lengths, total, is_ragged, trees)
        return WorkerStep(cut(scheduled, lengths), lengths, is_ragged=trees, trees=trees)

    @override
    def orders(self, batch: InputBatch, reserved: int) -> DraftOrders:
        """A draft head always runs, since its passes write to the KV cache."""
        return super().orders(batch, reserved)._replace(token_cost=None)


class Steering:
    """It takes the place of the runner's applier of grammar masks.

    A grammar is vLLM's own way to change the logits between the model and the sampler. So a model
    whose output layer samples by itself hands its logits over for one.

    Attributes:
        logits: By request id, the samples of the last step's rows. With batch-sharded sampling a
            rank has only those of its own requests.
    """

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._targets: Mapping[str, Sequence[int]] = {}
        self.logits: dict[str, NDArray[np.float32]] = {}

    def aim_at(self, targets: Mapping[str, Sequence[int]]) -> GrammarOutput:
        """Returns the argument of `sample_tokens` that makes each row choose its target."""
        self._targets, self.logits = targets, {}
        return GrammarOutput([*targets], np.zeros((len(targets), 1), np.int32))

    def apply_grammar_bitmask(self, logits: torch.Tensor, batch: InputBatch, *_: object) -> None:
        targets = [self._targets[name] for name in batch.req_ids]
        with gpu_sync_allowed():
            sample = steer(logits, [token for each in targets for token in each], self._vocab_size)
        ends = np.cumsum([*map(len, targets)])
        self.logits = dict(zip(batch.req_ids, np.split(sample, ends[:-1]), strict=True))
