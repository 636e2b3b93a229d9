"""Runs vLLM's real scheduler, engine core and GPU model runner on a CPU.

Its Triton kernels run in the interpreter. Streams and events do nothing, and graphs are recorded
and replayed, so the rig counts tokens truly. Its clock prices steps, and times nothing.
"""


def platform_class():
    return "vllm_cpu_rig.platform.RigPlatform"
