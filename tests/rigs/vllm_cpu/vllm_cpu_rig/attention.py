"""Causal attention over the paged cache, in plain torch. It reads only the device's lengths."""

from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout


class Span(NamedTuple):
    """One request of a step."""

    queries: slice
    pages: torch.Tensor
    visible: torch.Tensor  # [queries, its whole length]


class Step(NamedTuple):
    spans: list[Span]
    slots: torch.Tensor  # [tokens]: where each is cached, or -1


class RigBuilder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        batch = common_attn_metadata
        page_size = self.kv_cache_spec.block_size
        spans = []
        bounds = pairwise(batch.query_start_loc[: batch.num_reqs + 1].tolist())
        for row, (start, end) in enumerate(bounds):
            length = int(batch.seq_lens[row])
            if end > start:
                pages = batch.block_table_tensor[row, : (length - 1) // page_size + 1]
                visible = torch.ones(end - start, length, dtype=torch.bool)
                spans.append(Span(slice(start, end), pages, visible.tril(length - end + start)))
        return Step(spans, batch.slot_mapping[: batch.num_actual_tokens])


class RigAttention(AttentionImpl):
    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, alibi, window, cache_type, cap, *_, **__
    ):
        if alibi is not None or window or cap:
            raise NotImplementedError("the rig has only plain causal attention")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, cache_type

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        """`kv_cache` is [pages, KV heads, page size, 2 * head size]."""
        output.zero_()
        if attn_metadata is None:
            return output
        cache = kv_cache.transpose(1, 2)
        page_size = cache.shape[1]
        [cached] = torch.where(attn_metadata.slots >= 0)
        slots = attn_metadata.slots[cached]
        cache[slots // page_size, slots % page_size] = torch.cat((key, value), -1)[cached]
        for span in attn_metadata.spans:
            context = cache[span.pages].flatten(0, 1)[: span.visible.shape[1]]
            inputs = (query[span.queries], *context.chunk(2, -1))
            output[span.queries] = torch.nn.functional.scaled_dot_product_attention(
                *(tensor.transpose(0, 1)[None] for tensor in inputs),
                span.visible,
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output


class RigBackend(AttentionBackend):
    forward_includes_kv_cache_update = True
    supported_dtypes: ClassVar = [torch.float32]

    get_name = staticmethod(lambda: "CUSTOM")
    get_builder_cls = staticmethod(lambda: RigBuilder)
    get_impl_cls = staticmethod(lambda: RigAttention)
    supported_kv_cache_layouts = classmethod(lambda cls: (KVCacheLayout.LBHNC,))
