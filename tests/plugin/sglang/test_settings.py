"""What the plugin settles from SGLang's arguments, in this process."""

from array import array
from types import SimpleNamespace

import pytest
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.speculative_hook import handle_speculative_decoding
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS as REGISTERED
from sglang.srt.managers.req import Req
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.arguments import resolve_arguments
from echodraft.plugin.sglang.backends import ATTENTION_BACKENDS, reads_full_mask, verify_backend
from echodraft.plugin.sglang.histories import scope_of
from echodraft.plugin.sglang.ladder import DecodeCudaGraphRunner, fixed_width_reason
from tests.rigs.models import save_recurrent_model
from tests.rigs.server import model_path


def resolve(**fields):
    """Our step around the stock one, for a GPU server whose earlier steps chose `fields`."""
    arguments = ServerArgs(model_path=model_path())
    settled = {"device": "cuda", "speculative_algorithm": "ngram", "page_size": 1, **fields}
    declare_resolution(arguments, "test", **settled)
    resolve_arguments(lambda: None, arguments, handle_speculative_decoding)
    return resolving_view(arguments)


@pytest.mark.parametrize(
    ("fields", "breadth"),
    [
        ({"attention_backend": "flashinfer"}, 10),
        ({"attention_backend": "flashinfer", "page_size": 16}, 10),
        ({"attention_backend": "fa3"}, 10),
        ({"attention_backend": "fa3", "page_size": 16}, 1),  # which stock NGRAM refuses
        ({"attention_backend": "triton", "speculative_ngram_max_bfs_breadth": 1}, 1),
        ({"attention_backend": "trtllm_mha"}, 1),
        ({"attention_backend": "from_another_plugin"}, 1),
        ({"attention_backend": "triton", "prefill_attention_backend": "trtllm_mha"}, 1),
        ({"attention_backend": "triton", "decode_attention_backend": "trtllm_mha"}, 10),
        (
            {
                "attention_backend": "triton",
                "decode_attention_backend": "trtllm_mha",
                "speculative_attention_mode": "decode",
            },
            1,
        ),
    ],
)
def test_trees_only_where_the_backend_takes_them(fields, breadth):
    assert resolve(**fields).speculative_eagle_topk == breadth


def test_the_stock_drafter_keeps_its_settings(monkeypatch):
    monkeypatch.setenv("ECHODRAFT_DRAFTER", "0")
    assert resolve(attention_backend="trtllm_mha").speculative_eagle_topk == 10


def test_what_cannot_work_is_refused(monkeypatch):
    with pytest.raises(StartupError, match="--speculative-num-draft-tokens from 2"):
        resolve(attention_backend="triton", speculative_num_draft_tokens=1)
    monkeypatch.setenv("ECHODRAFT_BACKEND", "triton")
    with pytest.raises(StartupError, match="ECHODRAFT_BACKEND=triton"):
        resolve(attention_backend="triton")


def test_the_table_names_real_backends():
    assert set(ATTENTION_BACKENDS) <= set(REGISTERED)


def backend(name):
    return verify_backend(name, name, "prefill")[1]


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("triton", {}, True),
        ("from_another_plugin", {}, True),
        ("fa3", {"speculative_eagle_topk": 10}, True),
        ("fa3", {}, False),
        ("trtllm_mha", {}, False),
        ("trtllm_mha", {"enable_watermark": True}, True),
        ("from_another_plugin", {"device": "cpu"}, False),
    ],
)
def test_the_full_mask_is_built_only_where_it_is_read(configure, name, fields, expected):
    configure(**{"device": "cuda", "speculative_eagle_topk": 1, **fields})
    assert reads_full_mask(backend(name)) == expected


def test_a_fixed_width_always_has_a_reason(configure):
    runner = SimpleNamespace(decode_cuda_graph_runner=None, lora_manager=object())
    assert fixed_width_reason(runner, backend("from_another_plugin")) is None
    assert "dsv4" in fixed_width_reason(runner, backend("dsv4"))
    runner.decode_cuda_graph_runner = object.__new__(DecodeCudaGraphRunner)
    assert "LoRA" in fixed_width_reason(runner, backend("triton"))
    runner.lora_manager = None
    assert fixed_width_reason(runner, backend("triton")) is None
    configure(disaggregation_mode="prefill")
    assert "prefill server" in fixed_width_reason(runner, backend("triton"))
    configure(enable_deterministic_inference=True)
    assert fixed_width_reason(runner, backend("triton")) == "deterministic mode"


def test_recurrent_layers_fix_the_width_on_ascend_alone(configure, tmp_path):
    def reason(device, model):
        configure(device=device)
        runner = SimpleNamespace(decode_cuda_graph_runner=None, model_config=ModelConfig(model))
        return fixed_width_reason(runner, backend("ascend"))

    recurrent = save_recurrent_model(tmp_path)
    assert "recurrent layers" in reason("npu", recurrent)
    assert (reason("cuda", recurrent), reason("npu", model_path())) == (None, None)


def test_salt_key_and_adapter_each_set_the_scope(configure):
    def request(**fields):
        return Req("r", "", array("q", [1]), SamplingParams(), **fields)

    callers = [
        {},
        {"cache_salt": "ab"},
        {"extra_key": "ab"},
        {"lora_id": "ab"},
        {"extra_key": "a", "lora_id": "b"},  # SGLang joins these two
        {"cache_salt": "a", "extra_key": "b"},
    ]
    assert len({scope_of(request(**fields)) for fields in callers}) == len(callers)
    with_image = request(cache_salt="ab")
    with_image.cache_salt = "rewritten for its images"
    assert scope_of(with_image) == scope_of(request(cache_salt="ab"))
