"""Drafts that the scheduler cuts short at a fixed shape, on a backend that takes one width."""

import pytest

from echodraft.plugin.vllm.config import facts
from echodraft.plugin.vllm.config.capabilities import Feature
from echodraft.plugin.vllm.worker import runner
from tests.rigs import vllm_engine
from tests.rigs.tiny_language import prompt_ids

# The first request reaches the context limit while the second still has drafts of the full length.
REQUESTS = {"late": (prompt_ids(50, 0), 14), "early": (prompt_ids(10, 1), 16)}
LIMITS = {"max_model_len": 64, "max_num_seqs": 2, "enforce_eager": True}
FOUR = {"num_speculative_tokens": 4}


def generate(model, speculative, env=None, **arguments):
    """Each request's tokens and total logprob, and the widths of each step that only decoded."""
    with vllm_engine.started(model, speculative, env, **LIMITS | arguments) as engine:
        for name, (prompt, tokens) in REQUESTS.items():
            engine.add(name, prompt, tokens)
        outputs = {
            name: [*out.token_ids, out.cumulative_logprob] for name, out in engine.finish().items()
        }
        return outputs, [step["tokens"] for step in engine.take_steps() if not step["prefill"]]


def plain_outputs(model):
    outputs, _ = generate(model, False)
    return {name: pytest.approx(output, abs=1e-4) for name, output in outputs.items()}


@pytest.fixture(scope="module")
def expected(tiny_model):
    return plain_outputs(tiny_model)


def fix_the_width(monkeypatch):
    features = facts._features
    monkeypatch.setattr(facts, "_features", lambda c: features(c) | {Feature.MONOKERNEL: True})


@pytest.fixture
def waits(monkeypatch):
    """An entry for each step that waited for the device."""
    entries, allow = [], runner.gpu_sync_allowed
    monkeypatch.setattr(runner, "gpu_sync_allowed", lambda: entries.append(1) or allow())
    return entries


@pytest.mark.parametrize("cause", ["ECHODRAFT_TRIM=0", "an option", "an unknown backend"])
def test_the_context_limit_leaves_the_output_alone(monkeypatch, tiny_model, expected, waits, cause):
    env = {"RIG_ATTENTION": "unknown" if cause == "an unknown backend" else "uniform"}
    if cause == "ECHODRAFT_TRIM=0":
        env["ECHODRAFT_TRIM"] = "0"
    if cause == "an option":
        fix_the_width(monkeypatch)
    outputs, steps = generate(tiny_model, FOUR, env)
    assert outputs == expected
    assert 0 < len(waits) == sum(len(set(widths)) > 1 for widths in steps) < len(steps)


def test_the_token_budget_leaves_the_output_alone(tiny_model, expected):
    env = {"RIG_ATTENTION": "uniform", "ECHODRAFT_TRIM": "0"}
    outputs, steps = generate(tiny_model, FOUR, env, max_num_batched_tokens=8)
    assert outputs == expected
    assert [5, 3] in steps


@pytest.mark.slow
def test_a_draft_head_leaves_the_output_alone(with_head):
    model, head = with_head("eagle")
    env = {"RIG_ATTENTION": "uniform", "ECHODRAFT_TRIM": "0", "ECHODRAFT_JOINT": "1"}
    outputs, steps = generate(model, head | FOUR, env)
    assert outputs == plain_outputs(model)
    assert any(len(set(widths)) > 1 for widths in steps)


def test_a_backend_that_takes_any_widths_never_waits(monkeypatch, tiny_model, expected, waits):
    fix_the_width(monkeypatch)
    outputs, steps = generate(tiny_model, FOUR)
    assert outputs == expected
    assert any(len(set(widths)) > 1 for widths in steps)
    assert not waits
