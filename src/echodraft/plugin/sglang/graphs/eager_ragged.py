"""Plan FlashAttention's eager ragged step without waiting for the device.

SGLang's backend reads the step's longest sequence back from the device, and only to size a page
table. For a step of one width it takes a bound from the host, and a bound serves as well here.
"""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.speculative.ragged_verify import build_ragged_target_verify_geometry

from echodraft.plugin.sglang.config.backends import parts_of, shipped_name


def spare_the_wait(backend: AttentionBackend) -> None:
    """For a backend that we have built. It is not subclassed, since its class is what we allow."""
    for part in parts_of(backend):
        if shipped_name(type(part)) == "FlashAttentionBackend":
            # A reference cycle would keep a released backend's buffers: SGLang freezes the heap.
            vars(part)["init_forward_metadata"] = partial(_init_metadata, weakref.ref(part))


def _init_metadata(reference: Callable[[], Any], batch: ForwardBatch) -> None:
    backend, layout = reference(), batch.ragged_verify_layout
    if layout is None:
        type(backend).init_forward_metadata(backend, batch)
        return
    # First as if every request had the full width, for the page tables.
    uniform = copy.copy(batch)
    uniform.ragged_verify_layout = None
    if layout.max_kv_len is not None:  # or else they cover the model's whole context window
        longest = layout.max_kv_len - backend.speculative_num_draft_tokens
        uniform.seq_lens_cpu = torch.as_tensor([longest], device="cpu")
    type(backend).init_forward_metadata(backend, uniform)

    metadata = backend.forward_metadata
    geometry = build_ragged_target_verify_geometry(seq_lens=batch.seq_lens, layout=layout)
    metadata.cache_seqlens_int32 = geometry.cache_seqlens_int32
    metadata.cu_seqlens_q, metadata.cu_seqlens_k = geometry.cu_seqlens_q, geometry.cu_seqlens_k
    metadata.max_seq_len_q = geometry.max_seq_len_q or metadata.max_seq_len_q
