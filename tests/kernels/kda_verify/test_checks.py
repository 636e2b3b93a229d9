"""A call that cannot be served is refused by name, before anything is launched."""

import re

import pytest
import torch

from echodraft.kernels.kda_verify import kda_target_verify
from tests.rigs import kda, recording

CASE = kda.Case(key_size=8, value_size=4, heads=(2, 2, 2, 4))
PREACTIVATED = {"gates_are_preactivated": True}
STATES, SNAPSHOTS = "initial_state_source", "intermediate_states_buffer"
SLOTS, ROWS = "initial_state_indices", "intermediate_state_indices"
WIDE = torch.zeros(1, 12, 2, 257)

REFUSALS = {
    "applied twice": {"lower_bound": -5.0, **PREACTIVATED},
    "negative and finite, got 5.0": {"lower_bound": 5.0},
    "negative and finite, got nan": {"lower_bound": torch.nan},
    "negative and finite, got '-5'": {"lower_bound": "-5"},
    "a must be a tensor, got NoneType": {"a": None},
    "A_log must be a tensor, got float": {"A_log": 0.5},
    f"{SLOTS} must be a tensor, got list": {SLOTS: kda.SLOTS},
    "needs raw gates": {"precompute_raw_gates": True, **PREACTIVATED},
    "at most 16 positions": {"precompute_raw_gates": True, "cache_steps": 17},
    "32, 64 or 128, got 16": {"value_block_size": 16},
    "32, 64 or 128, got 64.0": {"value_block_size": 64.0},
    "positive integer, got 0": {"cache_steps": 0},
    "12 tokens are not whole drafts": {"cache_steps": 5},
    f"{SNAPSHOTS} must have shape [rows, 2, 4, 4, 8]": {"cache_steps": 2},
    "q must have shape [1, tokens, Hq, K], got [12, 2, 8]": {"q": torch.zeros(12, 2, 8)},
    "k must have shape [1, 12, Hk, 8]": {"k": torch.zeros(1, 12, 2, 9)},
    "v must have shape [1, 12, Hv, V]": {"v": torch.zeros(1, 9, 4, 4)},
    "a must have shape [12, Ha, 8]": {"a": torch.zeros(2, 12, 2, 8)},
    "b must have shape [12, 4]": {"b": torch.zeros(12, 2)},
    "3 heads of q do not divide the 4": {"q": torch.zeros(1, 12, 3, 8)},
    "K must be from 1 to 256": dict.fromkeys("qka", WIDE),
    "got torch.float64": {"v": torch.zeros(1, 12, 4, 4, dtype=torch.float64)},
    "b is on meta": {"b": torch.zeros(12, 4, device="meta")},
    "raw gates need A_log": {"A_log": None},
    "dt_bias must have shape [16]": {"dt_bias": torch.zeros(8)},
    f"{STATES} must have shape [slots, 4, 4, 8]": {STATES: torch.zeros(4, 4, 8, 4)},
    f"{STATES} must be contiguous along K or V": {STATES: torch.zeros(4, 4, 4, 16)[..., ::2]},
    f"{SNAPSHOTS} must have shape [rows, 3, 4, 4, 8]": {SNAPSHOTS: torch.zeros(4, 4, 4, 8)},
    f"{SLOTS} must be torch.int32 or torch.int64": {SLOTS: torch.zeros(4)},
    f"{ROWS} has 3 entries for 4 requests": {ROWS: torch.arange(3)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal(message):
    call = kda.make_call(CASE) | REFUSALS[message]
    with (
        recording.capture(recording.Graph()) as graph,
        pytest.raises(ValueError, match=re.escape(message)),
    ):
        kda_target_verify(**call)
    assert not graph.names
