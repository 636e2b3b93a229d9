"""What the speculator would do on a device, where there are graphs and waiting costs time."""

import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.v1.worker.gpu.spec_decode import adaptive_verification

from echodraft.drafting.memory_file import MemoryFile, write_memory_file
from echodraft.drafting.preload import Preload
from echodraft.plugin.ranks import Ranks
from echodraft.plugin.vllm.worker import speculator, startup
from echodraft.plugin.vllm.worker.trimming.pipeline import PipelineTrimmer
from echodraft.policy.shape import Shape
from tests.rigs.vllm_worker import SLOTS, Worker, make_config

CYCLE = list(range(100, 117)) * 120


def noise(seed):
    return random.Random(seed).sample(range(1000, 40000), 1500)


def trim(way):
    return {"num_speculative_tokens": 8, "speculator_options": {"async_trim": way}}


def add_copy(worker, request_id="copy"):
    worker.add(request_id, CYCLE[:51], CYCLE[51:])


def add_noise(worker, seed=0):
    worker.add(f"noise {seed}", [5, 6], noise(seed))


@pytest.fixture
def fixed_cost(monkeypatch):
    monkeypatch.setenv("ECHODRAFT_TOKEN_COST", "0.1")


@pytest.mark.usefixtures("fixed_cost")
@pytest.mark.parametrize(
    ("way", "depth", "steps_in_flight"), [("lagged", 2, 1), ("lagged", 3, 2), ("exact", 2, 0)]
)
def test_only_the_exact_way_waits_for_a_step_in_flight(monkeypatch, way, depth, steps_in_flight):
    worker = Worker(monkeypatch, make_config(trim(way), async_scheduling_depth=depth))
    add_copy(worker)
    assert worker.run(12)[-1] == [9]
    assert set(worker.waits) == {steps_in_flight}
    assert len(worker.waits) == 11 - steps_in_flight


@pytest.mark.parametrize("way", ["exact", "lagged"])
@pytest.mark.parametrize("cost", ["0.1", "auto"])
def test_every_step_keeps_a_full_graph(monkeypatch, way, cost):
    monkeypatch.setenv("ECHODRAFT_TOKEN_COST", cost)
    config = make_config(trim(way), graphs=True)
    worker = Worker(monkeypatch, config, step_seconds=lambda rows: 1 + 0.02 * rows)
    add_noise(worker)
    add_noise(worker, 1)
    assert worker.run(40).count([1, 1]) > 30
    add_copy(worker)
    assert [9, 9, 9] in worker.run(40)
    assert sum(not graph.cg_mode for graph in worker.graphs) <= (3 if cost == "auto" else 0)


@pytest.mark.parametrize(("launch_seconds", "pays"), [(0.1, True), (9, False)])
def test_host_lengths_give_up_the_graph_only_where_that_pays(monkeypatch, launch_seconds, pays):
    """One request copies and three do not, so one width would compute thrice the rows."""
    monkeypatch.setattr(Worker, "launch_seconds", launch_seconds)
    worker = Worker(monkeypatch, make_config(graphs=True), step_seconds=lambda n: max(1, n / 20))
    add_copy(worker)
    for seed in range(3):
        add_noise(worker, seed)
    shapes = worker.run(60)[-30:]
    ragged = sum(len(set(shape)) > 1 for shape in shapes)
    assert ragged > 24 if pays else ragged == 0


def test_the_device_shares_the_total_out_by_drafts_that_the_host_has_not_seen(monkeypatch):
    monkeypatch.setenv("ECHODRAFT_SHARE", "1")  # each request learns the cycle from the other
    config = make_config(trim("lagged"), graphs=True)
    worker = Worker(monkeypatch, config, Shape.DEVICE, lambda rows: max(1, rows / 14))
    add_copy(worker)
    add_noise(worker)
    worker.run(20)
    steps = []
    for turn in range(1, 5):  # one copy ends, and the other request begins one
        futures = (noise(turn), CYCLE[:]) if turn % 2 else (CYCLE[:], noise(turn))
        worker.futures = dict(zip(worker.futures, futures, strict=True))
        for _ in range(6):
            confidences = worker.speculator.draft_token_confidence_probs
            likelier = int(confidences.cumprod(1).sum(1).argmax())
            [shape] = worker.run(1)
            steps.append((likelier, shape))
    # In the very step in which the other's draft is the likelier, it has the rows.
    turns = [step for before, step in pairwise(steps) if step[0] != before[0]]
    assert sum(shape[likelier] > shape[1 - likelier] for likelier, shape in turns) >= 2, steps
    assert all(shape[likelier] >= shape[1 - likelier] for likelier, shape in turns), steps
    assert set(worker.waits) == {1}
    assert all(graph.cg_mode for graph in worker.graphs)


