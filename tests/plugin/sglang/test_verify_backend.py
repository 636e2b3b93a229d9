"""Drafts are verified on a backend that computes what plain decoding does, or start-up stops."""

from types import SimpleNamespace

import pytest

from echodraft.plugin.hooks import StartupError
from tests.plugin.sglang.joint import start, with_head
from tests.plugin.sglang.test_attention_backends import (
    FEATURES,
    PROMPTS,
    STEADY,
    TOKENS,
    accepting,
    model_and_output,  # noqa: F401 (a fixture)
)
from tests.plugin.sglang.test_gpu_defaults import NGRAM, models  # noqa: F401 (a fixture)
from tests.rigs.models import save_tiny_model
from tests.rigs.sglang_gpus import lay_out_masks_as_on_a_gpu, resolve
from tests.rigs.sglang_scheduler import Engine, forked
from tests.rigs.sglang_script import script_drafts

# ruff: noqa: F811 (the imported fixtures are arguments too)

HEAD = {
    "speculative_algorithm": "EAGLE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 1,
    "speculative_num_draft_tokens": 4,
}
DRAFTERS = {
    "ngram": ({}, NGRAM),
    "joint": ({"ECHODRAFT_JOINT": "1"}, HEAD),
    "stock": ({"ECHODRAFT_DRAFTER": "0"}, NGRAM | {"speculative_ngram_max_bfs_breadth": 1}),
}


def split(prefill, decode):
    return {"prefill_attention_backend": prefill, "decode_attention_backend": decode}


def outcomes(cases):
    """For each case, the mode in which it verifies and its breadth, or why it is refused."""
    results = []
    for gpu, model, fields in cases:
        head = {"speculative_draft_model_path": model} if HEAD.items() <= fields.items() else {}
        try:
            settings = resolve(gpu, model, **fields, **head).resolved_dict()
        except (StartupError, AssertionError) as error:
            results.append(str(error))
        else:
            results.append(
                (settings["speculative_attention_mode"], settings["speculative_eagle_topk"])
            )
    return results


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_backend_that_would_give_other_tokens_is_replaced_or_refused(models, drafter):
    llama, gemma, deepseek = (models[kind] for kind in ("llama", "gemma2", "deepseek_v3"))
    nvfp4 = {"kv_cache_dtype": "nvfp4", **split("flashinfer", "trtllm_mha")}
    on_decode, dcp = {"speculative_attention_mode": "decode"}, {"tp_size": 2, "dcp_size": 2}
    cases = [
        (("H100", gemma, split("fa3", "triton")), "decode"),
        (("H100", gemma, split("triton", "fa3")), "prefill"),
        (("H100", llama, split("fa3", "triton")), "prefill"),
        (("B200", llama, nvfp4), "decode"),
        (("RTX 5090", llama, nvfp4), "on flashinfer: a verify step can read an NVFP4"),
        (("RTX 5090", llama, nvfp4 | on_decode), "on trtllm_mha: a verify step can read an NVFP4"),
        (("H100", llama, dcp | {"attention_backend": "triton"}), "Drop --dcp-size"),
        (("H100", deepseek, dcp | {"attention_backend": "fa3"}), "Drop --dcp-size"),
        (("H100", deepseek, dcp | {"attention_backend": "flashinfer"}), "prefill"),
    ]
    env, algorithm = DRAFTERS[drafter]
    servers = [(gpu, model, fields | algorithm) for (gpu, model, fields), _ in cases]
    for result, (case, expected) in zip(forked(outcomes, servers, env=env), cases, strict=True):
        assert expected in result, case


@pytest.mark.parametrize("env", [{}, {"ECHODRAFT_DRAFTER": "0"}], ids=["ours", "stock"])
def test_no_tree_meets_a_sliding_window_or_a_cache_that_is_split_among_ranks(models, env):
    fields = NGRAM | {"attention_backend": "flashinfer", "tp_size": 2}
    cases = [
        ("H100", models["llama"], fields),
        ("H100", models["llama"], fields | {"dcp_size": 2}),
        ("H100", models["gemma2"], fields),
    ]
    assert [breadth for _, breadth in forked(outcomes, cases, env=env)] == [10, 1, 1]


def decode_on(model, backends):
    return Engine(model, bf16_gemm_backend="torch", **backends).generate(PROMPTS, TOKENS)


