"""Our part of the real engine core and scheduler, stepped by hand in this process."""

import dataclasses
import itertools

import pytest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from echodraft.drafting.scopes import choose_scope
from echodraft.plugin.vllm import wire
from echodraft.plugin.vllm.worker.trimming.local import LocalTrimmer
from tests.rigs import vllm_engine
from tests.rigs.models import save_tiny_model
from tests.rigs.tiny_language import prompt_ids
from tests.rigs.vllm import ONE_MAMBA_HEAD


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def started(model, attention="any"):
    """Eight requests of width 9 would fill its budget."""
    env = {"RIG_ATTENTION": attention, "ECHODRAFT_TOKEN_COST": "0.1"}
    return vllm_engine.started(model, env=env, enforce_eager=True, max_num_batched_tokens=72)


def add(engine, name, prompt_length, max_tokens, seed=0):
    engine.add(name, prompt_ids(prompt_length, seed), max_tokens)


def reserved(engine, steps):
    """The tokens that the scheduler gives each request in each of the next steps."""
    schedule, scheduled = engine.scheduler.schedule, []

    def record(*args, **kwargs):
        step = schedule(*args, **kwargs)
        scheduled.append([*step.num_scheduled_tokens.values()])
        return step

    engine.scheduler.schedule = record
    while len(scheduled) < steps:
        engine.step()
    del engine.scheduler.schedule
    return scheduled


@pytest.mark.parametrize(("attention", "chunks"), [("any", [24, 60, 60]), ("unknown", [18] * 3)])
def test_drafts_give_way_to_a_prefill_where_the_backend_allows(model, attention, chunks):
    with started(model, attention) as engine:
        assert engine.runner.num_speculative_steps == (35 if attention == "any" else 8)
        for seed in range(6):
            add(engine, str(seed), 4, 100, seed)
        engine.step()
        add(engine, "long", 200, 1)
        assert [step[-1] for step in reserved(engine, 3)] == chunks


def test_a_long_draft_gets_only_what_nothing_else_wants(monkeypatch, model):
    with started(model) as engine:
        for seed in range(3):
            add(engine, str(seed), 4, 200, seed)
        assert reserved(engine, 2)[-1] == [17] * 3
        with monkeypatch.context() as nearly_full:
            nearly_full.setattr(KVCacheManager, "usage", 0.95)
            assert reserved(engine, 1) == [[8] * 3]
        assert reserved(engine, 2)[-1] == [17] * 3
        # This prompt fits beside short drafts only, and arrives after their length was set.
        add(engine, "prompt", 40, 200)
        assert reserved(engine, 2) == [[8, 8, 8, 40], [17] * 4]
        for seed in range(4, 8):
            add(engine, str(seed), 4, 200, seed)
        assert reserved(engine, 2)[-1] == [8] * 8


class OwnScheduler(AsyncScheduler):
    steps = 0

    def schedule(self, *args, **kwargs):
        self.steps += 1
        return super().schedule(*args, **kwargs)


def test_a_users_scheduler_and_worker_extension_work_beside_ours(model):
    own = {"scheduler_cls": OwnScheduler, "worker_extension_cls": "tests.rigs.vllm_census.Census"}
    env = {"ECHODRAFT_TOKEN_COST": "0.1"}
    arguments = {"enforce_eager": True, "max_num_batched_tokens": 72}
    with vllm_engine.started(model, env=env, **arguments | own) as engine:
        for seed in range(8):
            add(engine, str(seed), 4, 20, seed)
        assert reserved(engine, 2)[-1] == [8] * 8, "reserved by the load"
        assert engine.scheduler.steps == 2
        assert engine.engine.collective_rpc("take_census")
        assert engine.engine.collective_rpc("echodraft_clear_memory") == [None]
    with vllm_engine.started(model, False, **arguments | own) as engine:
        assert type(engine.scheduler) is OwnScheduler
        assert type(engine.runner).__module__.startswith("vllm.")


class CopiedScheduler(AsyncScheduler):
    schedule = Scheduler.schedule  # as if pasted, so it never calls ours