@pytest.mark.usefixtures("fixed_cost")
@pytest.mark.parametrize(("limit", "width"), [(0, 1), (5, 4)])
def test_a_draft_that_the_scheduler_cut_short_narrows_a_step_of_one_width(
    monkeypatch, limit, width
):
    worker = Worker(monkeypatch, make_config(trim("exact"), graphs=True), Shape.UNIFORM)
    for name in "abc":
        add_copy(worker, name)
    assert worker.run(3)[-1] == [9] * 3
    assert worker.run(1, {"b": limit}) == [[width] * 3]


def test_a_backend_that_takes_only_the_stock_shape_gets_it(monkeypatch, caplog_vllm):
    worker = Worker(monkeypatch, make_config(trim("auto"), graphs=True), Shape.FIXED)
    add_noise(worker)
    assert worker.run(40) == [[9]] * 40
    assert not worker.cudagraph_manager.dispatch(1, 1, 1, 0).cg_mode
    assert "(as the test has it), so under load the server can be slower" in caplog_vllm.text


@pytest.mark.parametrize(("shape", "width"), [(Shape.FIXED, 9), (Shape.UNIFORM, 1)])
def test_a_shape_that_a_pause_cannot_narrow_says_so(monkeypatch, caplog_vllm, shape, width):
    monkeypatch.setenv("ECHODRAFT_MAX_DRAFT", "0")
    monkeypatch.setenv("ECHODRAFT_LIVE_FLAGS", "flags")
    worker = Worker(monkeypatch, make_config(trim("lagged"), graphs=True), shape)
    add_copy(worker)
    assert (worker.run(4), worker.drafted) == ([[width]] * 4, 0)
    for told in "every step keeps its draft rows", "can be slower":
        assert (told in caplog_vllm.text) == (shape is Shape.FIXED)


@pytest.mark.parametrize("way", ["exact", "lagged"])
@pytest.mark.parametrize("cost", ["0.1", "auto"])
def test_a_backend_that_takes_one_width_gets_one_without_graphs_too(monkeypatch, way, cost):
    monkeypatch.setenv("ECHODRAFT_TOKEN_COST", cost)
    worker = Worker(monkeypatch, make_config(trim(way)), Shape.UNIFORM, lambda rows: 1 + rows / 30)
    add_noise(worker)
    add_noise(worker, 1)
    assert [1, 1] in worker.run(10)
    add_copy(worker)
    assert [9, 9, 9] in worker.run(20)
    assert {len(set(shape)) for shape in worker.shapes} == {1}
    assert worker.trimmer._ask_planner(worker.futures, 100, 8, False).lengths == [8, 8, 8]


@pytest.mark.parametrize("way", ["exact", "lagged"])
def test_ranks_that_would_disagree_run_the_first_ranks_steps(monkeypatch, way):
    def run(rank, cost, broadcast):
        monkeypatch.setenv("ECHODRAFT_TOKEN_COST", cost)
        worker = Worker(monkeypatch, make_config(trim(way)))
        group = SimpleNamespace(world_size=2, rank_in_group=rank, broadcast_object=broadcast)
        worker.trimmer._ranks = Ranks(group)
        add_copy(worker)
        add_noise(worker)
        return worker.run(20), worker.states.draft_tokens.tolist()

    sent = []
    first = run(0, "0.1", lambda value, src: sent.append(value) or value)
    assert run(0, "2", lambda value, src: value) != first
    assert run(1, "2", lambda value, src: sent.pop(0)) == first
    assert not sent


@pytest.mark.usefixtures("fixed_cost")
@pytest.mark.parametrize("way", ["exact", "lagged"])
def test_without_graphs_each_request_gets_its_own_length(monkeypatch, way):
    worker = Worker(monkeypatch, make_config(trim(way)))
    add_copy(worker)
    add_noise(worker)
    assert worker.run(20)[-10:] == [[9, 1]] * 10


@pytest.mark.usefixtures("fixed_cost")
def test_a_new_request_does_not_inherit_its_slots_draft(monkeypatch):
    worker = Worker(monkeypatch, make_config())
    add_copy(worker)
    worker.run(4)
    worker.remove("copy")
    add_noise(worker)
    assert not worker.speculator.num_valid_draft_tokens.any()
    assert worker.run(1) == [[1]]


