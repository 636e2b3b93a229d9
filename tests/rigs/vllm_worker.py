"""A worker with no model: our runner and speculator on vLLM's real configuration, request state,
scheduler output and graph dispatch. Graphs count as captured, and events record who waits."""

import contextlib
from types import SimpleNamespace

import numpy as np
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode import adaptive_verification, init_speculator
from vllm.v1.worker.gpu.states import RequestState

from echodraft.drafting.scopes import choose_scope
from echodraft.plugin import readback
from echodraft.plugin.vllm import wire
from echodraft.plugin.vllm.config.backends import Support
from echodraft.plugin.vllm.config.capabilities import describe_capacity
from echodraft.plugin.vllm.config.facts import read_facts
from echodraft.plugin.vllm.worker import backends, device_lengths, profiling, speculator
from echodraft.plugin.vllm.worker.runner import EchodraftRunner
from echodraft.plugin.vllm.worker.trimming import local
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


def capacity(config, reserves_by_load):
    """What the start-up line would say of the draft length's cost."""
    length, width = config.num_speculative_tokens, config.uniform_decode_query_len
    return [*describe_capacity(read_facts(config), length, width, reserves_by_load)]


def graph_manager(monkeypatch, config, loras=None):
    """As the runner makes it, before we ask for our graphs."""
    monkeypatch.setattr(cudagraph_utils, "get_pp_group", lambda: ONE_RANK)
    mode = config.compilation_config.cudagraph_mode
    query_lens = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    manager = cudagraph_utils.CudaGraphManager(config, torch.device("cpu"), mode, query_lens, loras)
    manager._graphs_captured = True
    return manager


class Event:
    """Done at the end of the step in which it was recorded, by the worker's pretend clock.

    As on a stream, the events before one that was waited for are done too.
    """

    def __init__(self, worker):
        self._worker = worker

    def record(self):
        self.step, self.seconds = len(self._worker.shapes), self._worker.seconds
        self._worker.events = self.number = self._worker.events + 1

    def synchronize(self):
        self._worker.events_done = max(self._worker.events_done, self.number)
        self._worker.waits.append(len(self._worker.shapes) - self.step)

    def elapsed_time(self, end):
        assert end.number <= self._worker.events_done, (
            "a device would refuse: the event may not be done"
        )
        return (end.seconds - self.seconds) * 1e3


class _NoModel(GPUModelRunner):
    """Stands in for vLLM's model runner, in the calls that ours extends."""

    def initialize_kv_cache(self, *_):
        self.speculator.init_cudagraph_manager(self.cudagraph_manager.cudagraph_mode)

    def execute_model(self, scheduled, intermediate_tensors, dummy_run):
        self._execute(scheduled, dummy_run)

    def gather_batch_req_state(self, width):
        return None, width

    def prepare_inputs(self, scheduled, state, desc):
        return state

    def sample_tokens(self, grammar_output):
        batch = self.batch
        sampled = torch.ones(batch.num_reqs, dtype=torch.int32)
        drafts = self.speculator.propose(batch, None, None, None, None, sampled)
        self.states.draft_tokens[batch.idx_mapping_np] = drafts
        return SimpleNamespace(model_runner_output=SimpleNamespace(cudagraph_stats=None))

    def _remove_request(self, request_id):
        return self.states.remove_request(request_id) is not None


