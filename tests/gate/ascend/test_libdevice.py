"""Generic libdevice calls under the real triton-ascend, before and after SGLang loads us."""

import sys
from types import ModuleType
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from sglang.kernels.ops.speculative.dspark import markov_sample
from sglang.kernels.ops.speculative.inkling2_mtp import rnn_gates
from sglang.srt.plugins import load_plugins
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError, MLIRCompilationError
from triton.language.extra import libdevice
from triton.language.extra.ascend import libdevice as ascend_libdevice
from triton.language.extra.libdevice import fast_expf, log1p

from tests.rigs.ascend_compiler.device import CHIPS

LOG1P = tl.constexpr(log1p)
ASCEND, CANN = (f"triton.language.extra.{name}.libdevice" for name in ("ascend", "cann"))
ROWS, RANK, VOCABULARY, SOFTCAP = 3, 48, 1500, 2.0


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def run_rnn_gates():
    return rnn_gates(normal(ROWS, 3 * RANK).bfloat16(), normal(ROWS, RANK).bfloat16())


def run_markov(sampled):
    """The capped logits, and each block's best value and token."""
    logits = torch.empty(ROWS, VOCABULARY)
    blocks = markov_sample._launch_partial(
        normal(ROWS, VOCABULARY),
        None,
        width=VOCABULARY,
        store=logits,
        temperatures=torch.ones(ROWS),
        key=7,
        offset=torch.zeros(1, dtype=torch.int64),
        step=0,
        step_dtype=torch.float32,
        has_sampled_rows=sampled,
        softcap=None if sampled else SOFTCAP,
    )
    return logits, blocks.view(ROWS, -1, 2)


SGLANG_KERNELS = {
    "_rnn_gates": run_rnn_gates,
    "greedy Markov step": lambda: run_markov(sampled=False),
    "sampled Markov step": lambda: run_markov(sampled=True),
}


def failure(launch):
    """The messages of the compiler's error and of its causes."""
    with pytest.raises((CompilationError, MLIRCompilationError)) as raised:
        launch()
    error, messages = raised.value, []
    while error:
        messages.append(str(error))
        error = error.__cause__
    return "\n".join(messages)


@pytest.fixture(scope="module")
def stock_failures(_device):
    return {name: failure(launch) for name, launch in SGLANG_KERNELS.items()}


@pytest.fixture(scope="module", autouse=True)
def _plugin(stock_failures):
    stock = {name: vars(CodeGenerator)[name] for name in ("visit_Attribute", "visit_Name")}
    with mock.patch.multiple(CodeGenerator, **stock):  # to undo the hooks for other modules
        load_plugins()
        yield


@pytest.mark.parametrize("kernel", SGLANG_KERNELS)
def test_without_the_plugin_sglangs_kernels_get_none(stock_failures, kernel):
    assert "NoneType" in stock_failures[kernel]


@pytest.mark.parametrize("chip", CHIPS)
def test_rnn_gates(device, gate, chip):
    device.chip = chip
    new_state, latent = run_rnn_gates()
    forget, candidate, out = normal(ROWS, 3 * RANK).bfloat16().chunk(3, dim=1)
    kept = forget.sigmoid() * normal(ROWS, RANK).bfloat16()
    torch.testing.assert_close(new_state, kept + (1 - forget.sigmoid()) * candidate.tanh())
    torch.testing.assert_close(latent, out.tanh())
    gate("SGLang's _rnn_gates", *device.launched)


@pytest.mark.parametrize("chip", CHIPS)
def test_greedy_markov_step(device, gate, chip):
    device.chip = chip
    logits, blocks = run_markov(sampled=False)
    torch.testing.assert_close(logits, (normal(ROWS, VOCABULARY) / SOFTCAP).tanh() * SOFTCAP)
    best = blocks[torch.arange(ROWS), blocks[..., 0].argmax(1), 1].view(torch.int32)
    assert best.tolist() == logits.argmax(1).tolist()
    gate("SGLang's greedy Markov step", *device.launched)


def test_sampled_markov_step_gets_as_far_as_a_cast_that_ascend_lacks(device):
    message = failure(SGLANG_KERNELS["sampled Markov step"])
    assert "NoneType" not in message
    assert "cast uint32_t_to_float" in message


def spelled_kernel(x, spelling: tl.constexpr):
    at = x + tl.arange(0, 8)
    if spelling == "module":
        y = libdevice.log1p(tl.load(at))
    elif spelling == "imported":
        y = log1p(tl.load(at))
    elif spelling == "constant":
        y = LOG1P(tl.load(at))
    elif spelling == "whole path":
        y = tl.extra.libdevice.log1p(tl.load(at))
    elif spelling == "Ascend's own":
        y = ascend_libdevice.log1p(tl.load(at))
    elif spelling == "missing, imported":
        y = fast_expf(tl.load(at))
    else:
        y = libdevice.rint(tl.load(at))
    tl.store(at, y)


@pytest.fixture
def spelled(device, monkeypatch):
    """Applies one spelling to 0..7, compiled afresh."""
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")

    def launch(spelling):
        x = torch.arange(8.0)
        triton.jit(spelled_kernel)[(1,)](x, spelling)
        return x

    return launch


@pytest.mark.parametrize(
    "spelling", ["module", "imported", "constant", "whole path", "Ascend's own"]
)
def test_each_spelling_resolves_beside_missing_functions_that_are_not_used(spelled, spelling):
    torch.testing.assert_close(spelled(spelling), torch.arange(8.0).log1p())


@pytest.mark.parametrize(
    ("spelling", "name"), [("missing, imported", "fast_expf"), ("missing, module", "rint")]
)
def test_a_missing_function_is_named(spelled, spelling, name):
    assert f"Ascend has no libdevice.{name}:" in failure(lambda: spelled(spelling))


def test_the_later_name_of_the_library_comes_first(spelled, monkeypatch):
    later = ModuleType(CANN)
    later.log1p = ascend_libdevice.tanh  # so that the result tells which library served
    monkeypatch.setitem(sys.modules, CANN, later)
    torch.testing.assert_close(spelled("module"), torch.arange(8.0).tanh())


def test_a_triton_with_neither_name_is_an_error(spelled, monkeypatch):
    monkeypatch.setitem(sys.modules, ASCEND, None)
    assert "needs triton-ascend" in failure(lambda: spelled("module"))


def test_a_backend_that_maps_libdevice_itself_is_unharmed(spelled, monkeypatch):
    mapped = {libdevice.__name__: ascend_libdevice}
    backend = triton.backends.backends["ascend"].compiler
    monkeypatch.setattr(backend, "get_module_map", lambda _: mapped)
    monkeypatch.delitem(globals(), "fast_expf")  # with a map, Triton looks up unused names too
    monkeypatch.delitem(globals(), "LOG1P")
    torch.testing.assert_close(spelled("module"), torch.arange(8.0).log1p())
