"""On a release of vLLM that is newer than the supported ones, the core drafts with no hook."""

import ast
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm.config import ModelConfig
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

import echodraft.plugin.vllm
from echodraft.plugin import hooks, releases
from echodraft.plugin.hooks import StartupError
from echodraft.plugin.vllm import hooking, probe, register
from echodraft.plugin.vllm.worker.core_alone import check_backends
from tests.rigs import vllm_engine
from tests.rigs.commands import hook_states
from tests.rigs.tiny_language import STORY, prompt_ids
from tests.rigs.vllm import GRAPHS, RIG_ENV, VLLM, speculate
from tests.rigs.vllm_builders import backend_of, make_builder
from tests.rigs.vllm_census import Census
from tests.rigs.vllm_traffic import LETTERS, Watch
from tests.rigs.vllm_worker import make_config

NEWER = "0.99.0"
# Text that does not repeat itself, and is the same each time with no seed.
NOVEL = LETTERS | {"temperature": 0, "frequency_penalty": 2.0}


@pytest.fixture(scope="module")
def pretend_newer(tmp_path_factory):
    """The environment in which every process finds that version in vLLM's metadata."""
    folder = tmp_path_factory.mktemp("newer")
    (info := folder / f"vllm-{NEWER}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {NEWER}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path.cwd())])}


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(releases, "installed_version", lambda engine: NEWER)
    monkeypatch.setattr(hooks, "OUTCOMES", {})  # as in a process that has no hook yet
    monkeypatch.setattr(hooking, "_wrap", lambda target, code: pytest.fail(f"{target} is hooked"))


@pytest.fixture(scope="module")
def server(tiny_model, pretend_newer):
    census = "--worker-extension-cls", "tests.rigs.vllm_census.Census"
    env = pretend_newer | {"ECHODRAFT_SHARE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    limit = "--max-model-len", 96
    with VLLM(*speculate(), *GRAPHS, *census, *limit, model=tiny_model, env=env) as started:
        yield started


def test_it_gives_plain_decodings_tokens_at_stocks_shape(server, tiny_plain):
    # The last prompt runs into the context limit, which cuts its drafts short.
    prompts, watch = [prompt_ids(length, length) for length in (1, 30, 50, 72)], Watch(server)
    assert server.generate(prompts, 24) == tiny_plain.generate(prompts, 24)
    assert watch.count("spec_decode_num_accepted_tokens") > 24
    full = [step for step in watch.steps() if step["graph"]]
    assert {step["width"] for step in full} == {5}
    assert len(full) > len(watch.steps()) / 3


def test_each_request_is_apart_whatever_the_flag_and_the_salt_say(server):
    assert "requests with no cache_salt are kept apart" in server.log

    def accepted(**salt):
        watch = Watch(server)
        server.generate(prompt_ids(8, 0), 20, **NOVEL, **salt)
        return watch.count("spec_decode_num_accepted_tokens")

    assert max(accepted(**salt) for salt in [{}, {"cache_salt": "friends"}] * 2) <= 2


def test_one_line_says_what_is_off(server):
    [line] = [line for line in server.log.splitlines() if "without its hooks" in line]
    for words in f"this is vllm {NEWER}", "trimming", "cache_salt", "seed", "parsers":
        assert words in line
    assert "vllm:echodraft_" not in server.call("/metrics")


def test_nothing_of_vllm_is_changed(server):
    """The engine core was forked from the API server, so it has that one's hooks too."""
    server.generate(STORY, 2)
    [census] = server.call("/collective_rpc", {"method": "take_census"})["results"]
    found = json.loads(census)
    assert (found["hooks"], found["patched"]) == ([], [])
    assert found["subclassed"] == ["BaseSpeculator", "SpeculatorConfig"]
    assert vllm_imports(found["modules"]) == {
        "vllm.distributed.get_tp_group",
        "vllm.platforms.current_platform",
        "vllm.triton_utils.HAS_TRITON",
        "vllm.v1.worker.gpu.spec_decode.speculator.BaseSpeculator",
        "vllm.v1.worker.gpu.spec_decode.speculator_config.SpeculatorConfig",
    }


def test_the_census_finds_hooks_where_there_are_some():
    make_config()
    found = json.loads(Census().take_census())
    assert "vllm.v1.engine.core.EngineCore.__init__" in {*found["hooks"]} & {*found["patched"]}
    assert "Scheduler" in found["subclassed"]


def vllm_imports(modules):
    """The names that these modules of the adapter import from vLLM as they load."""
    root = Path(echodraft.plugin.vllm.__file__).parents[3]
    paths = (root / f"{module.replace('.', '/')}.py" for module in modules)
    return {
        f"{node.module}.{alias.name}"
        for path in filter(Path.exists, paths)
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }


@pytest.mark.usefixtures("newer")
@pytest.mark.parametrize(
    ("flags", "given", "length"),
    [
        ({}, None, 4),
        ({}, 9, 9),
        ({"ECHODRAFT_MAX_DRAFT": "6"}, None, 6),
        ({"ECHODRAFT_MAX_DRAFT": "0"}, 9, 1),
        ({"ECHODRAFT": "0"}, None, 4),
    ],
)
def test_the_length_needs_no_hook(monkeypatch, flags, given, length):
    for name, value in flags.items():
        monkeypatch.setenv(name, value)
    assert make_config(given and {"num_speculative_tokens": given}).num_speculative_tokens == length


@pytest.mark.usefixtures("newer")
def test_what_only_the_hooks_make_right_is_refused(monkeypatch):
    way_out = "install a supported release, or set ECHODRAFT_CHECK_VERSION=0"
    with pytest.raises(StartupError, match=f"pipeline parallelism.*{way_out}"):
        make_config(pipeline_parallel_size=2)
    monkeypatch.setattr(ModelConfig, "is_attention_free", True)
    with pytest.raises(StartupError, match=f"recurrent layers.*{way_out}"):
        make_config()
    monkeypatch.setenv("ECHODRAFT_JOINT", "1")
    with pytest.raises(StartupError, match=f"joint drafting. Unset ECHODRAFT_JOINT.*{way_out}"):
        register()


@pytest.mark.usefixtures("newer")
@pytest.mark.parametrize("attention", ["uniform", "unknown"])
def test_a_backend_that_may_read_stale_kv_needs_sync_scheduling(tiny_model, tiny_plain, attention):
    # The budget cuts the second request's drafts short.
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "enforce_eager": True}
    env = {"RIG_ATTENTION": attention}
    with (
        pytest.raises(StartupError, match=r"UniformBuilder under async.*--no-async-scheduling"),
        vllm_engine.started(tiny_model, env=env, **limits),
    ):
        pass
    requests = [(prompt_ids(6, seed), 14) for seed in range(2)]
    with vllm_engine.started(tiny_model, env=env, async_scheduling=False, **limits) as engine:
        for name, request in enumerate(requests):
            engine.add(str(name), *request)
        outputs = engine.finish()
        assert [5, 3] in [step["tokens"] for step in engine.take_steps() if not step["prefill"]]
    for name, request in enumerate(requests):
        assert [[*outputs[str(name)].token_ids]] == tiny_plain.generate(*request)


@pytest.mark.parametrize(
    ("backend", "refusal"),
    [
        ("FlashAttention", None),
        ("FlashInfer", None),
        ("FlashAttnMLA", "--no-async-scheduling"),
        ("TurboQuant", "--no-async-scheduling"),
        ("Mamba2Attention", "whose states"),
    ],
)
def test_vllms_own_backends_under_async_scheduling(monkeypatch, backend, refusal):
    builder = make_builder(monkeypatch, backend)
    [layer] = builder.vllm_config.compilation_config.static_forward_context.values()
    vars(layer)["get_attn_backend"] = lambda: backend_of(builder)
    if refusal is None:
        check_backends(builder.vllm_config)
        return
    with pytest.raises(StartupError, match=refusal):
        check_backends(builder.vllm_config)


@pytest.mark.usefixtures("newer")
def test_a_release_that_no_longer_calls_a_method_of_ours_is_refused(monkeypatch):
    monkeypatch.delattr(BaseSpeculator, "add_request")
    with pytest.raises(StartupError, match=r"EchodraftSpeculator\.add_request overrides is gone"):
        probe.start_up("cpu")


def test_a_model_whose_backends_it_cannot_find_is_refused():
    compilation = SimpleNamespace(static_forward_context={"layer": object()})
    with pytest.raises(StartupError, match="finds no attention backend"):
        check_backends(SimpleNamespace(compilation_config=compilation))


@pytest.mark.slow
def test_doctor_needs_no_hook(pretend_newer):
    engine, states = hook_states(RIG_ENV | pretend_newer)
    assert (engine["version"], engine["supported"], engine["backend"]) == (NEWER, False, "host")
    assert set(states.values()) == {"not needed", "off"}