@pytest.mark.parametrize(("token_seconds", "least_speedup"), [(0.01, 3), (1.0, 0.95)])
def test_the_measured_cost_decides(monkeypatch, token_seconds, least_speedup):
    """One request copies and three do not. On a saturated device no width pays for the batch."""

    def step_seconds(tokens):
        return 0.5 + token_seconds * tokens

    config = make_config(trim("lagged"), graphs=True)
    worker = Worker(monkeypatch, config, step_seconds=step_seconds)
    add_copy(worker)
    for seed in range(0 if token_seconds < 1 else 3):
        add_noise(worker, seed)
    worker.run(100)
    began, left = worker.seconds, sum(map(len, worker.futures.values()))
    batch_size = len(worker.run(100)[0])
    plain_steps = (left - sum(map(len, worker.futures.values()))) / batch_size
    assert plain_steps * step_seconds(batch_size) / (worker.seconds - began) > least_speedup


def test_drafting_backs_off_while_nothing_pays_and_comes_back(monkeypatch):
    config = make_config(trim("lagged"), graphs=True)
    worker = Worker(monkeypatch, config, step_seconds=lambda tokens: 1 + 0.1 * tokens)
    worker.drafting_seconds = 0.05
    worker.add("a", CYCLE[:51], noise(0)[:200] + CYCLE)
    worker.run(60)
    before = worker.drafted
    worker.run(120)
    assert worker.drafted - before < 40
    assert worker.run(70)[-10:].count([9]) >= 8


@pytest.mark.usefixtures("fixed_cost")
def test_the_warm_up_runs_untrimmed_and_leaves_nothing(monkeypatch):
    worker = Worker(monkeypatch, make_config(trim("auto")), serves=False)
    worker.add("_warmup_0_", [5, 6], noise(0))
    assert worker.run(30) == [[9]] * 30
    state = worker.speculator.drafter.backend.backend.state
    assert state.memory.any()
    worker.remove("_warmup_0_")
    worker.start_serving()
    assert not state.memory.any()
    assert not state.weights.any()
    # Loading a memory file again takes seconds, which the first real request must not wait for.
    monkeypatch.setattr(worker.speculator.drafter, "clear_memory", pytest.fail)
    add_noise(worker)
    assert worker.run(1) == [[1]]


@pytest.mark.parametrize("shape", [Shape.UNIFORM, Shape.RAGGED, Shape.DEVICE])
def test_the_warm_up_takes_the_sampler_the_rows_of_the_largest_real_step(monkeypatch, shape):
    monkeypatch.setattr(startup, "get_max_chunk_logits", lambda vocab_size: 3 * SLOTS + 9)
    worker = Worker(monkeypatch, make_config(), shape, serves=False)
    add_noise(worker)
    assert worker.run(1) == [[17]]
    for seed in range(1, SLOTS):
        add_noise(worker, seed)
    [widths], max_rows = worker.run(1), worker.trimmer.server.max_rows
    assert max_rows < 17 * SLOTS
    assert widths == [17] * SLOTS if shape is Shape.UNIFORM else sum(widths) == max_rows


@pytest.mark.parametrize("is_pipeline", [True, False])
def test_requests_that_join_a_wide_step_keep_it_to_the_servers_rows(monkeypatch, is_pipeline):
    monkeypatch.setenv("ECHODRAFT_TOKEN_COST", "0")
    monkeypatch.setattr(startup, "get_max_chunk_logits", lambda vocab_size: 20)
    worker = Worker(monkeypatch, make_config(), Shape.UNIFORM)
    add_copy(worker, "0")
    assert worker.run(3)[-1] == [17]
    ours, names = worker.trimmer, [*map(str, range(SLOTS))]
    if is_pipeline:
        ours = PipelineTrimmer(worker, "", ours.server, longest=16, lag=1)
        ours.start()
    scheduled = SimpleNamespace(
        scheduled_spec_decode_tokens={name: [-1] * 16 for name in names},
        num_scheduled_tokens=dict.fromkeys(names, 17),
        total_num_scheduled_tokens=17 * SLOTS,
        scheduled_new_reqs=[SimpleNamespace(req_id=name) for name in names[1:]],
    )
    assert [*ours.trim(scheduled, planned_width=17).scheduled.num_scheduled_tokens.values()] == [
        8
    ] * SLOTS


