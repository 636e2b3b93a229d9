"""What the kernel computes, in plain torch and float64."""

import torch
from torch.nn import functional


def activate_gates(
    a: torch.Tensor,
    b: torch.Tensor,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    lower_bound: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log of the decay and beta, from raw `a` [..., Ha, K] and `b`, in their own type."""
    rate, x = a_log.reshape(-1, 1).exp(), a + dt_bias.reshape(a.shape[-2:])
    if lower_bound is None:
        return -rate * functional.softplus(x), b.sigmoid()
    return lower_bound * (rate * x).sigmoid(), b.sigmoid()


def kda_target_verify_reference(
    *,
    A_log: torch.Tensor,  # noqa: N803 (SGLang's name)
    dt_bias: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    initial_state_source: torch.Tensor,
    initial_state_indices: torch.Tensor,
    intermediate_states_buffer: torch.Tensor,
    intermediate_state_indices: torch.Tensor,
    cache_steps: int,
    gates_are_preactivated: bool = False,
    lower_bound: float | None = None,
) -> torch.Tensor:
    """`kda_target_verify` for valid arguments. The output is float64."""
    _, tokens, heads, _ = v.shape
    a, b = a.double().reshape(tokens, *a.shape[-2:]), b.double().reshape(tokens, heads)
    if not gates_are_preactivated:
        a, b = activate_gates(a, b, A_log.double(), dt_bias.double(), lower_bound)
    q, k, v = q[0].double(), k[0].double(), v[0].double()
    q, k = (x / (x.norm(dim=-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k, a = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (q, k, a))

    out = torch.zeros_like(v)
    for request in range(tokens // cache_steps):
        slot, row = int(initial_state_indices[request]), int(intermediate_state_indices[request])
        if slot < 0:
            continue
        state = initial_state_source[slot].double()
        for step in range(cache_steps):
            t = request * cache_steps + step
            state = state * a[t, :, None].exp()
            update = b[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state = state + torch.einsum("hv,hk->hvk", update, k[t])
            out[t] = torch.einsum("hvk,hk->hv", state, q[t]) * q.shape[-1] ** -0.5
            if row >= 0:
                intermediate_states_buffer[row, step] = state
    return out[None]
