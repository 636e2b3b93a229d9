"""The KV move on SGLang's real NPU pools.

The pools' own writers lay the data out, so the tests share no knowledge of layouts with the move.
"""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.hardware_backend.npu import dsa_cache_layer_split as layer_split
from sglang.srt.hardware_backend.npu import memory_pool_npu as npu
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.spec_utils import move_accept_tokens_to_target_kvcache

from echodraft.platforms.ascend.kv_move import UnknownLayoutError, check_layout
from echodraft.plugin.sglang.hooks import ASCEND_HOOKS, install_now

SLOTS = torch.arange(512)
BASE = {
    "size": 384,
    "page_size": 128,
    "dtype": torch.bfloat16,
    "device": "cpu",
    "enable_memory_saver": False,
}
MHA = {**BASE, "layer_num": 2, "head_num": 2, "head_dim": 64}
MLA = {**BASE, "layer_num": 2, "kv_lora_rank": 64, "qk_rope_head_dim": 32}
DSA = {**MLA, "index_head_dim": 128}
MXFP8 = {
    **MHA,
    "dtype": torch.float8_e4m3fn,
    "modelslim_cache_layout": SimpleNamespace(
        layout="gqa_mxfp8", local_kv_heads=2, key_head_dim=64, value_head_dim=64
    ),
}
MINIMAX = {
    **BASE,
    "head_num": 2,
    "head_dim": 64,
    "idx_head_dim": 32,
    "dense_layer_ids": [0],
    "sparse_layer_ids": [1, 2],
    "disable_value_sparse_layer_ids": [2],
    "start_layer": 0,
    "end_layer": 3,
}
FIA, NZ = "ASCEND_USE_FIA", "SGLANG_USE_FIA_NZ"
POOLS = {
    "MHA paged": (npu.NPUMHATokenToKVPool, MHA, None),
    "MHA FIA": (npu.NPUMHATokenToKVPool, MHA, FIA),
    "MHA with a narrower V": (npu.NPUMHATokenToKVPool, {**MHA, "v_head_dim": 32}, FIA),
    "mxfp8": (npu.NPUMHATokenToKVPool, MXFP8, None),
    "mxfp8 FIA": (npu.NPUMHATokenToKVPool, MXFP8, FIA),
    "K only": (npu.NPUMHATokenToKOnlyPool, MHA, None),
    "K only FIA": (npu.NPUMHATokenToKOnlyPool, MHA, FIA),
    "MLA split": (npu.NPUMLATokenToKVPool, MLA, None),
    "MLA NZ": (npu.NPUMLATokenToKVPool, MLA, NZ),
    "MLA combined": (npu.NPUMLATokenToKVPool, {**MLA, "use_combined_kv_buffer": True}, None),
    "DSA": (npu.NPUDSATokenToKVPool, {**DSA, "skip_topk_layers": [True, False]}, None),
    "DSA NZ": (npu.NPUDSATokenToKVPool, DSA, NZ),
    "DSA with int8 index keys": (
        npu.NPUMLATokenToKVPool,
        {**DSA, "indexer_quant_mode": npu.QUANT_MODE_TOKEN_INT8},
        None,
    ),
    "layer-split DSA": (
        layer_split.LayerSplitNPUDSATokenToKVPool,
        {**DSA, "layer_num": 4, "layer_shard_rank": 1, "layer_shard_size": 2},
        None,
    ),
    "MiniMax": (npu.NPUMiniMaxSparseKVPool, MINIMAX, None),
}


@pytest.fixture(scope="module", autouse=True)
def _hooked():
    with (
        get_context().override_server_args(device="npu"),
        get_parallel().override(attn_dcp_size=1, attn_dcp_rank=0),
    ):
        install_now(ASCEND_HOOKS)
        yield


def leaves(pool):
    parts = [part for part in vars(pool).values() if isinstance(part, KVCache)]
    return parts or [pool]


