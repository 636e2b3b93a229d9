"""Torch models of the `sgl_kernel_npu` operations that a dense model reaches, but attention.

Each refuses what the vendor's source of August 2026, or its users' reports, show that it cannot do.
"""

import functools
import json
import os
from types import SimpleNamespace

import torch
from torch.nn import functional

from torch_npu import graphs

OPERATIONS = {}
MAX_SLOTS_A_REQUEST = 16


def operation(function):
    @functools.wraps(function)
    def launch(*args, **kwargs):
        return graphs.launch(function, *args, **kwargs)

    OPERATIONS[function.__name__] = launch
    return function


def require(condition, limit):
    if not condition:
        raise RuntimeError(f"beyond the vendor kernel's limits: {limit}")


@functools.cache
def _compile(kernel, **constants):
    """Log, as the rig's `recorder` does, that a Triton kernel has met new constants."""
    os.write(1, f"\nRIG compile {json.dumps({'kernel': kernel, **constants})}\n".encode())


@operation
def get_hardware():
    return SimpleNamespace(arch_id=2201)


@operation
def rms_norm(x, weight, eps):
    return functional.rms_norm(x, weight.shape, weight, eps), None


@operation
def add_rms_norm(x, residual, weight, eps):
    return *rms_norm(x + residual, weight, eps), x + residual


@operation
def swiglu(x):
    half = x.shape[-1] // 2
    return functional.silu(x[..., :half]) * x[..., half:]


def _rotate(x, cos, sin, head_size):
    heads, cos, sin = x.reshape(len(x), -1, 2, head_size // 2).float(), cos.float(), sin.float()
    turned = torch.complex(heads[:, :, 0], heads[:, :, 1]) * torch.complex(cos, sin)[:, None]
    return torch.stack([turned.real, turned.imag], dim=2).reshape(x.shape).to(x.dtype)


@operation
def mrope(positions, query, key, cos_sin_cache, head_size, **_):
    require(cos_sin_cache.shape[-1] == head_size, "only a rotation of the whole head is modelled")
    cos, sin = cos_sin_cache[positions].chunk(2, dim=-1)
    return _rotate(query, cos, sin, head_size), _rotate(key, cos, sin, head_size)


@operation
def split_qkv_rmsnorm_rope(qkv, sin, cos, q_size, kv_size, head_size, **options):
    require(options.get("q_bias") is options.get("k_bias") is None, "no bias is modelled")
    query, key, value = qkv.split([q_size, kv_size, kv_size], dim=-1)
    if options.get("q_weight") is not None:
        query, key = (
            rms_norm(x.unflatten(1, (-1, head_size)), options[weight], options["eps"])[0].flatten(1)
            for x, weight in ((query, "q_weight"), (key, "k_weight"))
        )
    cos, sin = (table.reshape(len(qkv), -1)[:, : head_size // 2] for table in (cos, sin))
    return _rotate(query, cos, sin, head_size), _rotate(key, cos, sin, head_size), value


@operation
def scatter_nd_update_(target, indices, updates, impl=None):
    require(indices.shape[1:] == (1,) and updates.dtype == target.dtype, "rows of the same type")
    target.index_copy_(0, indices[:, 0].long(), updates)


@operation
def reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    require(slot_indices.dtype == torch.int32, "slots are int32")
    for rows, cache in (key, key_cache), (value, value_cache):
        slots = cache.view(-1, *cache.shape[2:])
        scatter_nd_update_(slots, slot_indices[:, None], rows.reshape(-1, *slots.shape[1:]))


@operation
def alloc_extend_indices(prefix_lens, seq_lens, last_loc, free_pages, page_size, out, *_, **__):
    pages, slots = iter(free_pages.tolist()), []
    for start, end, slot in zip(
        prefix_lens.tolist(), seq_lens.tolist(), last_loc.tolist(), strict=True
    ):
        for position in range(start, end):
            slot = slot + 1 if position % page_size else next(pages) * page_size
            slots.append(slot)
    out[: len(slots)] = torch.tensor(slots)


@operation
def cache_loc_update(rows, req_to_token, starts, ends, out):
    require((ends - starts).max() <= MAX_SLOTS_A_REQUEST, "16 slots a request")
    require(req_to_token.dtype == out.dtype == torch.int32, "slots are int32")
    require(starts.dtype == ends.dtype == torch.int64, "offsets are int64")
    # It loads and stores that many entries of `out` for each request, and loads as many slots.
    require(len(out) >= len(rows) * MAX_SLOTS_A_REQUEST, "an output of 16 entries a request")
    last = rows * req_to_token.shape[1] + starts + MAX_SLOTS_A_REQUEST
    require(last.max() <= req_to_token.numel(), "16 slots after each start")
    spans = zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True)
    slots = torch.cat([req_to_token[row, start:end] for row, start, end in spans])
    out[: len(slots)] = slots


@operation
def build_tree(parents, order, seq_lens, mask, positions, index, first_child, next_sibling, *shape):
    """For chains. The verify attention reads no mask."""
    topk, steps, width, _mask_mode = shape
    require((topk, width) == (1, steps + 1), "only chains are modelled")
    require(parents.dtype == order.dtype == seq_lens.dtype == torch.int64, "indices are int64")
    require(order.shape == (len(seq_lens), steps), "an entry for each draft token")
    require(len(mask) >= width * (seq_lens + width).sum(), "it writes a mask over the context")
    nodes = torch.arange(width)
    positions.copy_((seq_lens[:, None] + nodes).view(-1))
    index.copy_(torch.arange(index.numel()).view_as(index))
    first_child[:, :-1], first_child[:, -1] = nodes[1:], -1
    next_sibling.fill_(-1)


@operation
def verify_tree_greedy(
    *, predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_links
):
    """The vendor's kernel ignores the links, and reads each row as a chain."""
    require(accept_index.shape == candidates.shape, "a path is as wide as a row")
    _compile("verify_tree_greedy", width=candidates.shape[1])
    matches = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(dim=1).sum(dim=1)
    on_path = torch.arange(candidates.shape[1]) <= matches[:, None]
    accept_token_num.copy_(matches)
    accept_index[on_path] = retrive_index[on_path].to(accept_index.dtype)
    predicts[retrive_index[on_path]] = target_predict[on_path].to(predicts.dtype)
