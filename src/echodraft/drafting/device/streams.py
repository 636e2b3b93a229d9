"""The order of the drafter's work on a device, and the graphs that replay it."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Work = Callable[[], None]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection may unload a Triton kernel or free a graph, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Streams:
    """The caller's stream, and a side stream for work that the caller need not wait for.

    Each use begins with `join` and ends with `fork`, so the drafter's work stays in order even if
    the caller changes streams. A device with no streams, such as a CPU, does all work at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = api = torch.get_device_module(device)
        self.has_graphs = hasattr(api, "CUDAGraph")
        self._side: Any = None
        if hasattr(api, "set_stream"):
            self._side, self._forked, self._done = api.Stream(device), api.Event(), api.Event()

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        """Keep the allocator from reusing these tensors while the side stream still works."""
        for tensor in tensors:
            if self._side is not None and not tensor.is_cpu:
                tensor.record_stream(self._side)

    def join(self) -> Any:
        """Make the current stream wait for all work so far, and return it. The host goes on."""
        if self._side is None:
            return None
        stream = self._api.current_stream(self._device)
        self._done.wait(stream)
        return stream

    def fork(self, stream: Any, work: Work | None = None) -> None:
        """Launch `work` on the side stream, behind all that `stream`, the current one, holds."""
        if self._side is None:
            if work is not None:
                work()
        elif work is None:
            self._done.record(stream)
        else:
            self._forked.record(stream)
            self._forked.wait(self._side)
            self._api.set_stream(self._side)
            try:
                work()
            finally:
                self._done.record(self._side)
                self._api.set_stream(stream)

    def capture(self, work: Work) -> Work:
        """Returns a function that replays the launches of `work`, which must allocate nothing."""
        graph = self._api.CUDAGraph()
        # An engine has other threads, whose calls to the driver must not spoil the capture.
        with (
            _collector_paused(),
            self._api.graph(graph, stream=self._side, capture_error_mode="thread_local"),
        ):
            work()
        replay: Work = graph.replay
        return replay
