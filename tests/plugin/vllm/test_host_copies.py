"""Copies to the host under confidential computing, on a stand-in that acts as vLLM documents."""

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import async_utils

from echodraft.policy.planner import Planner
from tests.rigs.vllm_worker import Event, Worker, make_config


class ConfidentialDevice:
    """A copy on vLLM's copy stream runs as late as it may. Any other blocks the host."""

    def __init__(self, monkeypatch):
        self.blocking_copies, self.destinations = 0, set()
        self._stream, self._producer, self._pending = "main", None, []
        self._copy, record, synchronize = torch.Tensor.copy_, Event.record, Event.synchronize

        def record_pending(event):
            event.pending = [*self._pending]
            record(event)

        def finish_pending(event):
            for job in event.pending:
                while job:
                    self._copy(*job.pop())
            synchronize(event)

        monkeypatch.setattr(type(current_platform), "is_confidential_compute", lambda _: True)
        monkeypatch.setattr(async_utils, "new_d2h_stream", lambda device: self)
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: self._stream)
        monkeypatch.setattr(torch.accelerator, "set_stream", self._set_stream)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *args, **kw: self._queue(*args, **kw))
        monkeypatch.setattr(Event, "record", record_pending)
        monkeypatch.setattr(Event, "synchronize", finish_pending)

    def wait_stream(self, stream):
        self._producer = stream

    def _set_stream(self, stream):
        self._stream, self._producer = stream, None

    def _queue(self, out, source, non_blocking=False):
        if self._stream is not self:
            self.blocking_copies += out.data_ptr() in self.destinations
            return self._copy(out, source, non_blocking)
        assert self._producer == "main", "the copy could run before its source is computed"
        assert (out.shape, out.dtype) == (source.shape, source.dtype), "vLLM would block"
        self._pending.append([(out, source)])
        return out


def run(monkeypatch, device=None):
    """The probabilities that reach the planner."""
    seen, record = [], Planner.record
    monkeypatch.setattr(
        Planner, "record", lambda *args: seen.append(args[2].tolist()) or record(*args)
    )
    worker = Worker(monkeypatch, make_config({"speculator_options": {"async_trim": "lagged"}}))
    if device is not None:
        ring = worker.trimmer._clock._ring
        device.destinations = {buffer.probabilities.data_ptr() for buffer in ring}
    worker.add("copy", [*range(10, 40), 10], [*range(11, 30), *range(100, 200)])
    worker.run(8)
    return seen


def test_the_planner_gets_each_steps_drafts_and_no_copy_blocks(monkeypatch):
    monkeypatch.setenv("ECHODRAFT_TOKEN_COST", "0")
    with pytest.MonkeyPatch.context() as ordinary:
        expected = run(ordinary)
    assert expected[0] != expected[-1]
    device = ConfidentialDevice(monkeypatch)
    assert run(monkeypatch, device) == expected
    assert device.blocking_copies == 0
