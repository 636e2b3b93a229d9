"""SGLang's helpers for speculation launch their Triton kernels, as on a GPU.

On a CPU they call `sgl_kernel`, which compiles nothing.
"""

import importlib

from sglang_cpu_rig import recurrent  # noqa: F401 (it mends the interpreter)

for name in (
    "kernels.ops.speculative.cache_locs",
    "kernels.ops.speculative.eagle",
    "kernels.ops.kvcache.cache_move",
    "srt.mem_cache.allocation",
):
    importlib.import_module(f"sglang.{name}")._is_cpu = False
importlib.import_module("sglang.kernels.ops.speculative.cache_locs")._is_cuda = True
