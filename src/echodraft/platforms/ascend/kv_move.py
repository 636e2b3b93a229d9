"""`move_kv_cache` for SGLang's NPU pools.

Their buffers are [layers, pages, page size, ...], not the [slots, ...] that SGLang's own move
assumes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_NZ_TILE_BYTES = 32


class UnknownLayoutError(ValueError):
    """A pool's KV cannot be moved slot by slot."""


class _Buffer(NamedTuple):
    tensor: torch.Tensor | None  # [layers, pages, page size, ...]
    # In the NZ format a page holds the first 32 bytes of every slot, then the next 32, and so on.
    nz: bool = False


def move_kv_cache(
    _original: object, pool: Any, tgt_loc: torch.Tensor, src_loc: torch.Tensor
) -> None:
    """Copy each slot of `src_loc` to that of `tgt_loc`, in every layer. The two may overlap."""
    if tgt_loc.numel() == 0:
        return
    slots = torch.stack([tgt_loc.reshape(-1), src_loc.reshape(-1)]).long()
    for tensor, nz in _buffers(pool):
        if tensor is None or tensor.numel() == 0:
            continue
        layers, pages, page_size = tensor.shape[:3]
        # Bytes, because the device cannot index every type that a cache is stored in.
        rows = tensor.view(layers * pages * page_size, -1).view(torch.uint8)
        tiles = rows.shape[1] // _NZ_TILE_BYTES if nz else 1
        rows = rows.view(len(rows) * tiles, -1)
        layer = torch.arange(layers, device=slots.device)[:, None, None]
        tile = torch.arange(tiles, device=slots.device)[:, None]
        page, offset = slots[:, None, None] // page_size, slots[:, None, None] % page_size
        targets, sources = (((layer * pages + page) * tiles + tile) * page_size + offset).flatten(1)
        rows.index_copy_(0, targets, rows.index_select(0, sources))


def check_layout(pool: Any) -> None:
    """Raise `UnknownLayoutError` unless all that `pool` stores for a token can be moved."""
    # These two pass the move on to the pools that they hold.
    parts = {"SWAKVPool": ("full_kv_pool", "swa_kv_pool"), "HybridLinearKVPool": ("full_kv_pool",)}
    for name in parts.get(type(pool).__name__, ()):
        check_layout(getattr(pool, name))
    if type(pool).__name__ not in parts:
        list(_buffers(pool))


def _buffers(pool: Any) -> Iterator[_Buffer]:
    # By exact name: a subclass may store more, and some of these modules load only on an NPU.
    match type(pool).__name__:
        case "NPUMHATokenToKVPool":
            yield from (_Buffer(pool.k_buffer_tensor), _Buffer(pool.v_buffer_tensor))
            if pool.is_modelslim_mxfp8:  # V's scales are constants of the layer, not of a token
                yield _Buffer(pool._hicache_k_scale_buffer)
        case "NPUMHATokenToKOnlyPool":
            yield _Buffer(pool.k_buffer_tensor)
        case "NPUMiniMaxSparseKVPool":
            for part in (pool.main_pool, pool.index_kv_pool, pool.index_k_pool):
                if part is not None:
                    yield from _buffers(part)
        case "NPUMLATokenToKVPool" | "NPUDSATokenToKVPool":
            yield from _mla_buffers(pool, combined=pool.use_combined_kv_buffer)
        case "LayerSplitNPUMLATokenToKVPool" | "LayerSplitNPUDSATokenToKVPool":
            yield from _mla_buffers(pool, combined=False)
        case name:
            raise UnknownLayoutError(f"the layout of {name} is not known")


def _mla_buffers(pool: Any, *, combined: bool) -> Iterator[_Buffer]:
    if pool.enable_sparsity_driven_kv_offload:
        raise UnknownLayoutError("with sparse KV offload, the KV is not in the pool")
    if pool.index_kpool > 1:
        raise UnknownLayoutError("compressed index keys belong to no single token")
    if pool.dcp_size > 1:
        raise UnknownLayoutError("with decode context parallelism, slots lie on different ranks")
    if combined:
        yield _Buffer(pool.kv_buffer)
    else:
        nz = pool.use_fia_nz and not pool.dsa_kv_cache_store_c8
        yield from (_Buffer(pool.k_buffer, nz), _Buffer(pool.v_buffer, nz))
    yield from (_Buffer(pool.index_k_buffer), _Buffer(pool.index_k_scale_buffer))