def speculate_on(model, backends, expected):
    lay_out_masks_as_on_a_gpu()
    fields = {"bf16_gemm_backend": "torch", "speculative_num_draft_tokens": 7}
    engine = Engine(model, **NGRAM, **fields, **backends)
    drafter = script_drafts(engine, PROMPTS, expected, [7, 7, 1])
    return engine.generate(PROMPTS, TOKENS), drafter.steps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"), [("torch_native", "triton"), ("triton", "torch_native")]
)
def test_a_sliding_window_across_two_backends_gives_plain_decodings_tokens(
    model_and_output, prefill, decode
):
    (model, _), backends = model_and_output("window"), split(prefill, decode)
    expected = forked(decode_on, model, backends, features=FEATURES)
    output, steps = forked(speculate_on, model, backends, expected, features=FEATURES, env=STEADY)
    assert output == expected
    assert accepting(steps) == {7}


def drafts_of_the_stock_drafter(model):
    import numpy as np

    engine = Engine(model, **NGRAM, speculative_num_draft_tokens=6)
    prepare, masks = engine.worker._prepare_draft_tokens, []

    def note(batch):
        tokens, mask = prepare(batch)
        masks.extend(mask.reshape(-1, 6, 6))
        return tokens, mask

    engine.worker._prepare_draft_tokens = note
    output = engine.generate(PROMPTS, TOKENS)
    return output, {bool((mask == np.tri(6)).all()) for mask in masks}


@pytest.mark.slow
def test_the_stock_drafter_drafts_chains_for_a_sliding_window(model_and_output):
    model, expected = model_and_output("window")
    rig = {"features": ("attention",), "env": {"ECHODRAFT_DRAFTER": "0"}}
    assert forked(drafts_of_the_stock_drafter, model, **rig) == (expected, {True})


def refusal_of_a_hidden_window(options):
    from sglang.srt.models.olmo2 import Olmo2ForCausalLM

    from echodraft.plugin.sglang.config import verify_backend

    Olmo2ForCausalLM.get_embed_and_head = lambda m: (m.model.embed_tokens.weight, m.lm_head.weight)
    verify_backend.has_sliding_window = lambda _: False  # as if the configuration did not show it
    with pytest.raises(StartupError) as refusal:
        start(options, disable_overlap_schedule=True, **split("torch_native", "triton"))
    return str(refusal.value)


def test_every_worker_checks_the_window_of_the_loaded_model(head, tmp_path):
    model = {"model_path": save_tiny_model(tmp_path, "sliding-window")}
    stock = {"ECHODRAFT_DRAFTER": "0"}
    refusals = (
        forked(refusal_of_a_hidden_window, NGRAM | model, features=FEATURES),
        forked(refusal_of_a_hidden_window, NGRAM | model, features=FEATURES, env=stock),
        with_head(refusal_of_a_hidden_window, head("EAGLE") | model, features=["gpu_attention"]),
    )
    for refusal in refusals:
        assert "on torch_native: triton decodes with another sliding window" in refusal


@pytest.mark.parametrize(
    ("backends", "differences", "way_out"),
    [
        (("fa3", "triton"), {}, "--speculative-attention-mode decode"),
        (("fa3", "triton"), {"layer": -1}, None),
        (("triton", "fa3"), {}, None),
        (("aiter", "wave"), {}, "--speculative-attention-mode decode"),
        (("fa3", "flashinfer"), {}, None),
        (("fa3", "flashinfer"), {"layer": 7}, "--speculative-attention-mode decode"),
        (("flashinfer", "fa3"), {}, None),
        (("flashinfer", "fa3"), {"layer": 7}, "--speculative-attention-mode decode"),
        (("aiter", "aiter"), {}, None),
        (("aiter", "aiter"), {"unified": False}, "SGLANG_AITER_UNIFIED_VERIFY"),
    ],
)
def test_a_window_that_only_the_loaded_model_shows_is_checked(
    configure, backends, differences, way_out
):
    from sglang.srt.layers.radix_attention import RadixAttention

    from echodraft.plugin.sglang.config.verify_backend import check_sliding_window

    configure(**split(*backends))
    verifier = SimpleNamespace(_use_unified_verify=differences.get("unified", True))
    runner = SimpleNamespace(
        model=RadixAttention(1, 8, 1.0, 1, 0, sliding_window_size=differences.get("layer", 8)),
        sliding_window_size=8,
        use_mla_backend=False,
        attn_backend=SimpleNamespace(resolve=lambda _mode: verifier),
    )
    if way_out is None:
        check_sliding_window(runner)
    else:
        with pytest.raises(StartupError, match=way_out):
            check_sliding_window(runner)
