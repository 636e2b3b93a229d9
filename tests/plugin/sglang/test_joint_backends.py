"""SGLang's GPU attention backends and recurrent models under a draft head, at every joint width.

The backend builds its own metadata, for the target and for draft-extend. As in
`test_attention_backends`, the vendors' kernels are models.
"""

import functools
from itertools import cycle

import pytest

from tests.plugin.sglang.joint import start, watch, with_head
from tests.rigs.models import save_tiny_model
from tests.rigs.sglang_heads import head_options
from tests.rigs.tiny_language import prompt_ids

slow = pytest.mark.slow
# Three requests, so that graphs are padded. The last one crosses a page of 64.
PROMPTS, TOKENS = [prompt_ids(length, length) for length in (3, 30, 50)], 36
GPU = "gpu_attention", "graphs"


def serve(engine, outputs=None):
    """With `outputs`, the steps take every width in turn, and their drafts are right."""
    import torch

    from echodraft.plugin.sglang.worker.joint_chains import Chains

    if outputs:
        texts = dict(zip(map(tuple, PROMPTS), outputs, strict=True))
        server, drafter = engine.worker.server, engine.worker.joint
        widths, draft = cycle(server.widths[::-1]), drafter.vote

        def scripted(batch):
            width = next(widths)
            rests = (texts[tuple(r.origin_input_ids)][len(r.output_ids) :] for r in batch.reqs)
            tokens = torch.tensor([(rest + [1] * width)[: width - 1] for rest in rests]).long()
            step = server.uniform_step(len(batch.reqs), width)
            chains = Chains(tokens, torch.full((len(tokens),), width - 1), tokens < 0)
            return draft(batch)._replace(step=step, chains=chains)

        drafter.vote = scripted
    steps = watch(engine) if engine.worker else []
    generated = engine.generate(PROMPTS, TOKENS)
    states = {
        (prompt, end): state
        for step in steps
        for prompt, end, state in zip(
            step.prompts, step.ends.tolist(), step.head_states.numpy(), strict=True
        )
    }
    return generated, {(step.width, int(step.counts.max())) for step in steps}, states


def serve_on_torch(options, **fields):
    return serve(start(options, disable_overlap_schedule=True, **fields))


def serve_on(backend, page_size, options, outputs):
    from sglang.srt.runtime_context import override_platform
    from sglang_cpu_rig.heads import prefill_on_torch

    blackwell = "trtllm" in backend
    with override_platform(is_sm100=blackwell, is_blackwell=blackwell):
        engine = start(
            options,
            disable_overlap_schedule=True,
            prefill_attention_backend="torch_native",
            decode_attention_backend=backend,
            speculative_attention_mode="decode",
            page_size=page_size,
            bf16_gemm_backend="torch",
        )
        prefill_on_torch(engine.worker.draft_worker)
        return serve(engine, outputs)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Returns a model's options with a head of one step, and what stock SGLang makes of them."""

    @functools.cache
    def of(kind):
        model = save_tiny_model(tmp_path_factory.mktemp(kind), kind, head_dim=64)
        options = head_options("EAGLE", model, tmp_path_factory.mktemp("head"))
        options |= {"speculative_num_steps": 1, "speculative_num_draft_tokens": 2}
        return options, with_head(serve_on_torch, options, drafter=None)

    return of


@pytest.mark.parametrize(
    ("backend", "page_size"),
    [
        ("fa3", 1),
        pytest.param("flashinfer", 1, marks=slow),
        pytest.param("trtllm_mha", 64, marks=slow),
        pytest.param("triton", 1, marks=slow),
    ],
)
def test_every_width_gives_stocks_tokens_and_head_states(reference, backend, page_size):
    import numpy as np

    options, (expected, _, stock_states) = reference("attention")
    outputs, accepted, states = with_head(
        serve_on, backend, page_size, options, expected, features=GPU
    )
    assert outputs == expected
    assert accepted >= {(width, width) for width in (1, 2, 6, 17)}
    shared = states.keys() & stock_states.keys()
    assert len(shared) > 4
    for key in shared:
        np.testing.assert_allclose(states[key], stock_states[key], atol=2e-3)


def serve_a_hybrid(options, outputs):
    from sglang.srt.models.lfm2 import Lfm2ForCausalLM

    # SGLang's hybrids that have a head need kernels that the rig lacks.
    Lfm2ForCausalLM.get_embed_and_head = lambda m: (m.model.embed_tokens.weight, m.lm_head.weight)
    engine = start(options, disable_overlap_schedule=True, disable_radix_cache=True)
    return serve(engine, outputs)


def test_a_recurrent_model_commits_its_state_at_every_width(head, tmp_path):
    model = {"model_path": save_tiny_model(tmp_path, "short-conv")}
    rig = {"features": ("recurrent", "conv_kernels"), "env": {"SGLANG_MAMBA_CONV_DTYPE": "float32"}}
    expected, _, _ = with_head(serve_a_hybrid, model, None, drafter=None, **rig)
    rig["features"] += ("graphs",)
    outputs, accepted, _ = with_head(serve_a_hybrid, head("EAGLE") | model, expected, **rig)
    assert outputs == expected
    assert accepted >= {(width, width) for width in (1, 4, 7, 12)}
