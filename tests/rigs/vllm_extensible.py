"""vLLM's extensible KV cache, CUDA's default, on the CPU rig.

vLLM's own warm-up, measurement and extension run. Only the driver's virtual memory and the device's
memory counters are stood in for. An address that no memory backs reads as NaN, and a write to one
fails the next commit.
"""

from itertools import accumulate

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.worker import extensible_kv_cache, gpu_worker
from vllm_cpu_rig.worker import RigWorker

WORKER = f"{__name__}.ExtensibleWorker"
_UNMAPPED = 0xFF
_FREE_BYTES = 64 << 30


class VirtualMemory:
    granularity, device = 256, torch.device("cpu")

    def __init__(self, size, device, segment_capacities, export_handle_types):
        self._bytes = torch.full((size,), _UNMAPPED, dtype=torch.uint8)
        self._segments = self._bytes.split(segment_capacities)
        self._offsets = [0, *accumulate(segment_capacities)]
        self._committed = [0] * len(segment_capacities)

    @property
    def physical_bytes(self):
        return sum(self._committed)

    def full_view(self):
        return self._bytes

    def segment_view(self, index):
        """Its storage is the committed bytes alone."""
        start = self._offsets[index]
        return torch.from_numpy(self._bytes.numpy()[start : start + self._committed[index]])

    def resize_segments_(self, sizes, zero_new):
        for segment, old, new in zip(self._segments, self._committed, sizes, strict=True):
            assert (segment[old:] == _UNMAPPED).all(), "a step wrote to unmapped memory"
            segment[old:new] = 0
            segment[new:] = _UNMAPPED
        self._committed = [*sizes]

    def release_physical(self):
        self.resize_segments_([0] * len(self._committed), zero_new=False)

    free = release_physical


class ExtensibleWorker(RigWorker):
    """`kv_cache_memory_bytes` stands for what the profile finds. The warm-up leaves half of it.

    Attributes:
        profiled_drafter_bytes: The drafter's device memory when the profile was taken.
    """

    init_free_memory = _FREE_BYTES

    def determine_available_memory(self):
        available = super().determine_available_memory()
        self.requested_memory = available // 2
        self.profiled_drafter_bytes = self.model_runner.speculator.drafter.device_bytes
        return available

    def _resolve_requested_memory(self):
        return 0

    def compile_or_warm_up_model(self):
        if not self.cache_config.enable_extensible_kv_cache:
            return super().compile_or_warm_up_model()
        return gpu_worker.Worker.compile_or_warm_up_model(self)


def install(monkeypatch, driver_lacks=None):
    """With `driver_lacks`, the workers find that they cannot use it, once the model has loaded."""

    def enable(config):
        config.cache_config.enable_extensible_kv_cache = True

    def nothing(*_):
        pass

    monkeypatch.setattr(VllmConfig, "_resolve_extensible_kv_cache", enable)
    monkeypatch.setattr(gpu_worker, "vmm_unavailable_reason", lambda handles: driver_lacks)
    monkeypatch.setattr(gpu_worker, "granule_size", lambda device: VirtualMemory.granularity)
    for name in "kernel_warmup", "freeze_gc_heap":
        monkeypatch.setattr(gpu_worker, name, nothing)
    monkeypatch.setattr(extensible_kv_cache, "ExtensibleTensor", VirtualMemory)
    monkeypatch.setattr(extensible_kv_cache, "device_memory_info", lambda _: (_FREE_BYTES,) * 2)
    monkeypatch.setattr(extensible_kv_cache.ExtensibleKVCache, "set_torch_memory_limit", nothing)
    monkeypatch.setattr(type(current_platform), "free_device_memory", lambda *_: _FREE_BYTES)
    counters = {"memory_stats": {}, "memory_reserved": 0, "current_device_index": 0}
    for name, value in (counters | {"reset_peak_memory_stats": None}).items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value: value)
