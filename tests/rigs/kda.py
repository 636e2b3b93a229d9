"""KDA verify calls and their check, for the interpreter, a GPU and Ascend's lowered code alike."""

import itertools
from dataclasses import dataclass, fields, replace
from unittest import mock

import torch

from echodraft.kernels.kda_verify import kda_target_verify
from echodraft.kernels.kda_verify.reference import activate_gates, kda_target_verify_reference

# Slot 0; padding that has a snapshot row; the last slot; a request that wants no snapshots.
SLOTS, ROWS = [0, -1, 3, 1], [3, 1, 0, -1]
PADDING, SNAPSHOTTED, UNUSED_SLOT = 1, (0, 2), 2
UNTOUCHED = 77.0
# The interpreter rounds toward zero where a device rounds to nearest, so allow a whole last place.
RELATIVE_ERROR = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


@dataclass(frozen=True)
class Case:
    """`gates` is "preactivated", "per-token" or "parallel". `heads` are those of q, k, a and v."""

    gates: str = "parallel"
    lower_bound: float | None = None
    tile: int = 64
    steps: int = 3
    key_size: int = 128
    value_size: int = 128
    heads: tuple[int, int, int, int] = (2, 2, 2, 2)
    dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.float32
    index_dtype: torch.dtype = torch.int32
    packed: bool = True
    qkv_stride: int = 1
    gate_stride: int = 1
    transposed_states: bool = False
    key_scale: float = 1.0
    gate_scale: float = 1.0

    def __str__(self):
        changed = (f.name for f in fields(self)[1:] if getattr(self, f.name) != f.default)
        return " ".join([self.gates, *(f"{name}={getattr(self, name)}" for name in changed)])

    @property
    def options(self):
        return {"precompute_raw_gates": self.gates == "parallel", "value_block_size": self.tile}


MODES = [
    Case("preactivated"),
    *(Case(*mode) for mode in itertools.product(("per-token", "parallel"), (None, -5.0))),
]
# Every variant that a model with Kimi's head size can launch.
GRID = [
    replace(mode, tile=tile, steps=steps)
    for mode, tile, steps in itertools.product(MODES, (32, 64, 128), (3, 8, 16))
]
_WIDEST = {"tile": 128, "steps": 16}
_EDGES = [
    {"key_size": 7, "value_size": 5, "gate_stride": 2},
    {"key_size": 100, "value_size": 150, "packed": False, "tile": 128, "steps": 5},
    {"key_size": 16, "value_size": 33, "heads": (1, 2, 3, 6), "tile": 32},
    {"key_size": 32, "heads": (1, 1, 1, 1), "index_dtype": torch.int64, "steps": 1},
    # Keys near the 1e-6 of the norm, and gates far beyond where exp overflows.
    {"key_scale": 1e-7, "gate_scale": 100.0, "dtype": torch.float32, **_WIDEST},
    {"state_dtype": torch.bfloat16, **_WIDEST},
    {"dtype": torch.float16, "state_dtype": torch.float16, **_WIDEST},
    {"key_size": 100, "value_size": 70, "transposed_states": True, **_WIDEST},
    {"key_size": 100, "value_size": 70, "qkv_stride": 3, "gate_stride": 2, "steps": 9},
    {"key_size": 256, **_WIDEST},
]
EDGES = [
    *(replace(MODES[mode], **edge) for edge in _EDGES for mode in (0, 2, 3)),
    Case("per-token", steps=17),
]


def make_call(case, device="cpu"):
    """The reference's arguments. Whatever the kernel must not use is NaN."""
    generator = torch.Generator().manual_seed(0)
    tokens = len(SLOTS) * case.steps
    q_heads, k_heads, a_heads, heads = case.heads

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def with_padding(values, dtype):
        values = values.to(dtype)
        values[PADDING * case.steps : (PADDING + 1) * case.steps] = torch.nan
        return values

    def spread(values, stride):
        gaps = [torch.full_like(values, torch.nan)] * (stride - 1)
        return torch.stack([*gaps, values], dim=-1)[None, ..., -1]

    def laid_out(states):
        states = states.to(case.state_dtype)
        return states.mT.contiguous().mT if case.transposed_states else states

    sizes = [q_heads * case.key_size, k_heads * case.key_size, heads * case.value_size]
    packed = normal(tokens, sum(sizes))
    packed[:, : -sizes[-1]] *= case.key_scale
    parts = spread(with_padding(packed, case.dtype), case.qkv_stride).split(sizes, dim=-1)
    q, k, v = (
        (part if case.packed else part.contiguous()).unflatten(-1, (count, -1))
        for part, count in zip(parts, (q_heads, k_heads, heads), strict=True)
    )
    # The bias keeps most of the state alive, so that an early mistake reaches the last position.
    a_log, dt_bias = normal(1, 1, a_heads, 1) / 2, normal(a_heads * case.key_size) - 3
    a, b = normal(tokens, a_heads, case.key_size), normal(tokens, heads)
    a, b, gate_dtype = a * case.gate_scale, b * case.gate_scale, case.dtype
    if case.gates == "preactivated":
        (a, b), gate_dtype = activate_gates(a, b, a_log, dt_bias, None), torch.float32
    state = (heads, case.value_size, case.key_size)
    states = normal(max(SLOTS) + 1, *state)
    states[UNUSED_SLOT] = torch.nan
    snapshots = states.new_full((max(ROWS) + 1, case.steps, *state), UNTOUCHED)
    return {
        "A_log": a_log,
        "dt_bias": dt_bias,
        "q": q,
        "k": k,
        "v": v,
        "a": spread(with_padding(a, gate_dtype), case.gate_stride),
        "b": spread(with_padding(b, gate_dtype), case.gate_stride),
        "initial_state_source": laid_out(states),
        "initial_state_indices": torch.tensor(SLOTS, dtype=case.index_dtype, device=device),
        "intermediate_states_buffer": laid_out(snapshots),
        "intermediate_state_indices": torch.tensor(ROWS, dtype=case.index_dtype, device=device),
        "cache_steps": case.steps,
        "gates_are_preactivated": case.gates == "preactivated",
        "lower_bound": case.lower_bound,
    }


def assert_close(actual, expected):
    """Float32 arithmetic, rounded once to the type of `actual`."""
    floor = 4e-6 * float(expected[expected != UNTOUCHED].abs().max())
    rtol = RELATIVE_ERROR[actual.dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=rtol, atol=floor)


def _poisoned(like, size, **options):
    return torch.empty(size, **{"dtype": like.dtype, "device": like.device} | options).fill_(99)


def check(case, device="cpu"):
    """The output and every snapshot are the float64 reference's, and nothing else has changed."""
    call, original = make_call(case, device), make_call(case, device)
    with mock.patch.object(torch.Tensor, "new_empty", _poisoned):
        out = kda_target_verify(**call, **case.options)

    snapshots = call.pop("intermediate_states_buffer")
    expected = original["intermediate_states_buffer"].double()
    expected_out = kda_target_verify_reference(
        **original | {"intermediate_states_buffer": expected}
    )
    assert out.dtype == case.dtype
    assert_close(out, expected_out)
    assert_close(snapshots, expected)

    assert not out[0].unflatten(0, (-1, case.steps))[PADDING].any()
    for row in set(range(len(snapshots))) - {ROWS[request] for request in SNAPSHOTTED}:
        assert (snapshots[row] == UNTOUCHED).all()
    for name, tensor in call.items():
        if torch.is_tensor(tensor):
            torch.testing.assert_close(tensor, original[name], rtol=0, atol=0, equal_nan=True)
