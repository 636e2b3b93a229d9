"""What the plugin settles from SGLang's arguments, in this process."""

import json
from array import array

import pytest
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.speculative_hook import handle_speculative_decoding
from sglang.srt.managers.req import Req
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.sglang.arguments import resolve_arguments
from echodraft.plugin.sglang.histories import scope_of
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


@pytest.mark.parametrize("backend", ["fa3", "triton", "flashinfer"])
@pytest.mark.parametrize(
    ("window", "breadth"),
    [
        ({"sliding_window": 128}, 1),
        ({"attention_chunk_size": 128}, 1),
        ({"sliding_window": 128, "use_sliding_window": False}, 10),
    ],
)
def test_a_model_with_a_window_gets_chains(backend, window, breadth):
    config = resolve(attention_backend=backend, json_model_override_args=json.dumps(window))
    assert config.speculative_eagle_topk == breadth


def test_the_stock_drafter_keeps_its_settings(monkeypatch):
    monkeypatch.setenv("ECHODRAFT_DRAFTER", "0")
    assert resolve(attention_backend="trtllm_mha").speculative_eagle_topk == 10


def test_what_cannot_work_is_refused(monkeypatch):
    with pytest.raises(StartupError, match="--speculative-num-draft-tokens from 2"):
        resolve(attention_backend="triton", speculative_num_draft_tokens=1)
    monkeypatch.setenv("ECHODRAFT_BACKEND", "triton")
    with pytest.raises(StartupError, match="ECHODRAFT_BACKEND=triton"):
        resolve(attention_backend="triton")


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
