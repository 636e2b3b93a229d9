"""The Triton kernel. A program takes one V tile of one head of one request through its draft."""

import triton
import triton.language as tl

from echodraft.kernels.kda_verify.access import load_matrix, load_state, load_vector, store_state
from echodraft.kernels.kda_verify.gates import beta_of, gates_at, log_decay_of


@triton.jit
def _unit(x):
    # As the vendor's kernel does it. SGLang's GPU kernel adds the 1e-6 under the root.
    return x / (tl.sqrt(tl.sum(x * x, 0)) + 1e-6)


# Draft widths share a binary, so that a new one seldom waits for the compiler.
@triton.jit(do_not_specialize=["steps"])
def kda_verify_kernel(
    q, q_token, q_head, q_dim: tl.constexpr,
    k, k_token, k_head, k_dim: tl.constexpr,
    v, v_token, v_head, v_dim: tl.constexpr,
    a, a_token, a_head, a_dim: tl.constexpr,
    b, b_token, b_head,
    states, state_slot, state_head, state_v, state_k: tl.constexpr,
    snapshots, snapshot_row, snapshot_step, snapshot_head, snapshot_v, snapshot_k: tl.constexpr,
    out, slots, rows, a_log, dt_bias, lower_bound, steps,
    heads: tl.constexpr,
    q_group: tl.constexpr,
    k_group: tl.constexpr,
    a_group: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    working_block: tl.constexpr,
    gate_block: tl.constexpr,
):  # fmt: skip
    """Each tensor is followed by its strides, and a group is the value heads that share a head.

    `a_log` and `dt_bias` are `None` for preactivated gates. Raw gates are activated position by
    position, or all at once if `gate_block` is not 0.
    """
    request, head = tl.program_id(0), tl.program_id(1)
    tile_start = tl.program_id(2) * value_block
    first = request.to(tl.int64) * steps
    out_at = out + (first * heads + head) * value_size
    slot = tl.load(slots + request).to(tl.int64)

    # Branches test the indices, because on Ascend a mask would not keep a negative one in bounds.
    if slot < 0:
        tile = tile_start + tl.arange(0, value_block)
        zeros = tl.zeros([value_block], out.dtype.element_ty)
        for step in range(steps):
            tl.store(out_at + step * heads * value_size + tile, zeros, tile < value_size)
    else:
        row = tl.load(rows + request).to(tl.int64)
        keys = tl.arange(0, key_block)
        q_at = q + first * q_token + head // q_group * q_head
        k_at = k + first * k_token + head // k_group * k_head
        v_at = v + first * v_token + head * v_head
        a_at = a + first * a_token + head // a_group * a_head
        b_at = b + first * b_token + head * b_head
        state_at = states + slot * state_slot + head.to(tl.int64) * state_head
        snapshot_at = snapshots + row * snapshot_row + head.to(tl.int64) * snapshot_head

        if a_log is not None:
            rate = tl.exp(tl.load(a_log + head // a_group).to(tl.float32))
            bias = load_vector(dt_bias + head // a_group * key_size, keys, key_size, 1)
        if gate_block:
            positions = tl.arange(0, gate_block)
            raw_a = load_matrix(a_at, positions, steps, a_token, keys, key_size, a_dim)
            raw_b = tl.load(b_at + positions * b_token, positions < steps, other=0.0)
            decays = tl.exp(log_decay_of(raw_a + bias[None, :], rate, lower_bound))
            betas = beta_of(raw_b.to(tl.float32))

        # The state's rows do not mix, so a tile too large for the chip is taken in parts.
        tile_end = tl.minimum(tile_start + value_block, value_size)
        for start in range(tile_start, tile_end, working_block):
            values = start + tl.arange(0, working_block)
            state = load_state(state_at, values, value_size, state_v, keys, key_size, state_k)

            for step in range(steps):
                if gate_block:
                    decay, beta = gates_at(decays, betas, step)
                else:
                    gate = load_vector(a_at + step * a_token, keys, key_size, a_dim)
                    beta = tl.load(b_at + step * b_token).to(tl.float32)
                    if a_log is not None:
                        gate, beta = log_decay_of(gate + bias, rate, lower_bound), tl.sigmoid(beta)
                    decay = tl.exp(gate)
                query = _unit(load_vector(q_at + step * q_token, keys, key_size, q_dim))
                query *= key_size**-0.5
                key = _unit(load_vector(k_at + step * k_token, keys, key_size, k_dim))
                value = load_vector(v_at + step * v_token, values, value_size, v_dim)

                state *= decay[None, :]
                update = beta * (value - tl.sum(state * key[None, :], 1))
                state += update[:, None] * key[None, :]
                output = tl.sum(state * query[None, :], 1)

                tl.store(out_at + step * heads * value_size + values, output, values < value_size)
                if row >= 0:
                    at = snapshot_at + tl.cast(step, tl.int64) * snapshot_step
                    store_state(
                        state, at, values, value_size, snapshot_v, keys, key_size, snapshot_k
                    )
