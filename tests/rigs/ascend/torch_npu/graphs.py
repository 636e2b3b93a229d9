"""`torch.npu.NPUGraph`: a replay repeats the captured launches, and runs no other Python.

Each launch keeps the tensors and the host values that it was captured with. As in `torch_npu`, only
`update` changes a host value, only for the fused attention operations, and only under a keyword
that the operation was given. It ignores any other keyword in silence.
"""

import copy
import threading
from contextlib import contextmanager

import torch

_UPDATABLE = "fused_infer_attention_score"
_UPDATE_SECONDS = 60
_capturing = []


class NPUGraph:
    def __init__(self):
        from tests.rigs import recording  # it imports Triton, which must wait for torch to load

        self.recording = recording.Graph()
        self.auto_dispatch_capture = False
        self._updatable = []
        self._updates = threading.Semaphore(0)

    def add(self, function, args, kwargs):
        args = [_frozen(value) for value in args]
        kwargs = {name: _frozen(value) for name, value in kwargs.items()}
        name = function.__name__
        if self.auto_dispatch_capture and name.startswith(_UPDATABLE) and "workspace" not in name:
            self._updatable.append(kwargs)
        return self.recording.add(name, lambda: function(*args, **kwargs))

    def update(self, cpu_update_input):
        """Takes a dictionary for each fused attention in the graph, or one for them all."""
        if not self.auto_dispatch_capture:
            raise RuntimeError("only a graph with auto_dispatch_capture can be updated")
        if len(cpu_update_input) == 1:
            cpu_update_input = cpu_update_input * len(self._updatable)
        for kwargs, changes in zip(self._updatable, cpu_update_input, strict=True):
            kwargs.update({name: _frozen(changes[name]) for name in changes.keys() & kwargs.keys()})
        self._updates.release()

    def replay(self):
        # On the device each fused attention waits for an update, which another thread may send.
        if self._updatable and not self._updates.acquire(timeout=_UPDATE_SECONDS):
            raise RuntimeError("the replay would hang, since no update came for its attention")
        with torch.inference_mode():
            self.recording.replay()


def _frozen(value):
    return value if torch.is_tensor(value) else copy.copy(value)


@contextmanager
def graph(npu_graph, pool=None, stream=None, auto_dispatch_capture=False):
    from tests.rigs import recording

    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    _capturing.append(npu_graph)
    try:
        with recording.capture(npu_graph.recording):
            yield
    finally:
        _capturing.pop()


def is_current_stream_capturing():
    return bool(_capturing)


def launch(function, *args, **kwargs):
    """Run the model of a vendor's operation. A graph that is being captured records it whole."""
    return _capturing[-1].add(function, args, kwargs) if _capturing else function(*args, **kwargs)
