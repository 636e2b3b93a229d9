"""Ordinary memory for the host's copy of routed experts, which SGLang would register with CUDA."""

import torch
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)
