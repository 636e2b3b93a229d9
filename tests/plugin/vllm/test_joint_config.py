"""What ECHODRAFT_JOINT=1 makes of a command, through vLLM's own configuration."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from vllm.config import CUDAGraphMode, ModelConfig
from vllm.model_executor.models.qwen3_next_mtp import should_torch_compile_mtp_drafter
from vllm.v1.attention.backends.mla import indexer

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.vllm.config.sizing import step_widths
from echodraft.plugin.vllm.wire import is_ours, settings_of
from echodraft.plugin.vllm.worker import graphs
from tests.rigs.server import engine_environment
from tests.rigs.vllm import RIG_ENV
from tests.rigs.vllm_worker import capacity, graph_manager, make_config

H100 = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192}


@pytest.fixture
def configure(monkeypatch, with_head):
    def make(method="eagle", options=None, flags=None, **arguments):
        for name, value in ({"ECHODRAFT_JOINT": "1"} | (flags or {})).items():
            monkeypatch.setenv(name, value)
        model, head = with_head(method)
        speculative = head | {"num_speculative_tokens": 3} | (options or {})
        return make_config(speculative, **{"model": model, "max_model_len": 512} | arguments)

    return make


@pytest.mark.parametrize(
    ("options", "flags", "steps", "length"),
    [
        ({}, {}, 3, 16),
        ({"num_speculative_tokens": 20}, {}, 20, 20),
        ({}, {"ECHODRAFT_MAX_DRAFT": "24"}, 3, 24),
        ({}, {"ECHODRAFT_MAX_DRAFT": "2"}, 2, 2),
        ({}, {"ECHODRAFT_MAX_DRAFT": "0"}, 1, 1),
        ({}, {"ECHODRAFT_MAX_DRAFT": "0", "ECHODRAFT_LIVE_FLAGS": "flags"}, 3, 16),
        ({}, {"ECHODRAFT_TRIM": "0"}, 3, 3),
    ],
)
def test_the_commands_length_is_the_heads(configure, options, flags, steps, length):
    config = pickle.loads(pickle.dumps(configure("eagle", options, flags)))
    assert (settings_of(config).head_steps, config.num_speculative_tokens) == (steps, length)
    assert config.num_lookahead_tokens == steps


@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp"])
def test_vllm_knows_of_the_head_all_that_it_would(configure, method):
    def known(config):
        spec = config.speculative_config
        drafts = spec.uses_target_hidden_states, spec.uses_aux_hidden_states
        lookahead = config.num_lookahead_tokens, config.num_prefill_lookahead_tokens
        return spec.method, *drafts, *lookahead, config.num_hash_lookahead_tokens

    ours, stock = configure(method), configure(method, flags={"ECHODRAFT_JOINT": "0"})
    assert known(ours) == known(stock)
    assert (is_ours(ours), is_ours(stock)) == (True, False)


def test_the_short_options_and_the_way_out(configure, with_head):
    short = {"spec_method": "eagle", "spec_model": with_head("eagle")[1]["model"], "spec_tokens": 2}
    assert settings_of(configure(speculative_config=None, **short)).head_steps == 2
    config = configure(flags={"ECHODRAFT": "0"})
    assert (config.speculative_config.custom_method, config.num_speculative_tokens) == (None, 3)


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        ({}, {"speculative_config": None}, "the command has no speculative config"),
        ({"method": "ngram", "model": None}, {}, "the method is 'ngram'"),
        ({"method": "echodraft", "model": None}, {}, "the method echodraft has none"),
        ({"method": "echodraft+eagle"}, {}, "name the method eagle"),
        ({"rejection_sample_method": "fly"}, {}, "rejection_sample_method='fly'"),
        ({"num_speculative_tokens_per_batch_size": [[1, 4, 2]]}, {}, "tokens_per_batch_size"),
        ({}, {"watermark_config": {"key": 1}}, "cannot watermark"),
        (
            {"draft_sample_method": "probabilistic", "speculator_options": {"async_trim": "exact"}},
            {},
            "would bias the samples",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(configure, options, arguments, cause):
    with pytest.raises(StartupError, match=cause):
        configure("eagle", options, **arguments)


def test_several_mtp_modules_are_refused(configure, with_head, tmp_path):
    config = Path(shutil.copytree(with_head("mtp")[0], tmp_path / "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 3}))
    with pytest.raises(StartupError, match="several MTP modules"):
        configure("mtp", model=str(config.parent))
    first = configure("mtp", {"num_speculative_tokens": 1}, model=str(config.parent))
    assert first.speculative_config.speculator_config.speculator_class.endswith("MTPSpeculator")
    assert should_torch_compile_mtp_drafter(first)


def test_a_recurrent_model_holds_no_more_states_than_with_the_head_alone(monkeypatch, configure):
    monkeypatch.setattr(ModelConfig, "is_attention_free", True)
    config = configure("eagle", {"num_speculative_tokens": 1})
    assert config.num_speculative_tokens == 1
    assert "ECHODRAFT_MAX_DRAFT buys a longer draft" in capacity(config, True)[-1]


@pytest.mark.parametrize(
    ("native", "steps", "length"), [((1, 2, 4), 1, 3), ((1, 2), 1, 1), ((1, 2, 4), 2, 16)]
)
def test_a_sparse_indexer_keeps_the_kernel_that_it_has_with_the_head_alone(
    monkeypatch, configure, native, steps, length
):
    monkeypatch.setattr(indexer, "_supports_native_decode", native.__contains__)
    config = configure("eagle", {"num_speculative_tokens": steps}, hf_overrides={"index_topk": 8})
    assert config.num_speculative_tokens == length


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("steps", [1, 3, 5])
def test_the_heads_width_keeps_its_graphs(monkeypatch, configure, steps, ragged):
    options = {"num_speculative_tokens": steps}
    config = configure("eagle", options, graphs=True, **H100)
    ours = graph_manager(monkeypatch, config)
    graphs.set_decode_graphs(ours, step_widths(17, steps), ragged, head_steps=steps)
    alone = configure("eagle", options, {"ECHODRAFT_JOINT": "0"}, graphs=True, **H100)
    stock, width = graph_manager(monkeypatch, alone), 1 + steps
    for size in range(1, 512 // width):
        own, joint = (each.dispatch(size, size * width, width, 0) for each in (stock, ours))
        if own.cg_mode is CUDAGraphMode.FULL:
            assert (joint.uniform_token_count, joint.cg_mode) == (width, own.cg_mode)
            assert joint.num_tokens <= own.num_tokens, size


@pytest.mark.slow
def test_a_bad_flag_does_not_leave_the_head_on_its_own():
    script = (
        "import vllm.plugins; vllm.plugins.load_general_plugins();"
        "from vllm.engine.arg_utils import EngineArgs; EngineArgs.create_speculative_config(None)"
    )
    env = engine_environment(RIG_ENV | {"ECHODRAFT_JOINT": "1", "ECHODRAFT_MAX_DRAFT": "long"})
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "ECHODRAFT_MAX_DRAFT='long' is not valid" in done.stderr