def test_the_profile_leaves_out_what_prepares_a_dummy_step(monkeypatch):
    worker = Worker(monkeypatch, make_config(), step_seconds=lambda rows: 0.1 + 0.01 * rows)
    assert worker.trimmer.loop.planner.token_cost(1) == pytest.approx(0.09, abs=0.02)


@pytest.mark.usefixtures("fixed_cost")
def test_both_backends_give_the_runner_the_same(monkeypatch):
    results = {}
    for backend in ("host", "triton"):
        monkeypatch.setenv("ECHODRAFT_BACKEND", backend)
        worker = Worker(monkeypatch, make_config({"num_speculative_tokens": 3}))
        worker.add("a", CYCLE[:20], [*CYCLE[20:29], 7, *CYCLE[30:]])
        add_noise(worker)
        results[backend] = []
        for _ in range(7):
            worker.run(1)
            ours = worker.speculator
            outputs = ours.num_valid_draft_tokens, ours.draft_token_confidence_probs
            results[backend].append([t.tolist() for t in (*outputs, worker.states.draft_tokens)])
        assert max(map(max, worker.shapes)) == 4
    assert results["host"] == results["triton"]


def test_triton_is_the_default_only_where_it_runs(monkeypatch):
    choose = speculator.choose_backend
    assert [choose(None, kind) for kind in ("cuda", "cpu")] == ["triton", "host"]
    monkeypatch.setattr(speculator, "HAS_TRITON", False)
    assert choose(None, "cuda") == "host"
    with pytest.raises(RuntimeError, match="ECHODRAFT_BACKEND=host"):
        choose("triton", "cuda")


@pytest.mark.parametrize(("token_ms", "rows"), [(0.05, [8, 0]), (5.0, [0, 0])])
def test_vllms_adaptive_budget_follows_our_confidences(monkeypatch, token_ms, rows):
    worker = Worker(monkeypatch, make_config({"enable_adaptive_verification": True}, graphs=True))
    assert worker.speculator.enable_adaptive_verification
    manager = adaptive_verification.AdaptiveVerificationManager(
        worker.states, torch.zeros(SLOTS + 1, dtype=torch.int32), 1, max_total_logits=100
    )
    curve = [(2, 1.0), (18, 1.0 + 16 * token_ms)]
    manager._cudagraph_limit = 1
    manager.set_cost_curves([(1, 0.0)], curve)
    add_copy(worker)
    add_noise(worker)
    for _ in range(3):
        assert worker.run(1) == [[9, 9]]  # trimming is left to vLLM
        confidences = worker.speculator.draft_token_confidence_probs
        manager.record_confidences(confidences, worker.batch)
    valid = worker.speculator.num_valid_draft_tokens[worker.batch.idx_mapping]
    assert torch.equal(confidences > 0, torch.arange(8) < valid[:, None])
    assert (confidences[0].diff() > 0).any(), "a chance to be reached could only fall"

    batch = worker.batch
    manager.get_num_tokens(
        batch.num_scheduled_tokens, batch.num_draft_tokens_per_req, batch.idx_mapping_np
    )
    cu_num_logits, *_ = manager.reallocate_drafts(batch.idx_mapping)
    assert (np.diff(cu_num_logits) - 1).tolist() == rows
    assert worker.states.draft_tokens.min() >= 0  # for a budget that exceeds the valid count


@pytest.mark.usefixtures("fixed_cost")
@pytest.mark.parametrize("backend", ["host", "triton"])
def test_a_memory_file_starts_it_warm(monkeypatch, encode, backend):
    monkeypatch.setenv("ECHODRAFT_BACKEND", backend)
    monkeypatch.setenv("ECHODRAFT_MEMORY_MB", "1")
    monkeypatch.setenv("ECHODRAFT_MEMORY_FILE", "tests/fixtures/memory-v1.safetensors")
    worker = Worker(monkeypatch, make_config(trim("exact")))
    rhyme = encode(" Red sky at night, a sailor's delight.")
    worker.add("first", encode("Say the rhyme."), rhyme + noise(0), salt="any")
    worker.run(3)
    assert len(worker.futures["first"]) <= len(noise(0)) + 2


def test_a_memory_file_of_another_tokenizer_stops_the_start(monkeypatch, tmp_path):
    file = tmp_path / "memory"
    write_memory_file(file, MemoryFile(Preload.of([([1], [2])], 1), "other/model", "0"))
    monkeypatch.setenv("ECHODRAFT_MEMORY_FILE", str(file))
    with pytest.raises(RuntimeError, match="built for another tokenizer: other/model"):
        make_config()
