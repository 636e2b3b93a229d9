"""The table against vLLM's source, and what a runner's backends, model and options add up to."""

import pkgutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from vllm.config.mamba import MambaBackendEnum
from vllm.v1.attention.backend import AttentionCGSupport

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.vllm.config.backends import (
    BUILDERS,
    COMPOSITE,
    MODEL_STATES,
    STATE_LAYERS,
    WRAPPERS,
)
from echodraft.policy.shape import Shape
from tests.rigs.vllm_builders import LAYER, bare, make_builder, make_config
from tests.rigs.vllm_steps import Runner, supported_shape

SITE = Path(vllm.__file__).parent.parent


def test_the_classes_that_we_name_exist():
    """By the source, since most load only with a vendor's libraries."""
    for name in *BUILDERS, *WRAPPERS, COMPOSITE, *STATE_LAYERS, *MODEL_STATES:
        module, _, cls = name.rpartition(".")
        source = (SITE / module.replace(".", "/")).with_suffix(".py").read_text()
        assert f"class {cls}(" in source, name


def shape_of(*builders):
    runner = Runner(builders[0])
    groups = (SimpleNamespace(metadata_builders=[builder]) for builder in builders[1:])
    # The layers of a draft model may be in a group with no builder.
    runner.attn_groups.append([*groups, SimpleNamespace(metadata_builders=[])])
    return supported_shape(runner)


def test_the_most_limited_backend_decides_and_is_named(monkeypatch):
    builders = [make_builder(monkeypatch, name) for name in ("TritonAttention", "TritonMLA")]
    assert shape_of(builders[0]).shape is Shape.RAGGED
    reason = "TritonMLA takes requests of unequal widths for prefills"
    assert shape_of(*builders) == shape_of(*builders[::-1]) == (Shape.UNIFORM, reason)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ({}, Shape.FIXED),
        ({"_cudagraph_support": AttentionCGSupport.UNIFORM_BATCH}, Shape.FIXED),
        ({"_cudagraph_support": AttentionCGSupport.ALWAYS}, Shape.RAGGED),
    ],
)
def test_an_unknown_backend_inherits_nothing(monkeypatch, declared, shape):
    builder = make_builder(
        monkeypatch, "TritonAttention", derive=lambda cls: type("Mine", (cls,), declared)
    )
    assert builder._cudagraph_support is declared.get(
        "_cudagraph_support", AttentionCGSupport.ALWAYS
    )
    support = shape_of(builder)
    assert support.shape is shape
    assert support.reason.startswith("Mine ")


def test_a_builder_of_vllms_own_is_not_taken_at_its_word(monkeypatch):
    """Several declare graphs for any batch, and have kernels that assume the full width."""
    own = {"__module__": "vllm.models.new", "_cudagraph_support": AttentionCGSupport.ALWAYS}
    builder = make_builder(
        monkeypatch, "TritonAttention", derive=lambda cls: type("New", (cls,), own)
    )
    assert shape_of(builder).shape is Shape.FIXED


@pytest.mark.parametrize(("sm", "shape"), [(90, Shape.RAGGED), (100, Shape.UNIFORM)])
@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        ("v1.attention.backends.utils.create_fast_prefill_custom_backend", {"prefix": "Fast"}),
        (
            "model_executor.layers.attention.chunked_local_attention"
            ".create_chunked_local_attention_backend",
            {"attention_chunk_size": 32},
        ),
        (
            "model_executor.layers.attention.static_sink_attention"
            ".create_static_sink_attention_backend",
            {"sink_len": 16},
        ),
    ],
    ids=["fast prefill", "chunked local", "static sink"],
)
def test_a_wrapper_takes_what_its_backend_takes(monkeypatch, factory, arguments, sm, shape):
    def wrap(cls):
        backend = pkgutil.resolve_name(f"{cls.__module__}.FlashInferBackend")
        create = pkgutil.resolve_name(f"vllm.{factory}")
        return create(underlying_attn_backend=backend, **arguments).get_builder_cls()

    assert shape_of(make_builder(monkeypatch, "FlashInfer", sm, derive=wrap)).shape is shape


@pytest.mark.parametrize(("sm", "shape"), [(90, Shape.RAGGED), (100, Shape.UNIFORM)])
def test_a_composite_takes_what_both_its_parts_take(monkeypatch, sm, shape):
    def compose(_):
        backend = "vllm.v1.attention.backends.triton_flashinfer.TritonFlashInferBackend"
        return pkgutil.resolve_name(backend).get_builder_cls()

    assert shape_of(make_builder(monkeypatch, "FlashInfer", sm, derive=compose)).shape is shape


