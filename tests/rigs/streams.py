"""Streams, events and graphs for a CPU, which keep CUDA's promises and no others.

A launch waits in its stream until something needs it done: a torch operation on that stream, or an
event that another stream waits for. A graph runs nothing as it is captured, and keeps its launches'
numbers and addresses, but not their tensors alive: those must be there when it is replayed.
"""

import contextlib
import gc
from collections import deque
from functools import partial
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.jit import KernelInterface


def _leaves(values):
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple) else [value]


def _mapped(function, value):
    if not isinstance(value, tuple):
        return function(value)
    return getattr(value, "_make", tuple)(_mapped(function, each) for each in value)


class _Address:
    def __init__(self, tensor):
        self._storage, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        assert storage is not None, "a graph was replayed on memory that has been freed"
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class Stream:
    def __init__(self, hurries=False):
        self.hurries, self.queue, self.done = hurries, deque(), 0

    def add(self, work):
        self.queue.append(work)
        if self.hurries:
            self.synchronize()

    def run_to(self, count):
        while self.done < count:
            with _disable_current_modes():
                self.queue.popleft()()
            self.done += 1

    def synchronize(self):
        self.run_to(self.done + len(self.queue))


class Event:
    _reach = None

    def record(self, stream):
        self._reach = partial(stream.run_to, stream.done + len(stream.queue))

    def wait(self, stream):
        if self._reach:
            stream.add(self._reach)


class _Graph:
    def __init__(self, device):
        self._device, self.launches = device, []

    def replay(self):
        self._device.calls.append("replay")
        with _disable_current_modes():
            launches = [bind() for bind in self.launches]
        for launch in launches:
            self._device.stream.add(launch)


class Device(TorchDispatchMode):
    """Under `installed`, the CPU has streams, and with `graphs` also graphs.

    The streams that the code under test makes run as late as they may, or with `hurries` as early.

    Attributes:
        calls: What the host has asked for: each kernel's name, "replay" and "capture".
        compiled: Each kernel that has been launched, with the types of its tensors.
    """

    def __init__(self, graphs=True, hurries=False):
        super().__init__()
        self._has_graphs, self._hurries, self._capturing = graphs, hurries, None
        self.stream, self.made_streams, self.calls, self.compiled = Stream(), [], [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            assert not self._capturing, f"{operation} ran in a capture"
            self.calls.append(str(operation))
            self.stream.synchronize()
        return operation(*args, **kwargs or {})

    def _make_stream(self, device):
        self.made_streams.append(Stream(self._hurries))
        return self.made_streams[-1]

    @contextlib.contextmanager
    def _capture(self, graph, stream, capture_error_mode):
        assert stream in self.made_streams, "the default stream cannot be captured"
        assert not gc.isenabled(), "a collection may unload a kernel, which spoils the capture"
        self.calls.append("capture")
        self._capturing = graph
        try:
            yield
        finally:
            self._capturing = None

    def _launch(self, kernel, grid, *args, **kwargs):
        name = kernel.fn.__name__
        binary = name, *(each.dtype for each in _leaves(args) if torch.is_tensor(each))
        run = partial(kernel.run, grid=grid, warmup=False, **kwargs)
        if not self._capturing:
            self.calls.append(name)
            self.compiled.add(binary)
            self.stream.add(partial(run, *args))
            return
        assert binary in self.compiled, f"{name} was compiled in a capture"
        baked = _mapped(lambda each: _Address(each) if torch.is_tensor(each) else each, args)
        revive = partial(_mapped, lambda each: each.tensor() if type(each) is _Address else each)
        self._capturing.launches.append(lambda: partial(run, *revive(baked)))

    @contextlib.contextmanager
    def installed(self):
        api = {
            "Stream": self._make_stream,
            "Event": Event,
            "current_stream": lambda device: self.stream,
            "set_stream": partial(setattr, self, "stream"),
        }
        if self._has_graphs:
            api |= {"CUDAGraph": partial(_Graph, self), "graph": self._capture}

        def with_grid(kernel, grid):
            return partial(self._launch, kernel, grid)

        with (
            mock.patch.multiple(torch.cpu, create=True, **api),
            mock.patch.object(KernelInterface, "__getitem__", with_grid),
            self,
        ):
            yield self
