"""The seeded sampler's hash on the pretend Ascend, whose tensors SGLang would take for a CPU's."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_cpu_rig.seeds import murmur_hash32

HookRegistry.register(
    "sglang.kernels.ops.sampling.murmur_hash.murmur_hash32",
    lambda *tensors: murmur_hash32(*tensors),
    HookType.REPLACE,
)