def test_a_state_backend_is_only_as_safe_as_its_layers(monkeypatch):
    from vllm.models.nemotron_shortcut.nvidia.gdp import NemotronShortcutGDPMixer

    builder = make_builder(monkeypatch, "GDNAttention")
    layers = builder.vllm_config.compilation_config.static_forward_context
    monkeypatch.setitem(layers, LAYER, bare(NemotronShortcutGDPMixer))
    shape, reason = shape_of(builder)
    assert shape is Shape.FIXED
    assert "NemotronShortcutGDPMixer" in reason


def test_gdn_on_sycl_gets_the_stock_shape(monkeypatch):
    builder = make_builder(monkeypatch, "GDNAttention")
    layer = builder.vllm_config.compilation_config.static_forward_context[LAYER]
    builder.device = SimpleNamespace(type="xpu")
    for layer.gdn_xpu_backend, shape in ("sycl", Shape.FIXED), ("triton", Shape.RAGGED):
        assert shape_of(builder).shape is shape


@pytest.mark.parametrize("backend", ["TurboQuant", "UltraQuant"])
def test_turboquant_needs_sync_scheduling(monkeypatch, backend):
    with pytest.raises(StartupError, match=f"{backend}.*--no-async-scheduling"):
        shape_of(make_builder(monkeypatch, backend))
    builder = make_builder(monkeypatch, backend, config=make_config(8, False))
    assert shape_of(builder).shape is Shape.FIXED


@pytest.mark.parametrize("declared", [{}, {"_cudagraph_support": AttentionCGSupport.ALWAYS}])
@pytest.mark.parametrize("backend", ["TurboQuant", "CutlassMLA"])
def test_an_unknown_backend_inherits_a_refusal(monkeypatch, backend, declared):
    def grandchild(cls):
        return type("Mine", (type("Between", (cls,), {}),), declared)

    with pytest.raises(StartupError, match=r"Mine.*--no-async-scheduling"):
        shape_of(make_builder(monkeypatch, backend, 100, derive=grandchild))


def test_a_subclass_of_mla_is_refused_only_where_its_base_would_be(monkeypatch):
    builder = make_builder(monkeypatch, "TritonMLA", derive=lambda cls: type("Mine", (cls,), {}))
    assert shape_of(builder).shape is Shape.FIXED
    builder.reorder_batch_threshold = 1  # as under decode context parallelism
    with pytest.raises(StartupError, match=r"Mine.*--no-async-scheduling"):
        shape_of(builder)


def test_an_instance_that_verifies_no_draft_is_not_refused(monkeypatch):
    builder = make_builder(monkeypatch, "TurboQuant")
    speculation = builder.vllm_config.speculative_config
    monkeypatch.setattr(speculation, "prefill_skip_draft_verification", True)
    assert shape_of(builder).shape is Shape.FIXED


def test_an_unknown_model_state_gets_the_stock_shape(monkeypatch):
    runner = Runner(make_builder(monkeypatch, "TritonAttention"))
    runner.model_state = bare(type("MyState", (type(runner.model_state),), {}))
    assert supported_shape(runner) == (Shape.FIXED, "MyState is not checked at other widths")


REPLAY = {"cache_config.use_replayssm": True}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"parallel_config.decode_context_parallel_size": 2}, "--decode-context-parallel-size"),
        ({"parallel_config.prefill_context_parallel_size": 2}, "--prefill-context-parallel-size"),
        ({"parallel_config.enable_dbo": True}, "--enable-dbo"),
        ({"attention_config.hisparse_config": object()}, "HiSparse"),
        ({"kernel_config.monokernel": True}, "--monokernel"),
        ({"aux_output_config.enable_return_routed_experts": True}, "routed-experts"),
        (REPLAY | {"cache_config.use_kda_recoverssm": True}, "on KDA"),
        (REPLAY | {"mamba_config.backend": MambaBackendEnum.FLASHINFER}, "on FlashInfer"),
        ({"attention_config.flashinfer_paged_backend": "cake"}, "CAKE"),
        (REPLAY, None),
        ({"parallel_config.tensor_parallel_size": 2}, None),
    ],
)
def test_options_that_limit_the_shape_are_named(monkeypatch, settings, named):
    runner = Runner(make_builder(monkeypatch, "Mamba2Attention"))
    for path, value in settings.items():
        section, name = path.split(".")
        monkeypatch.setattr(getattr(runner.vllm_config, section), name, value)
    shape, reason = supported_shape(runner)
    assert shape is (Shape.FIXED if named else Shape.RAGGED)
    assert (named or "Mamba2") in reason


def test_replayssm_on_gdn_gets_the_stock_shape(monkeypatch):
    runner = Runner(make_builder(monkeypatch, "GDNAttention"))
    config = runner.vllm_config
    monkeypatch.setitem(vars(config.model_config.hf_text_config), "linear_key_head_dim", 16)
    assert supported_shape(runner).shape is Shape.RAGGED
    monkeypatch.setattr(config.cache_config, "use_replayssm", True)
    reason = "--use-replayssm on GDN is not checked at other widths"
    assert supported_shape(runner) == (Shape.FIXED, reason)
