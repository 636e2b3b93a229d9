"""What switching us on changes, through SGLang's own resolution and sizing for real GPUs."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from echodraft.plugin.sglang.graph_sizes import narrow_batch_sizes
from echodraft.policy.widths import verify_widths
from tests.rigs.sglang_gpus import GPUS, resolve
from tests.rigs.sglang_scheduler import forked

NGRAM = {"speculative_algorithm": "NGRAM"}
# Each has the shape that transformers gives it by default, unless it says otherwise.
MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "gemma2": ("Gemma2ForCausalLM", {}),
    "gpt_oss": ("GptOssForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", {}),
    "qwen3_next": ("Qwen3NextForCausalLM", {}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {}),
    "nemotron_h": ("NemotronHForCausalLM", {}),
    "falcon_h1": ("FalconH1ForCausalLM", {}),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"] * 16}),
}
# What NGRAM itself sets, and what differs from run to run.
NGRAMS_OWN = {"max_running_requests", "cuda_graph_config", "random_seed"}


def save_configs(folder):
    from transformers import AutoConfig

    for kind, (architecture, shape) in MODELS.items():
        config = AutoConfig.for_model(kind, architectures=[architecture], dtype="bfloat16", **shape)
        if kind == "qwen3_next":
            config.full_attention_interval = 4  # which transformers turns into a list
        config.save_pretrained(folder / kind)
    return {kind: str(folder / kind) for kind in MODELS}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return forked(save_configs, tmp_path_factory.mktemp("configs"))


def settings(gpu, model, **fields):
    return resolve(gpu, model, **fields).resolved_dict()


def differences(cases):
    """For each case, its backend under NGRAM, and the settings that differ from plain decoding."""
    results = []
    for gpu, model, fields, ngram_fields in cases:
        plain = settings(gpu, model, **fields)
        ours = settings(gpu, model, **fields, **NGRAM, **ngram_fields)
        changed = {
            name: (plain[name], value)
            for name, value in ours.items()
            if value != plain[name] and "speculative" not in name and name not in NGRAMS_OWN
        }
        results.append(((ours["attention_backend"], ours["page_size"]), changed))
    return results


def test_every_model_keeps_plain_decodings_settings_on_every_gpu(models):
    cases = {(gpu, kind): (gpu, model, {}, {}) for gpu in GPUS for kind, model in models.items()}
    results = dict(zip(cases, forked(differences, list(cases.values())), strict=True))
    assert {case: changed for case, (_, changed) in results.items() if changed} == {}
    assert [results[gpu, "llama"][0] for gpu in GPUS] == [
        ("flashinfer", 1),
        ("fa3", 1),
        ("trtllm_mha", 64),
    ]


def test_options_keep_plain_decodings_backend_too(models):
    cases = [
        ("B200", models["llama"], {"page_size": 32}, {}),
        ("B200", models["qwen3_5"], {"mamba_radix_cache_strategy": "extra_buffer"}, {}),
        ("B200", models["qwen3_5"], {"disable_radix_cache": True}, {}),
        ("B200", models["llama"], {"kv_cache_dtype": "nvfp4"}, {}),
        ("H100", models["llama"], {}, {"speculative_eagle_topk": 4}),  # left over from EAGLE
    ]
    backends, changes = zip(*forked(differences, cases), strict=True)
    assert changes == ({},) * len(cases)
    assert [name for name, _ in backends] == [*["trtllm_mha"] * 4, "fa3"]


def test_the_stock_drafter_keeps_a_backend_that_takes_its_trees(models):
    ours = forked(settings, "B200", models["llama"], **NGRAM, env={"ECHODRAFT_DRAFTER": "0"})
    assert (ours["attention_backend"], ours["speculative_eagle_topk"]) == ("flashinfer", 10)


def default_widths(cases):
    return [
        settings(gpu, model, **NGRAM, **fields)["speculative_num_draft_tokens"]
        for gpu, model, fields in cases
    ]


def test_the_default_width_suits_the_model_and_the_budget(models):
    falcon, qwen, llama = (models[kind] for kind in ("falcon_h1", "qwen3_next", "llama"))
    # A Falcon-H1 request has 32 states of 1 MiB, so a token of 49 rows takes 1.6 GiB, and 15% of
    # an H100 is 11.9 GiB.
    cases = [
        (("H100", llama, {}), 12),
        (("H100", llama, {"max_running_requests": 1024}), 8192 // 1024),
        (("H100", llama, {"max_running_requests": 256, "chunked_prefill_size": 1024}), 2048 // 256),
        (("H100", models["lfm2"], {}), 12),
        (("H100", falcon, {}), 7),
        (("H100", falcon, {"max_running_requests": 512}), 2),
        (("H100", falcon, {"speculative_num_draft_tokens": 16}), 16),
        (("H100", falcon, {"max_running_requests": 96, "tp_size": 2}), 7),
        (("H100", falcon, {"max_running_requests": 96, "mamba_ssm_dtype": "bfloat16"}), 7),
        (("B200", falcon, {}), 12),
        (("H100", qwen, {}), 12),  # its Triton kernel keeps no snapshots
        (("H100", qwen, {"linear_attn_verify_backend": "flashinfer"}), 3),
        (("H100", qwen, {"enable_linear_replayssm_spec": True}), 16 // 2),
    ]
    arguments, expected = zip(*cases, strict=True)
    assert forked(default_widths, arguments) == list(expected)


def state_bytes_of_inkling():
    from sglang.srt.configs.inkling import InklingModelConfig
    from sglang.srt.runtime_context import get_context

    from echodraft.plugin.sglang import draft_length

    draft_length.mambaish_config = lambda _: InklingModelConfig()
    size = draft_length._state_bytes(SimpleNamespace(tp_size=1, mamba_ssm_dtype=None), None)
    with pytest.raises(ValueError, match="not"):
        get_context().server_args  # noqa: B018
    return size


def test_a_state_whose_shape_depends_on_other_options_is_sized_before_they_are_published():
    assert forked(state_bytes_of_inkling) > 0


def graphs_captured(gpu, model, alignment=1, **fields):
    """The batch sizes that SGLang's runner would capture for stock NGRAM, and for our widths."""
    from sglang.srt.model_executor.runner import base_cuda_graph_runner as sizing
    from sglang.srt.runtime_context import get_exec, get_schedule, get_spec, publish

    arguments = resolve(gpu, model, **NGRAM, **fields)
    publish(arguments, role="test")
    pool = SimpleNamespace(size=get_schedule().max_running_requests)
    runner = SimpleNamespace(req_to_token_pool=pool, server_args=arguments)
    sizing.get_cuda_graph_batch_size_alignment = lambda **_: alignment
    widest = get_spec().speculative_num_draft_tokens
    stock, _ = sizing.get_batch_sizes_to_capture(runner, widest)
    ours = {}
    for width, sizes in narrow_batch_sizes(
        verify_widths(widest), stock, alignment=alignment
    ).items():
        get_exec().graph.cuda_graph_config.decode.bs = sizes
        ours[width], _ = sizing.get_batch_sizes_to_capture(runner, width)
    return stock, ours


@pytest.mark.parametrize(
    ("gpu", "fields", "stock_count"),
    [
        *((gpu, {}, 23) for gpu in GPUS),
        ("H100", {"max_running_requests": 256}, 51),
        ("B200", {"max_running_requests": 512}, 67),
        ("H100", {"alignment": 8}, 19),
        ("H100", {"alignment": 8, "cuda_graph_max_bs_decode": 6}, 3),
        ("H100", {"alignment": 8, "cuda_graph_max_bs_decode": 12}, 6),
    ],
)
def test_at_most_twice_the_graphs_and_none_larger(models, gpu, fields, stock_count):
    stock, ours = forked(graphs_captured, gpu, models["llama"], **fields)
    assert len(stock) == stock_count
    assert set(ours) == {1, 2, 5}
    assert sum(map(len, ours.values())) <= len(stock)
    for width, sizes in ours.items():
        assert max(stock) <= max(sizes) <= max(stock) * 12 / width
        if "alignment" not in fields:
            assert sizes[0] == 1
            # From 8 requests up, padding never doubles a step.
            assert all(size <= 2 * less for less, size in pairwise(sizes) if less >= 4)
