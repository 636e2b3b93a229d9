"""The device that the sections run on. Nothing else in the check depends on its kind."""

import time

import numba
import numpy as np
import torch
import triton


def open_device(toy):
    """The device's type, and its description and the versions for the report."""
    device = _pretend_gpu() if toy else _describe_gpu()
    versions = {module.__name__: str(module.__version__) for module in (torch, triton, numba, np)}
    versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip}
    torch.manual_seed(0)
    return device["type"], {"device": device, "versions": versions}


def _describe_gpu():
    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU here. Without one, only --toy runs")
    gpu = torch.cuda.get_device_properties(0)
    return {
        "type": "cuda",
        "name": gpu.name,
        "memory_bytes": gpu.total_memory,
        "capability": f"{gpu.major}.{gpu.minor}",
        "multiprocessors": gpu.multi_processor_count,
    }


def _pretend_gpu():
    """Give the CPU graphs and events. A recorded graph, like a real one, refuses a wait."""
    from tests.rigs import recording

    torch.cpu.RecordedGraph, torch.cpu.graph = recording.Graph, recording.capture
    torch.cpu.Event = _WallClockEvent
    return {"type": "cpu", "name": "Triton's interpreter"}


class _WallClockEvent:
    def __init__(self, *, enable_timing):
        self._seconds = None

    def record(self):
        self._seconds = time.perf_counter()

    def synchronize(self):
        """The CPU's work is done by the time that it is recorded."""

    def elapsed_time(self, end):
        return (end._seconds - self._seconds) * 1000
