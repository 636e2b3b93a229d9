"""A worker whose steps with drafts are wrong in one way, while its plain decoding is right.

Name it as `worker_cls`, and one of `FAULTS` in RIG_FAULT. With RIG_FAULTY_RANK, only that rank has
the fault. It acts on a step's inputs, after vLLM has prepared them and before the model reads them.
"""

import os
from collections import defaultdict
from typing import NamedTuple

import torch
from vllm_cpu_rig.worker import RigWorker

WORKER = f"{__name__}.FaultyWorker"


class _Step(NamedTuple):
    batch: object
    slots: torch.Tensor  # [KV cache groups, rows]: where each row's KV is written
    graph: object
    drafts: torch.Tensor  # [requests]: how many tokens each verifies
    runner: object
    written: dict  # by request id: how many positions have had their KV written, accepted or not

    def requests(self):
        """Each one's id, and its rows."""
        starts = self.batch.query_start_loc.tolist()
        return [(name, slice(*starts[i : i + 2])) for i, name in enumerate(self.batch.req_ids)]


def _keep_rejected_kv(step):
    """A position's KV is written once, so that of a rejected token stays."""
    for name, rows in step.requests():
        step.slots[:, rows][:, step.batch.positions[rows] < step.written[name]] = -1


def _drop_last_rows_kv(step):
    """The last row of a draft has no KV written, so it reads what the block held before."""
    for (_, rows), draft in zip(step.requests(), step.drafts, strict=True):
        if draft:
            step.slots[:, rows.stop - 1] = -1


def _repeat_position(step):
    """The second draft token is rotated as if it were the first."""
    for (_, rows), draft in zip(step.requests(), step.drafts, strict=True):
        if draft > 1:
            step.batch.positions[rows.start + 2] -= 1


def _forget_accepted_tokens(step):
    """A recurrent layer goes on from its state after the last step's first row."""
    step.runner.model_state.num_accepted_tokens_gpu.fill_(1)


def _use_host_lengths(step):
    """Attention reads the host's bounds on the contexts, which async scheduling overstates."""
    step.batch.seq_lens.copy_(step.batch.seq_lens_cpu_upper_bound)


def _miss_a_key(step):
    """Each row of a request with a draft attends to one key too few."""
    step.batch.seq_lens[: len(step.drafts)] -= (step.drafts > 0).int()


def _only_if(condition, fault=_miss_a_key):
    return lambda step: fault(step) if condition(step) else None


def _is_ragged(step):
    return not step.batch.has_prefill and len(step.drafts.unique()) > 1


FAULTS = {
    "stale KV": _keep_rejected_kv,
    "unwritten KV": _drop_last_rows_kv,
    "position": _repeat_position,
    "recurrent state": _forget_accepted_tokens,
    "host lengths": _use_host_lengths,
    "width 4": _only_if(lambda step: (step.drafts == 3).all()),
    "full graphs": _only_if(lambda step: step.graph.cg_mode.name == "FULL"),
    "variable-length graphs": _only_if(lambda step: step.graph.max_query_len),
    "no graph": _only_if(lambda step: step.graph.cg_mode.name == "NONE"),
    "ragged": _only_if(_is_ragged),
    "beside a prefill": _only_if(lambda step: step.batch.has_prefill),
    "host lengths beside a prefill": _only_if(
        lambda step: step.batch.has_prefill, _use_host_lengths
    ),
}


class FaultyWorker(RigWorker):
    def load_model(self, **options):
        super().load_model(**options)
        rank = torch.distributed.get_rank()
        if int(os.environ.get("RIG_FAULTY_RANK", rank)) == rank:
            _plant(self.model_runner, FAULTS[os.environ["RIG_FAULT"]])


def _plant(runner, fault):
    prepare_inputs, prepare_attn = runner.prepare_inputs, runner.prepare_attn
    graph, written = None, defaultdict(int)

    def note_the_graph(scheduled, requests, descriptor, *args):
        nonlocal graph
        graph = descriptor
        for request in scheduled.scheduled_new_reqs:
            written[request.req_id] = 0
        return prepare_inputs(scheduled, requests, descriptor, *args)

    def prepare_wrongly(batch):
        tables, slots = prepare_attn(batch)
        step = _Step(batch, slots, graph, batch.cu_num_logits.diff() - 1, runner, written)
        ends = {name: int(batch.positions[rows.stop - 1]) + 1 for name, rows in step.requests()}
        fault(step)
        written.update({name: max(written[name], end) for name, end in ends.items()})
        return tables, slots

    runner.prepare_inputs, runner.prepare_attn = note_the_graph, prepare_wrongly