class Worker(EchodraftRunner, _NoModel):
    """Decodes as under the async scheduler. The target's output is each request's `future`.

    Attributes:
        shapes: The tokens of each request in each step.
        graphs: The descriptor of each step.
        waits: For each wait, how many steps had been launched after the one that it waited for.
    """

    device, dp_size, lora_config, attn_groups = torch.device("cpu"), 1, None, ()
    launch_seconds = 1.0  # what a step takes longer for having no graph, where others have one
    preparing_seconds = 5.0  # of a dummy step, which may load adapters
    max_num_reqs, adaptive_verification, structured_outputs_worker = SLOTS, None, None
    max_model_len = MAX_MODEL_LEN
    model = SimpleNamespace(compute_logits=lambda hidden_states: None)
    eplb = SimpleNamespace(suppress=contextlib.nullcontext)

    def __init__(
        self, monkeypatch, config, shape=Shape.RAGGED, step_seconds=lambda rows: 1.0, serves=True
    ):
        monkeypatch.setattr(readback, "make_event", lambda device: Event(self))
        for module in speculator, local, profiling, device_lengths, adaptive_verification:
            monkeypatch.setattr(module, "get_tp_group", lambda: ONE_RANK)
        support = Support(min(shape, Shape.RAGGED), "as the test has it")
        loaded = backends.Loaded([support], True, config.uniform_decode_query_len)
        monkeypatch.setattr(backends, "inspect", lambda runner: loaded)
        host_only = [] if shape is Shape.DEVICE else ["the test"]
        monkeypatch.setattr(backends, "host_only_parts", lambda *_: host_only)
        self.shapes, self.graphs, self.waits, self.futures = [], [], [], {}
        self.seconds = self.drafting_seconds = 0.0
        self.events = self.events_done = 0
        self.drafted = 0  # steps that ran the drafter
        self._step_seconds = step_seconds
        self.vllm_config, self.speculative_config = config, config.speculative_config
        self.depth = config.num_speculative_tokens
        self.decode_query_len = self.depth + 1
        self.vocab_size = config.model_config.get_vocab_size()
        self.states = self.req_states = RequestState(
            SLOTS, MAX_MODEL_LEN, 256, self.depth, self.vocab_size, self.device, 1, True
        )
        self.input_buffers = InputBuffers(SLOTS, 256, self.device)
        self.rejection_sampler = SimpleNamespace()
        self.step_timing = SimpleNamespace(forward_start=lambda: None)
        self.speculator = init_speculator(config, self.device, self.states)
        self._time_the_drafter()
        self.cudagraph_manager = graph_manager(monkeypatch, config)
        self.set_up()
        self.initialize_kv_cache(None)
        if serves:
            self.start_serving()

    def start_serving(self):
        super().start_serving()
        self.waits.clear()

    def add(self, request_id, prompt, future, salt=""):
        self.states.add_request(request_id, len(prompt), prompt, len(prompt), len(future))
        data = SimpleNamespace(req_id=request_id, prefill_token_ids=prompt, sampling_params=None)
        share = wire.settings_of(self.vllm_config).flags.share
        self.speculator.scopes = {request_id: choose_scope(salt, None, share, lambda: request_id)}
        self.speculator.add_request(self.states.req_id_to_index[request_id], data)
        self.states.apply_staged_writes()
        self.futures[request_id] = list(future)

    def remove(self, request_id):
        self._remove_request(request_id)
        del self.futures[request_id]

    def run(self, steps, limits=None):
        """Returns the shapes of these steps. `limits` has the drafts that are scheduled shorter."""
        for _ in range(steps):
            lengths = dict.fromkeys(self.futures, self.depth) | (limits or {})
            scheduled = SchedulerOutput.make_empty()
            scheduled.scheduled_spec_decode_tokens = {r: [-1] * n for r, n in lengths.items() if n}
            tokens = {request: length + 1 for request, length in lengths.items()}
            scheduled.num_scheduled_tokens = dict(tokens)
            scheduled.total_num_scheduled_tokens = sum(tokens.values())
            self.execute_model(scheduled)
            self.sample_tokens(None)
            assert scheduled.num_scheduled_tokens == tokens
        return self.shapes[-steps:]

    def _time_the_drafter(self):
        propose = self.speculator.drafter.propose

        def timed(*arguments):
            self.seconds += self.drafting_seconds
            self.drafted += 1
            return propose(*arguments)

        self.speculator.drafter.propose = timed

    def _dummy_run(self, rows, context_len, skip_eplb, randomize_inputs):
        self.seconds += self.preparing_seconds
        self.input_buffers.is_padding.fill_(True)
        self.step_timing.forward_start()
        assert randomize_inputs, "equal tokens reach the same experts"
        assert not self.input_buffers.is_padding.any(), "padding reaches no expert"
        self.execute_model(SchedulerOutput.make_empty(), None, True)
        return torch.empty(rows), None

    def _forward(self, widths, rows):
        """Finds the step's graph, and takes its time."""
        found = int(widths[0]) if rows == len(widths) * widths.max() else None
        _, width = self.gather_batch_req_state(found)
        desc = self.cudagraph_manager.dispatch(len(widths), rows, width, 0, int(widths.max()))
        lost_graph = self.cudagraph_manager.cudagraph_mode and not desc.cg_mode
        self.seconds += self._step_seconds(desc.num_tokens) + self.launch_seconds * bool(lost_graph)
        return desc

    def _execute(self, scheduled, dummy_run):
        tokens = scheduled.num_scheduled_tokens
        shape = widths = np.array([*tokens.values()])
        assert widths.sum() == scheduled.total_num_scheduled_tokens
        if dummy_run:
            self._forward(widths, int(widths.sum()))
            return
        slots = np.array([self.states.req_id_to_index[request] for request in self.futures])
        if manager := self.adaptive_verification:
            manager.get_num_tokens(widths, widths - 1, slots)
            shape = manager.reallocate_drafts(torch.tensor(slots))[0].diff().numpy()
        self.shapes.append(shape.tolist())
        self.graphs.append(self._forward(widths, int(shape.sum())))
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
            num_tokens=int(shape.sum()),
            idx_mapping=torch.tensor(slots),
            idx_mapping_np=slots,
            num_scheduled_tokens=widths,
            num_draft_tokens_per_req=widths - 1,
            seq_lens_cpu_upper_bound=lengths[slots],
            num_computed_tokens_np=lengths[slots].numpy(),
            has_prefill=False,
        )
        self.prepare_inputs(scheduled, self.batch, self.graphs[-1])
        self.execute_model_state = SimpleNamespace(
            input_batch=self.batch, num_spec_tokens_to_schedule=self.depth
        )
