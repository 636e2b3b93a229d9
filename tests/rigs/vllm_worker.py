"""A worker with no model: our speculator and hooks on vLLM's real configuration, request state,
scheduler output and graph dispatch. Graphs count as captured, and events record who waits."""

from types import SimpleNamespace

import numpy as np
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.states import RequestState

from echodraft.plugin.vllm import readback, runner, speculator
from echodraft.plugin.vllm.backends import Support
from echodraft.policy.shape import Shape
from tests.rigs.server import model_path

ONE_RANK = SimpleNamespace(
    world_size=1,
    rank_in_group=0,
    is_first_rank=True,
    is_last_rank=True,
    broadcast_object=lambda value, src: value,
    broadcast=lambda tensor, src: tensor,
)
SLOTS, MAX_MODEL_LEN = 4, 2048


def make_config(speculative=None, graphs=False, **arguments):
    compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY" if graphs else "NONE"}
    defaults = {
        "model": model_path(),
        "dtype": "float32",
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": SLOTS,
        "compilation_config": compilation,
        "speculative_config": {"method": "echodraft", **(speculative or {})},
    }
    engine = EngineArgs(**defaults | arguments)
    return engine.create_engine_config()


def graph_manager(monkeypatch, config, loras=None):
    """As the runner makes it, before our hook."""
    monkeypatch.setattr(cudagraph_utils, "get_pp_group", lambda: ONE_RANK)
    mode = config.compilation_config.cudagraph_mode
    query_lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, query_lens, loras)
    manager._graphs_captured = True
    return manager


class Event:
    """Done at the end of the step in which it was recorded, by the worker's pretend clock."""

    def __init__(self, worker):
        self._worker = worker

    def record(self):
        self.step, self.seconds = len(self._worker.shapes), self._worker.seconds
        self._worker.seconds += self._worker.drafting_seconds
        self.waited = False

    def synchronize(self):
        self.waited = True
        self._worker.waits.append(len(self._worker.shapes) - self.step)

    def elapsed_time(self, end):
        assert end.waited, "a device would refuse: the event may not be done"
        return (end.seconds - self.seconds) * 1e3


class Worker:
    """Decodes as under the async scheduler. The target's output is each request's `future`.

    Attributes:
        shapes: The tokens of each request in each step.
        waits: For each wait, how many steps had been launched after the one that it waited for.
    """

    def __init__(self, monkeypatch, config, shape=Shape.RAGGED, step_seconds=lambda tokens: 1.0):
        monkeypatch.setattr(readback, "make_event", lambda device: Event(self))
        monkeypatch.setattr(speculator, "get_tp_group", lambda: ONE_RANK)
        self.shapes, self.waits, self.futures = [], [], {}
        self.seconds = self.drafting_seconds = 0.0
        self._step_seconds = step_seconds
        self.depth = config.num_speculative_tokens
        cpu = torch.device("cpu")
        vocab_size = config.model_config.get_vocab_size()
        self.states = RequestState(SLOTS, MAX_MODEL_LEN, 256, self.depth, vocab_size, cpu, 1, True)
        self.speculator = init_speculator(config, cpu, self.states)
        self.cudagraph_manager = graph_manager(monkeypatch, config)
        self.speculator.init_cudagraph_manager(config.compilation_config.cudagraph_mode)
        self.speculator.attach(self.cudagraph_manager, Support(shape, "as the test has it"))

    def add(self, request_id, prompt, future, salt=""):
        self.states.add_request(request_id, len(prompt), prompt, len(prompt), len(future))
        data = SimpleNamespace(
            req_id=request_id,
            prefill_token_ids=prompt,
            lora_request=None,
            cache_salt=salt,
        )
        self.speculator.add_request(self.states.req_id_to_index[request_id], data)
        self.states.apply_staged_writes()
        self.futures[request_id] = list(future)

    def remove(self, request_id):
        self.speculator.on_requests_finished({request_id})
        self.states.remove_request(request_id)
        del self.futures[request_id]

    def run(self, steps):
        """Returns the shapes of these steps."""
        for _ in range(steps):
            scheduled = SchedulerOutput.make_empty()
            scheduled.scheduled_spec_decode_tokens = {r: [-1] * self.depth for r in self.futures}
            scheduled.num_scheduled_tokens = dict.fromkeys(self.futures, self.depth + 1)
            scheduled.total_num_scheduled_tokens = len(self.futures) * (self.depth + 1)
            runner.execute_model(Worker._execute, self, scheduled)
            assert set(scheduled.num_scheduled_tokens.values()) == {self.depth + 1}
        return self.shapes[-steps:]

    def has_full_graph(self, shape):
        uniform = shape[0] if len(set(shape)) == 1 else None
        return self.cudagraph_manager.dispatch(len(shape), sum(shape), uniform, 0).cg_mode.value > 0

    def _execute(self, scheduled):
        shape = np.array([*scheduled.num_scheduled_tokens.values()])
        assert shape.sum() == scheduled.total_num_scheduled_tokens
        self.shapes.append(shape.tolist())
        self.seconds += self._step_seconds(shape.sum())
        slots = np.array([self.states.req_id_to_index[request] for request in self.futures])
        lengths = self.states.total_len.gpu
        for slot, width, future in zip(slots, shape, self.futures.values(), strict=True):
            draft, count = self.states.draft_tokens[slot].tolist(), 1
            while count < width and draft[count - 1] == future[count - 1]:
                count += 1
            end = lengths[slot] = int(lengths[slot]) + count
            self.states.all_token_ids.gpu[slot, end - count : end] = torch.tensor(future[:count])
            del future[:count]
        self.batch = SimpleNamespace(
            req_ids=[*self.futures],
            num_reqs=len(slots),
            idx_mapping=torch.tensor(slots),
            idx_mapping_np=slots,
            num_scheduled_tokens=shape,
            num_draft_tokens_per_req=shape - 1,
            seq_lens_cpu_upper_bound=lengths[slots],
            has_prefill=False,
        )
        sampled = torch.ones(len(slots), dtype=torch.int32)
        drafts = self.speculator.propose(self.batch, None, None, None, None, sampled)
        self.states.draft_tokens[slots] = drafts
