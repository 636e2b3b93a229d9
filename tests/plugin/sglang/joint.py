"""What the tests of joint drafting share, on the CPU rig and on the pretend Ascend."""

from types import SimpleNamespace

from tests.rigs.sglang_heads import STEPS
from tests.rigs.sglang_scheduler import Engine, forked
from tests.rigs.tiny_language import prompt_ids

JOINT = {"ECHODRAFT_JOINT": "1", "ECHODRAFT_TOKEN_COST": "0.03", "ECHODRAFT_MEMORY_MB": "1"}
JOINT["ECHODRAFT_SHARE"] = "1"  # so that traffic which is sent again is drafted
ON_DEVICE = "device_lengths", "compiled_drafter", "fast_interpreter", "waits"
OWN_WIDTH, TOKENS = STEPS + 1, 60
PROMPTS = [prompt_ids(20 + 9 * seed, seed) for seed in range(3)]
SEEDED = {"temperature": 1.5, "top_k": 5, "sampling_seed": 3}


def with_head(function, *args, drafter="host", features=(), env=(), **kwargs):
    """Call `function` in a child. With no `drafter`, ECHODRAFT_JOINT is not set."""
    flags = JOINT | {"ECHODRAFT_BACKEND": drafter} if drafter else {}
    rig = "attention", "seeds", "heads", "overlap", *features
    return forked(function, *args, env=flags | dict(env), features=rig, **kwargs)


def start(options, **fields):
    fields = {"disable_overlap_schedule": False, "cuda_graph_bs_decode": [1, 2, 4]} | fields
    options = options | fields
    return Engine(options.pop("model_path"), **options)


def traffic(engine, tokens=TOKENS, sampling=SEEDED):
    """Two greedy requests, of which one comes late, and a sampled one."""
    first, sampled, late = requests = [
        engine.request(prompt, tokens, settings)
        for prompt, settings in zip(PROMPTS, ({}, sampling, {}), strict=True)
    ]
    outputs = engine.serve([first, sampled], {4: late})
    return outputs, [request.spec_verify_ct for request in requests]


def watch(engine):
    """Returns a list that gains each decode step. Nothing is read before the step is over."""
    worker, steps, passes = engine.worker, [], []
    forward, draft = worker.forward_batch_generation, worker.draft_worker.draft

    def note(batch, *args, **kwargs):
        decodes, before = batch.forward_mode.is_decode(), len(passes)
        result = forward(batch, *args, **kwargs)
        if decodes:
            step = SimpleNamespace(
                prompts=[tuple(req.origin_input_ids) for req in batch.reqs],
                width=result.speculative_num_draft_tokens,
                ends=result.new_seq_lens.clone(),
                counts=result.accept_lens.clone(),
                head_states=result.next_draft_input.hidden_states.clone(),
                head_ran=len(passes) > before,
            )
            steps.append(step)
        return result

    worker.draft_worker.draft = lambda batch: passes.append(None) or draft(batch)
    worker.forward_batch_generation = note
    return steps


def head_states(steps):
    """By prompt and length: the tokens that the step committed, and the head's state after it."""
    return {
        (prompt, end): (count, state)
        for step in steps
        for prompt, end, count, state in zip(
            step.prompts,
            step.ends.tolist(),
            step.counts.tolist(),
            step.head_states.numpy(),
            strict=True,
        )
    }


def serve_twice(options, sampling=SEEDED, **fields):
    """The second time, the memory has every output. After a few more, one copy is sure."""
    import sys

    engine = start(options, **fields)
    steps = watch(engine)
    first, second = traffic(engine, sampling=sampling), traffic(engine, sampling=sampling)
    is_joint = hasattr(engine.worker, "step_metrics")
    counts = is_joint and engine.worker.step_metrics._unlogged
    copies = [engine.serve([engine.request(PROMPTS[0], TOKENS)])[0] for _ in range(8 * is_joint)]
    waits = sys.modules.get("sglang_cpu_rig.waits")
    return SimpleNamespace(
        outputs=[first[0], second[0]],
        cold_steps=first[1],
        warm_steps=second[1],
        shapes=[(step.width, step.head_ran) for step in steps],
        states=head_states(steps),
        worker=type(engine.worker).__name__,
        counts=counts,
        copies=copies,
        skips=is_joint and engine.worker.step_metrics._unlogged.steps_with_head_skipped,
        log=engine.log,
        launches=waits and waits.LAUNCHES,
    )


def assert_a_copy_outruns_the_head(served):
    """Alone, the head could not commit more than its own width in a step."""
    assert max(served.warm_steps) < 0.75 * (TOKENS - 1) / OWN_WIDTH


def assert_the_heads_kv_is_stocks(served, stock):
    """The head's state at a length depends on all its KV, so a stale entry would show."""
    import numpy as np

    greedy = tuple(PROMPTS[0]), tuple(PROMPTS[2])
    shared = [key for key in served.states.keys() & stock.states.keys() if key[0] in greedy]
    assert any(served.states[key][0] > OWN_WIDTH for key in shared)
    assert len(shared) > 10
    for key in shared:
        np.testing.assert_allclose(served.states[key][1], stock.states[key][1], atol=2e-4)
