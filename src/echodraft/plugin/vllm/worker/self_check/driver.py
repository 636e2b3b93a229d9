"""The self-check's `Driver` on vLLM: it runs each step through the worker, as the executor does."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch
from vllm import SamplingParams
from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits
from vllm.v1.worker.worker_base import WorkerBase

from echodraft.plugin.answers import Committed
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.self_check.driver import (
    Answer,
    Decode,
    Form,
    Kind,
    Limits,
    Prefill,
    Sampling,
    graph_sizes,
)
from echodraft.plugin.self_check.swaps import swapped
from echodraft.plugin.vllm.worker.runner import EchodraftRunner
from echodraft.plugin.vllm.worker.self_check.scheduler import MadeUpScheduler, request_id
from echodraft.plugin.vllm.worker.self_check.script import ScriptedTrimmer, Steering
from echodraft.plugin.vllm.worker.trimming.local import LocalTrimmer
from echodraft.policy.shape import Shape

_MOST_REQUESTS = 32
_OWN = "vllm.", "echodraft."  # the packages of the logits processors that are not a user's

_FILTERS: dict[str, Any] = {"top_k": 20, "top_p": 0.9}
_PENALTIES: dict[str, Any] = {"repetition_penalty": 1.01, "frequency_penalty": 0.001}
_FIELDS: dict[Sampling, dict[str, Any]] = {
    Sampling.GREEDY: {"temperature": 0},
    Sampling.SAMPLED: _FILTERS,
    Sampling.SEEDED: _FILTERS | _PENALTIES | {"seed": 0, "logprobs": 1},
}


class WorkerDriver:
    """Making one is a collective, and its steps must run within `in_control`."""

    def __init__(
        self, worker: WorkerBase, runner: EchodraftRunner, also_host_lengths: bool = False
    ) -> None:
        self._worker, self._runner, serving = worker, runner, runner.trimmer
        self._server = serving.server if isinstance(serving, LocalTrimmer) else None
        self._trees = serving.tree_server
        self._trimmer = ScriptedTrimmer(runner, also_host_lengths)
        self._steering = Steering(runner.vocab_size)
        self._parameters: dict[Sampling, SamplingParams] = {}
        for sampling, fields in _FIELDS.items():
            self.set_parameters(sampling, fields)
        reserved = 0
        if self._server is not None:
            reserved = self._server.widths[-1] - 1
        elif runner.adaptive_verification is not None:
            reserved = runner.decode_query_len - 1
        self._scheduler = MadeUpScheduler(runner, reserved, self._parameters)
        # A draft head's first pass reads the target's attention metadata, so both go eager at once.
        head_graphs = getattr(runner.speculator, "prefill_cudagraph_manager", None)
        self._graphs = [each for each in (runner.cudagraph_manager, head_graphs) if each]
        self._has_graphs = any(self.gather(self._graphs[0]._graphs_captured))
        self.limits = self._agree_on_limits()

    def set_parameters(self, sampling: Sampling, fields: Mapping[str, Any]) -> None:
        """For the requests of this kind that join from now on."""
        longest = self._runner.max_model_len
        self._parameters[sampling] = SamplingParams(max_tokens=longest, ignore_eos=True, **fields)

    def may_meet(self, kind: Kind) -> bool:
        if kind.eager and not self._has_graphs:
            return False
        if kind.form is Form.TREE:  # a server with graphs has one for every such step
            return self._trees is not None and not kind.eager
        if kind.form is not Form.CUT_SHORT or self._server is None:
            return True
        # A trimmer cuts all drafts to the shortest, unless the scheduler knows each true length.
        config = self._runner.vllm_config
        overlaps = config.scheduler_config.async_scheduling or config.max_concurrent_batches > 1
        return self._server.shape is Shape.UNIFORM and not overlaps

    def step(
        self, kind: Kind, decodes: Sequence[Decode], prefills: Sequence[Prefill]
    ) -> list[Answer] | None:
        worker, runner = self._worker, self._runner
        targets = {request_id(each.request): each.targets for each in decodes}
        targets |= {request_id(each.request): [each.target] for each in prefills}
        self._trimmer.load(kind, {request_id(each.request): each for each in decodes})
        scheduled = self._scheduler.schedule(decodes, prefills)
        scheduled.has_structured_output_requests = True  # for the steering
        with ExitStack() as stack:
            for manager in self._graphs if kind.eager else ():
                stack.enter_context(swapped(manager, _graphs_captured=False))
            worker.execute_model(scheduled)
            output: Any = worker.sample_tokens(self._steering.aim_at(targets))
        # An earlier stage takes in what was sampled only after as many steps as there are stages.
        for _ in range(get_pp_group().world_size if runner.use_pp else 0):
            worker.execute_model(SchedulerOutput.make_empty())
        # vLLM reuses its staging buffers on the host as soon as a step's output has been read.
        torch.accelerator.synchronize()
        return self._answers([*targets], output) if runner.is_last_pp_rank else None

    def free_step(self, decodes: Sequence[Decode], prefills: Sequence[Prefill]) -> Committed:
        """A step in which the model chooses the tokens, and the runner's trimmer the drafts."""
        self._worker.execute_model(self._scheduler.schedule(decodes, prefills))
        output: Any = self._worker.sample_tokens(None)  # type: ignore[arg-type]
        torch.accelerator.synchronize()
        result = output.get_output()
        tokens = dict(zip(result.req_ids, result.sampled_token_ids, strict=True))
        requests = [each.request for each in decodes] + [each.request for each in prefills]
        return {request: tokens[request_id(request)] for request in requests}

    def finish(self) -> None:
        self._worker.execute_model(self._scheduler.finish())

    def gather(self, value: object) -> list[object]:
        groups = [get_tp_group(), get_pcp_group(), get_pp_group()]
        if self._runner.dp_size > 1:  # the ranks of a dense model are engines of their own
            groups.append(get_dp_group())
        values = [value]
        for group in groups:
            values = [each for part in Ranks(group).gather(values) for each in part]
        return values

    @contextmanager
    def in_control(self) -> Iterator[None]:
        """Within it the runner follows the script, and nothing that outlasts a request sees it."""
        runner = self._runner
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            stack.enter_context(_random_state_kept(runner.device))
            stack.enter_context(runner.eplb.suppress())  # which balances experts by their load
            stack.enter_context(
                swapped(runner, trimmer=self._trimmer, structured_outputs_worker=self._steering)
            )
            if (verifier := runner.rejection_sampler) is not None:  # each step sets this
                stack.enter_context(swapped(verifier, enable_adaptive_verification=False))
            if (sampler := runner.sampler) is not None:
                # A user's processor may rule out any token, and the check's with it.
                given = sampler.logits_processors
                own = [each for each in given if type(each).__module__.startswith(_OWN)]
                stack.enter_context(swapped(sampler, logits_processors=own))
            runner.kv_connector.set_disabled(True)
            stack.callback(runner.kv_connector.set_disabled, False)
            yield
            if runner.kv_block_zeroer is not None:  # as after vLLM's own made-up steps
                runner.kv_block_zeroer.zero_block_ids([0])

    def _answers(self, names: Sequence[str], output: Any) -> list[Answer]:
        result, logits = output.get_output(), self._steering.logits
        if self._runner.batch_sharder is not None:
            shards = Ranks(get_tp_group()).gather(logits)
            logits = {name: rows for shard in shards for name, rows in shard.items()}
        tokens = dict(zip(result.req_ids, result.sampled_token_ids, strict=True))
        return [Answer(logits[name], tokens[name]) for name in names]

    def _agree_on_limits(self) -> Limits:
        """Data-parallel ranks run the same steps, though their caches may differ in size."""
        runner, blocks = self._runner, self._scheduler.blocks
        spec, scheduling = runner.speculative_config, runner.scheduler_config
        assert spec is not None
        budget = scheduling.max_num_scheduled_tokens or runner.max_num_tokens
        most = min(_MOST_REQUESTS, runner.max_num_reqs, budget)
        rooms: list[Any] = self.gather(blocks.room(most, 2 * (runner.decode_query_len - 1)))
        requests, cache_tokens = map(min, zip(*rooms, strict=True))
        head_slots = requests * spec.max_num_new_slots_for_drafting
        draft_rows = step_tokens = min(budget, runner.max_num_tokens - head_slots)
        if self._server is not None:
            draft_rows = min(draft_rows, self._server.max_rows or draft_rows)
        if self._trimmer.device_lengths is not None:
            draft_rows = min(draft_rows, get_max_chunk_logits(runner.vocab_size))
        by_stage: list[Any] = self.gather(blocks.boundaries())
        return Limits(
            requests=requests,
            step_tokens=step_tokens,
            draft_rows=draft_rows,
            context=runner.max_model_len - 1,  # the token that the last row chooses needs a place
            cache_tokens=cache_tokens,
            vocab_size=runner.vocab_size,
            boundaries=tuple(dict.fromkeys(each for stage in by_stage for each in stage)),
            rounding=torch.finfo(cast(torch.dtype, runner.dtype)).eps,
            graph_sizes=frozenset() if self._server is None else graph_sizes(self._server),
            tree_rows=self._trees.max_rows if self._trees else None,
        )


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """A request with no seed draws one from numpy, so the engine's `seed` decides its text."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