def write(pool, owners):
    """Give each slot the data of the token that `owners` names, through the pool's writers."""
    random = torch.Generator().manual_seed(0)

    def data(*shape, dtype=torch.bfloat16):
        return (
            torch.randint(1, 100, (len(SLOTS), *shape), generator=random).float()[owners].to(dtype)
        )

    if isinstance(pool, npu.NPUMLATokenToKVPool):
        first = getattr(pool, "layer_shard_start", 0)
        for layer in range(first, first + len(pool.k_buffer)):
            pool._set_kv_buffer_npu(None, layer, SLOTS, data(1, 64), data(1, 32))
        for layer in pool.indexer_layer_ids:
            keys = data(128, dtype=pool.index_k_store_dtype)
            npu.NPUMLATokenToKVPool.set_index_k_buffer(pool, layer, SLOTS, keys)
            if pool.index_k_scale_buffer is not None:
                pool.set_index_k_scale_buffer(layer, SLOTS, data(dtype=pool.index_k_scale_dtype))
        return
    for layer in range(pool.layer_num):
        keys = data(pool.head_num, pool.head_dim, dtype=pool.dtype)
        if isinstance(pool, npu.NPUMHATokenToKOnlyPool):
            pool.set_k_buffer(layer, SLOTS, keys)
            continue
        scales = data(pool.head_num, 2, dtype=torch.uint8)
        scheme = SimpleNamespace(quantize_cache=lambda k, v, scales=scales: (k, v, scales))
        values = data(pool.head_num, pool.v_head_dim, dtype=pool.dtype)
        pool.set_kv_buffer(SimpleNamespace(layer_id=layer, scheme=scheme), SLOTS, keys, values)


def contents(pool):
    """The bytes of every tensor of the pool, by name."""
    return {
        (index, name, position): tensor.contiguous().view(torch.uint8).numpy().tobytes()
        for index, leaf in enumerate(leaves(pool))
        for name, value in vars(leaf).items()
        for position, tensor in enumerate(value if isinstance(value, list) else [value])
        if torch.is_tensor(tensor) and tensor.dim() and tensor.numel()
    }


@pytest.fixture(params=POOLS)
def pool(request, monkeypatch):
    kind, arguments, switch = POOLS[request.param]
    if switch:
        monkeypatch.setenv(switch, "1")
    return kind(**arguments)


def assert_moves(pool, move, targets, sources):
    owners = SLOTS.clone()
    owners[targets] = torch.tensor(sources, dtype=torch.int64)
    for leaf in leaves(pool):
        write(leaf, owners)
    expected = contents(pool)
    for leaf in leaves(pool):
        write(leaf, SLOTS)
    move()
    assert [name for name, actual in contents(pool).items() if actual != expected[name]] == []


def accept_two_paths(pool):
    """The first request's six slots cross from one page to another that is not the next."""
    window = torch.tensor(
        [253, 254, 255, 384, 385, 386, 130, 131, 132, 133, 134, 135], dtype=torch.int32
    )
    batch = SimpleNamespace(seq_lens=torch.tensor([125, 2]), out_cache_loc=window)
    accepted = torch.tensor([[0, 2, 3, 5, -1, -1], [6, 10, -1, -1, -1, -1]], dtype=torch.int32)
    allocator = SimpleNamespace(get_kvcache=lambda: pool)
    move_accept_tokens_to_target_kvcache(batch, accepted, torch.tensor([3, 1]), allocator)


ACCEPTED = [254, 255, 384, 131], [255, 384, 386, 134]


def test_an_accepted_path_with_gaps_is_packed(pool):
    check_layout(pool)
    assert_moves(pool, lambda: accept_two_paths(pool), *ACCEPTED)


def test_a_move_that_does_nothing_fails_that(pool):
    pool.move_kv_cache = lambda *_: None
    with pytest.raises(AssertionError):
        assert_moves(pool, lambda: accept_two_paths(pool), *ACCEPTED)


@pytest.mark.parametrize(
    ("targets", "sources"),
    [([], []), ([127, 128, 129], [126, 127, 128]), ([1, 511], [511, 1])],
    ids=["empty", "overlapping upwards", "swap"],
)
def test_a_direct_move(pool, targets, sources):
    locs = torch.tensor([targets, sources], dtype=torch.int32)
    assert_moves(pool, lambda: pool.move_kv_cache(*locs), targets, sources)


def test_a_layout_that_is_not_known_is_an_error(monkeypatch):
    class NewerPool(npu.NPUMHATokenToKVPool):
        pass

    with pytest.raises(UnknownLayoutError, match="NewerPool"):
        check_layout(NewerPool(**MHA))
    compressed = {"index_kpool": 4, "index_kpool_compress": True, "max_running_requests": 2}
    with pytest.raises(UnknownLayoutError, match="compressed index keys"):
        check_layout(npu.NPUMLATokenToKVPool(**DSA, **compressed))
    monkeypatch.setenv("SGLANG_NPU_ENABLE_SPARSE_KV_OFFLOAD", "1")
    with pytest.raises(UnknownLayoutError, match="offload"):
        check_layout(npu.NPUDSATokenToKVPool(**DSA))
