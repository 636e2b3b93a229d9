"""Capture work as a device's graph, and time its replay."""

import torch

# A CPU has no graphs until `gpu_check.device` gives it recorded ones.
_GRAPHS = {"cuda": "CUDAGraph", "npu": "NPUGraph", "cpu": "RecordedGraph"}


def capture(run, device, calls=1):
    """Returns a function that replays `calls` calls of `run`, and gives the last result.

    `run` must have run before, so that nothing compiles or initialises during the capture.
    """
    module = torch.get_device_module(device)
    graph = getattr(module, _GRAPHS[device])()
    with module.graph(graph):
        for _ in range(calls):
            out = run()

    def replay():
        graph.replay()
        return out

    return replay


def milliseconds(replay, device):
    """The device's time for one replay."""
    start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
    replay()  # keeps the device busy while the timed replay is queued
    start.record()
    replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
