"""The sampling kernel against a reference that sorts. SGLang's own sampler is the reference in
`tests/plugin/sglang/test_draws.py`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from benchmarks.gpu_check.draws_check import SETTINGS, by_sorting, make_step
from echodraft.kernels.draws import _gumbel
from echodraft.verify import device_draws
from echodraft.verify.device_draws import NO_TOP_K, Parameters, draw_rows

slow = pytest.mark.slow


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(device_draws, "_BLOCK", 128)


@pytest.mark.parametrize(
    ("rows", "vocab_size", "spread"),
    [
        (14, 300, 0.02),  # nearly all ties
        (14, 256, 2),
        (7, 1, 1),
        *(pytest.param(140, 1100, spread, marks=slow) for spread in (0, 0.5, 2, 8)),
    ],
)
def test_one_launch_draws_what_a_sort_does(small_blocks, launches, rows, vocab_size, spread):
    step = make_step(rows, vocab_size, spread)
    assert draw_rows(*step).tolist() == by_sorting(*step)
    assert launches == [("draw_kernel", (rows,))]


@slow
def test_a_real_vocabulary():
    step = make_step(14, 151_936, 3)
    assert draw_rows(*step).tolist() == by_sorting(*step)


def test_masked_tokens_and_the_padding_between_rows_are_never_drawn(small_blocks):
    logits, *rest = make_step(14, 200, 1)
    logits[:, :190], logits[:, 195:] = -torch.inf, 99
    tokens = draw_rows(logits[:, :195], *rest).tolist()
    assert tokens == by_sorting(logits[:, :195], *rest)
    assert 2 < len(set(tokens)) <= 5


@pytest.mark.parametrize(("top_k", "top_p"), [(2, 1.0), (NO_TOP_K, 0.4)])
@pytest.mark.parametrize(("keeps_ties", "kept"), [(True, {1, 2, 4, 5}), (False, {1, 2})])
def test_tokens_that_tie_with_the_last_one(small_blocks, top_k, top_p, keeps_ties, kept):
    logits, rows = torch.tensor([[0.0, 0.5, 1, 0.25, 0.5, 0.5]]), torch.arange(24)
    parameters = Parameters(*(torch.tensor([each]) for each in (1.0, top_k, top_p, 0.0, 7)))
    tokens = draw_rows(logits.repeat(24, 1), parameters, rows * 0, rows, keeps_ties)
    assert {*tokens.tolist()} == kept


def test_the_lowest_bias_that_sglang_allows_is_no_mask(small_blocks):
    logits, *rest = make_step(len(SETTINGS), 8, 1)
    logits[:], logits[:, 5] = -torch.inf, -1e30
    assert {*draw_rows(logits, *rest).tolist()} == {5}


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_a_row_that_is_never_reached_may_hold_anything(small_blocks, value):
    logits, *rest = make_step(2 * len(SETTINGS), 40, 1)
    logits[: len(SETTINGS)] = logits[:, ::3] = value
    assert all(0 <= token < 40 for token in draw_rows(logits, *rest).tolist())


@triton.jit
def gumbel_kernel(noise, hashes, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(noise + index, _gumbel(tl.load(hashes + index).to(tl.uint32)))


def test_the_noise_is_as_exact_where_it_is_largest():
    """Among 152k tokens the highest hash is within about 30,000 of the end of the range."""
    from_the_end = np.geomspace(1, 2**32 - 2, 255).astype(np.int64)
    hashes = torch.from_numpy(2**32 - 1 - np.append(0, from_the_end))
    gumbel_kernel[(1,)](noise := torch.empty(256), hashes, 256)
    exact = -(-(hashes.double() / (2**32 - 1)).log()).clamp(min=2**-32).log()
    torch.testing.assert_close(noise.double(), exact, rtol=0, atol=4e-6)


def compile_for_gpus():
    """Print each binary that a server's calls need on the target that the command names."""
    from tests.rigs.triton_compile import TARGETS, compile_only, resources

    with compile_only(TARGETS[sys.argv[1]]) as binaries:
        # Triton would specialize on ones, on multiples of 16 and on aligned addresses.
        for rows, vocab_size, skipped in (1, 1, 0), (16, 4096, 0), (3, 1001, 1):
            logits, parameters, *places = make_step(rows + skipped, vocab_size, 1)
            parameters = type(parameters)(*(each[skipped:] for each in parameters))
            draw_rows(logits[skipped:], parameters, *(each[skipped:].int() for each in places))
    print(json.dumps([resources(kernel) for kernel in binaries.values()]))


@pytest.mark.parametrize(
    "target", ["sm_90", *(pytest.param(name, marks=slow) for name in ("sm_80", "sm_100", "gfx942"))]
)
def test_it_compiles_once_with_no_spill(target):
    script = "from tests.kernels.test_draws import compile_for_gpus; compile_for_gpus()"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", script, target], env=environment)
    assert [(each["kernel"], each["spilled"]) for each in json.loads(output)] == [
        ("draw_kernel", 0)
    ]
