"""Torch models of the `sgl_kernel_npu` operations that SGLang's KDA backend reaches.

This module loads while torch does, which is too early to import Triton and so our reference.
"""

from itertools import pairwise

import torch
from torch.nn import functional

from torch_npu.operations import operation, require


@operation
def causal_conv1d(x, weight, *, conv_states, bias, query_start_loc, cache_indices, **given):
    """The output alone: the window is left as it was. A padded request's rows are NaN."""
    require(given["activation_mode"] == 1, "only SiLU is modelled")
    out, width = torch.full_like(x, torch.nan), len(weight)
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        if (slot := cache_indices[request]) == given["pad_slot_id"]:
            continue
        history = conv_states[slot, 1 - width :]
        if "has_initial_state" in given:
            history = history * given["has_initial_state"][request]
        windows = torch.cat([history, x[start:end]]).unfold(0, width, 1)
        out[start:end] = functional.silu((windows * weight.T).sum(-1) + bias)
    return out


@operation
def fused_kda_gate(gate, a_log, head_dim, *, gate_bias, lower_bound):
    from echodraft.kernels.kda_verify.reference import activate_gates

    by_head = gate.float().unflatten(-1, (-1, head_dim))
    return activate_gates(by_head, by_head, a_log, gate_bias, lower_bound)[0]


@operation
def kda_target_verify(**call):
    from echodraft.kernels.kda_verify.reference import kda_target_verify_reference

    room = call["intermediate_states_buffer"].shape[1]
    require(room == call["cache_steps"], "as many snapshots a row as positions")
    return kda_target_verify_reference(**call).to(call["v"].dtype)


@operation
def chunk_kda_fwd(q, k, v, g, beta, *, initial_state, cu_seqlens, **given):
    require(not given["use_gate_in_kernel"] and not given["output_h"], "only the plain form")
    outputs, final_states, first = [], [], torch.zeros(1, dtype=torch.int32)
    for state, (start, end) in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True):
        states = state.new_empty(1, end - start, *state.shape)
        tokens = {n: x[:, start:end] for n, x in zip("qkvab", (q, k, v, g, beta), strict=True)}
        output = kda_target_verify(
            **tokens,
            A_log=None,
            dt_bias=None,
            initial_state_source=state[None],
            initial_state_indices=first,
            intermediate_states_buffer=states,
            intermediate_state_indices=first,
            cache_steps=end - start,
            gates_are_preactivated=True,
        )
        outputs.append(output)
        final_states.append(states[0, -1])
    return torch.cat(outputs, dim=1), torch.stack(final_states), *[None] * 9
