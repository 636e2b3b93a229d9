"""Our float64 reference against `fla-core`'s, which only this environment has."""

import ast
from dataclasses import replace
from importlib import metadata

import pytest
import torch
from torch.nn import functional

from echodraft.kernels.kda_verify.reference import kda_target_verify_reference
from tests.rigs import kda


def from_fla(module, name):
    """One plain torch function. To import its package, Triton would need a real device."""
    path = metadata.distribution("fla-core").locate_file(f"fla/ops/kda/{module}.py")
    tree = ast.parse(path.read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", None) == name]
    scope = {"torch": torch, "F": functional}
    exec(compile(tree, path, "exec"), scope)
    return scope[name]


def fla_gate(g, call):
    given = g, call["A_log"], call["dt_bias"]
    if call["lower_bound"] is None:
        return from_fla("gate", "naive_kda_gate")(*given)
    return from_fla("gate", "naive_kda_lowerbound_gate")(*given, call["lower_bound"])


@pytest.mark.parametrize("steps", [3, 8, 16])
@pytest.mark.parametrize("mode", kda.MODES[:3], ids=str)
def test_the_output_and_each_snapshot_are_flas(mode, steps):
    recurrence = from_fla("naive", "naive_recurrent_kda")
    case = replace(mode, steps=steps, key_size=24, value_size=20, heads=(2, 2, 4, 4))
    call = kda.make_call(case)
    out = kda_target_verify_reference(**call).view(-1, steps, 4, 20)

    q, k, v, g, beta = (call[name][0].float().unflatten(0, (-1, steps)) for name in "qkvab")
    if case.gates != "preactivated":
        g, beta = fla_gate(g, call), beta.sigmoid()
    inputs = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1), v, g, beta
    initial = call["initial_state_source"][kda.SLOTS].mT
    for step in range(steps):
        prefix = (x[:, : step + 1] for x in inputs)
        expected, state = recurrence(*prefix, initial_state=initial, output_final_state=True)
        for request in kda.SNAPSHOTTED:
            snapshot = call["intermediate_states_buffer"][kda.ROWS[request], step]
            torch.testing.assert_close(snapshot, state[request].mT)
    expected[kda.PADDING] = 0
    torch.testing.assert_close(out.float(), expected)
