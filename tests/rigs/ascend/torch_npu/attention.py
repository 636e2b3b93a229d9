"""Torch models of the vendor's attention operations, over a paged KV cache.

The operations disagree about windows. The fused ones count `pre_tokens` keys before a query's own,
and the Triton kernels for sinks count the query's own key in their window.
"""

from itertools import pairwise

import torch
from torch.nn import functional

from torch_npu.operations import operation, require

_UNLIMITED = 2**31 - 1
_NO_MASK, _CAUSAL, _BAND = 0, 3, 4  # the values of `sparse_mode`
_COMPRESSED_MASK = 2048, 2048  # a mask of this shape only goes with a mode, and says no more


def _attend(query, caches, block_table, query_lens, kv_lens, kv_heads, scale, **limits):
    """`query` is [rows, heads, size]. A request with no keys pads a graph, and gets zeros."""
    page_size, masks = caches[0].shape[1], limits.pop("masks", [None] * len(block_table))
    require(page_size % 128 == 0, "pages of 128")
    outputs, queries = [], query.split([int(length) for length in query_lens])
    requests = zip(queries, block_table.long(), map(int, kv_lens), masks, strict=True)
    for rows, pages, length, mask in requests:
        if length == 0:
            outputs.append(torch.zeros_like(rows))
            continue
        require(len(rows) <= length <= len(pages) * page_size, "the table covers the KV")
        used = pages[: -(-length // page_size)]
        key, value = (c[used].flatten(0, 1)[:length].reshape(length, kv_heads, -1) for c in caches)
        outputs.append(_attend_one(rows, key, value, scale, mask, **limits))
    return torch.cat(outputs).contiguous()


def _attend_one(query, key, value, scale, mask, before=_UNLIMITED, after=0, sinks=None):
    """The last query goes with the last key. Each sees `before` and `after` keys around its own."""
    positions = torch.arange(len(key))
    distance = positions[-len(query) :, None] - positions
    hidden = (distance > before) | (distance < -after)
    if mask is not None:
        hidden = hidden | mask[..., : len(key)].bool()
    bias = torch.zeros(hidden.shape, dtype=query.dtype).masked_fill(hidden, -torch.inf)
    if sinks is not None:  # a sink is one more key, with a fixed score and a value of zero
        key, value = (functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in (key, value))
        bias = functional.pad(bias, (0, 1)).repeat(len(sinks), 1, 1)
        bias[:, :, -1] = sinks[:, None]
    attended = functional.scaled_dot_product_attention(
        *(x.transpose(0, 1)[None] for x in (query, key, value)),
        attn_mask=bias,
        scale=scale,
        enable_gqa=True,
    )
    return attended[0].transpose(0, 1)


@operation
def flash_attention_qlens(*, query, key_cache, value_cache, block_table, out, **given):
    """Causal from the last token back, with no window."""
    rows = query.view(len(query), given["num_heads"], -1)
    lengths = given["seq_len"], given["context_lens"]
    heads = given["num_kv_heads"], given["scale_value"]
    out.copy_(_attend(rows, (key_cache, value_cache), block_table, *lengths, *heads).view_as(out))


@operation
def paged_attention(*, query, **given):
    flash_attention_qlens(query=query, seq_len=[1] * len(query), **given)


@operation
def attention_sinks_prefill(query, key, value, sinks, query_lens, block_table, kv_lens, *shape):
    scale, window, heads, kv_heads = shape
    rows = query.view(len(query), heads, -1)
    limits = {"before": _UNLIMITED if window == -1 else window - 1, "sinks": sinks}
    lengths = query_lens, kv_lens
    return _attend(rows, (key, value), block_table, *lengths, kv_heads, scale, **limits).flatten(1)


@operation
def attention_sinks(query, key, value, sinks, *rest):
    return attention_sinks_prefill(query, key, value, sinks, [1] * len(query), *rest)


@operation
def fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    num_query_heads,
    num_key_value_heads,
    input_layout,
    softmax_scale,
    block_table,
    block_size,
    actual_seq_kvlen,
    actual_seq_qlen=None,
    atten_mask=None,
    sparse_mode=_NO_MASK,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    learnable_sink=None,
):
    require(block_size == key.shape[1], "the block size is the cache's")
    if input_layout == "TND":
        query_lens = [end - start for start, end in pairwise([0, *actual_seq_qlen])]
        require(sum(query_lens) == len(query), "the last query length ends at the last row")
    else:
        require(input_layout in ("BSH", "BSND"), "only BSH, BSND and TND are modelled")
        query_lens = [query.shape[1]] * len(query)
    bands = {
        _NO_MASK: (_UNLIMITED, _UNLIMITED),
        _CAUSAL: (_UNLIMITED, 0),
        _BAND: (pre_tokens, next_tokens),
    }
    require(sparse_mode == _NO_MASK or atten_mask is not None, "a mask in this mode")
    before, after = bands[sparse_mode]
    limits = {"before": before, "after": after, "sinks": learnable_sink}
    if atten_mask is not None and atten_mask.shape[-2:] != _COMPRESSED_MASK:
        limits["masks"] = atten_mask
    rows = query.reshape(sum(query_lens), num_query_heads, -1)
    lengths, heads = (query_lens, actual_seq_kvlen), (num_key_value_heads, softmax_scale)
    attended = _attend(rows, (key, value), block_table, *lengths, *heads, **limits)
    return attended.view(query.shape), None


@operation
def fused_infer_attention_score(
    query, key, value, *, num_heads, scale, actual_seq_lengths_kv, actual_seq_lengths=None, **given
):
    """The first version has other names for its arguments, and no sinks."""
    require("learnable_sink" not in given, "no sinks")
    return fused_infer_attention_score_v2(
        query,
        key,
        value,
        num_query_heads=num_heads,
        softmax_scale=scale,
        actual_seq_qlen=actual_seq_lengths,
        actual_seq_kvlen=actual_seq_lengths_kv,
        **given,
    )


@operation
def fused_infer_attention_score_get_max_workspace(*_, **__):
    return torch.empty(0)


@operation
def fused_infer_attention_score_out(*args, workspace, out, **given):
    out[0].copy_(fused_infer_attention_score(*args, **given)[0])
