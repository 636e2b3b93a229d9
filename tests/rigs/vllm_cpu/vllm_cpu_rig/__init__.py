"""Runs vLLM's real scheduler, engine core and GPU model runner on a CPU.

Its Triton kernels run in the interpreter. Streams and events do nothing, and graphs are recorded
and replayed, so the rig counts tokens truly. Its clock prices steps, and times nothing.
"""

import gc


def platform_class():
    # vLLM has yet to import most of itself, and would spend much of that time collecting garbage.
    gc.set_threshold(100_000)
    return "vllm_cpu_rig.platform.RigPlatform"