def test_salts_reach_the_workers_through_a_scheduler_with_its_own_schedule(model):
    arguments = {"scheduler_cls": CopiedScheduler, "enforce_eager": True}
    with vllm_engine.started(model, env={"ECHODRAFT_TOKEN_COST": "0.1"}, **arguments) as engine:
        for name in "first", "second":
            engine.add(name, prompt_ids(4, 0), 2, cache_salt="tenant")
        scopes = wire.note_in(engine.scheduler.schedule()).scopes
    assert [*scopes.values()] == [choose_scope("tenant", None, share=False, owner=str)] * 2


class RebuildingScheduler(AsyncScheduler):
    def schedule(self, *args, **kwargs):
        return dataclasses.replace(super().schedule(*args, **kwargs))


@pytest.mark.parametrize(("scheduler", "warnings"), [(OwnScheduler, 0), (RebuildingScheduler, 1)])
def test_a_scheduler_that_drops_the_scopes_gets_a_warning(caplog_vllm, model, scheduler, warnings):
    arguments = {"scheduler_cls": scheduler, "enforce_eager": True}
    with vllm_engine.started(model, env={"ECHODRAFT_TOKEN_COST": "0.1"}, **arguments) as engine:
        assert len(logprobs_at_the_end(engine, [("first", 4, 2), ("second", 4, 2)])) == 2
    assert caplog_vllm.text.count("each request is kept apart") == warnings


@pytest.mark.parametrize("attention", ["any", "uniform"])
def test_a_grammar_shortens_no_other_draft_under_sync_scheduling(model, attention):
    env = {"RIG_ATTENTION": attention, "ECHODRAFT_TOKEN_COST": "0.01"}
    with vllm_engine.started(model, env=env, enforce_eager=True, async_scheduling=False) as engine:
        engine.add("copy", [ord("a")] * 30, 100, "copy", allowed_token_ids=[ord("a")])
        for seed in range(2):
            letters = {"structured_outputs": StructuredOutputsParams(regex="[b-z]{40}")}
            sampling = {"temperature": 2.0, "seed": seed, "ignore_eos": False}
            engine.add(str(seed), [1], 40, f"salt {seed}", **sampling, **letters)
        engine.finish()
        widths = [sorted(step["tokens"]) for step in engine.take_steps() if not step["prefill"]]
    assert [step[-1] for step in widths[:4]] == [17] * 4
    assert any(step[1] < 8 for step in widths[:4]), "the grammars have cut both other drafts"


def test_an_encoders_runner_prepares_a_batch_without_our_execute_model(model):
    """vLLM's runner for `--mm-encoder-only` replaces that method, and calls these two."""
    with started(model) as engine:
        add(engine, "image", 4, 1)
        scheduled, runner = engine.scheduler.schedule(), engine.runner
        del runner.step
        runner.set_up()
        GPUModelRunner.execute_model(runner, scheduled)
        assert runner.execute_model_state.input_batch.num_tokens == 4


def logprobs_at_the_end(engine, joining=()):
    """Each of `joining` is added before a step of its own."""
    totals, joining = {}, list(joining)
    while joining:
        add(engine, *joining.pop(0))
        totals |= engine.step()
    return {name: out.cumulative_logprob for name, out in (totals | engine.finish()).items()}


@pytest.mark.parametrize("length", [1, 4], ids=["one token", "the full width"])
def test_a_prompt_that_looks_like_a_decode_leaves_recurrent_states_alone(
    monkeypatch, tmp_path, length
):
    # So that a step with no draft follows one that accepted some.
    lengths = itertools.cycle([3, 0])
    monkeypatch.setattr(
        LocalTrimmer, "_plan", lambda _, ids, *__: ([next(lengths)] * len(ids), False)
    )
    requests = [("running", 40, 24), *((str(seed), length, 2, seed) for seed in range(6))]
    with started(save_tiny_model(tmp_path, "mamba2", **ONE_MAMBA_HEAD)) as engine:
        alone = {}
        for request in requests:
            alone |= logprobs_at_the_end(engine, [request])
        assert logprobs_at_the_end(engine, requests) == pytest.approx(alone, abs=1e-4)
