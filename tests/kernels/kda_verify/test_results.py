"""The kernel against its reference, in Triton's interpreter or on a GPU."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from echodraft.kernels.kda_verify import kda_target_verify
from tests.rigs import kda, kda_sample, recording

DEVICE = "cuda" if os.environ["TRITON_INTERPRET"] == "0" else "cpu"

# `make check-kernels` runs other cases of the grid, and each edge with parallel gates. Here the
# edges take the other two kinds of gates in turn.
QUICK = [*kda_sample.each_mode(2), *kda.EDGES[0:-1:6], *kda.EDGES[4:-1:6]]

# numpy warns where exp overflows to the infinity that a sigmoid expects.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


@pytest.mark.parametrize("case", kda_sample.all_cases(QUICK))
def test_the_output_and_every_snapshot(case):
    kda.check(case, DEVICE)


def test_a_nan_does_not_reach_earlier_positions():
    call = kda.make_call(kda.Case(), DEVICE)
    for name in "qkvab":
        call[name][0, 2] = torch.nan
    out = kda_target_verify(**call, precompute_raw_gates=True)
    assert out[0, :3].isnan().flatten(1).any(1).tolist() == [False, False, True]


@pytest.mark.parametrize("mode", kda.MODES, ids=str)
def test_one_launch_that_a_graph_can_replay_for_other_requests(mode):
    case = replace(mode, key_size=16, value_size=16)
    call, eager = kda.make_call(case, DEVICE), kda.make_call(case, DEVICE)
    call["initial_state_indices"].fill_(-1)
    with recording.capture(recording.Graph()) as graph:
        out = kda_target_verify(**call, **case.options)
    assert graph.names == ["kda_verify_kernel"]
    assert not out.any()

    call["initial_state_indices"].copy_(eager["initial_state_indices"])
    graph.replay()
    assert torch.equal(out, kda_target_verify(**eager, **case.options))
    assert torch.equal(call["intermediate_states_buffer"], eager["intermediate_states_buffer"])


def test_gates_need_no_leading_one_and_preactivated_ones_no_parameters():
    call = kda.make_call(kda.Case("preactivated"), DEVICE)
    bare = {"a": call["a"][0], "b": call["b"][0], "A_log": None, "dt_bias": None}
    assert torch.equal(kda_target_verify(**call | bare), kda_target_verify(**call))


@pytest.mark.parametrize("scalar", [np.int8, np.array, torch.tensor])
def test_options_may_be_numpy_or_torch_scalars(scalar):
    case = kda.Case(lower_bound=-5, key_size=16, value_size=16)
    call = kda.make_call(case, DEVICE) | case.options
    scalars = {name: scalar(value) for name, value in call.items() if not torch.is_tensor(value)}
    assert torch.equal(kda_target_verify(**call | scalars), kda_target_verify(**call))


def test_an_empty_batch_launches_nothing():
    call = kda.make_call(kda.Case(), DEVICE)
    with recording.capture(recording.Graph()) as graph:
        out = kda_target_verify(**call | {name: call[name][:, :0] for name in "qkvab"})
    assert (out.shape, graph.names) == ((1, 0, 2, 128), [])
