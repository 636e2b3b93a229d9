"""Copy each step's acceptance probabilities to the host asynchronously, and time the step."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from echodraft.drafting.model import PROBABILITY_ONE
from echodraft.policy.forecast import Probabilities

_Step = TypeVar("_Step")


class HostEvent:
    """On a CPU, work is done when its call returns."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return (end._time - self._time) * 1e3


def make_event(device: torch.device) -> Any:
    if device.type == "cpu":
        return HostEvent()
    if device.type == "cuda":
        return torch.Event(device, enable_timing=True, blocking=True)
    return torch.get_device_module(device).Event(enable_timing=True)


@dataclass
class StepResult(Generic[_Step]):
    """What the device adds to a step. One that did not draft has no drafting time."""

    step: _Step
    probabilities: Probabilities | None
    seconds: float | None  # since the end of the step before
    drafting_seconds: float | None


class _Buffer:
    def __init__(self, shape: tuple[int, int], device: torch.device, pin_memory: bool) -> None:
        self.probabilities = torch.zeros(
            shape, dtype=torch.int32, device="cpu", pin_memory=pin_memory
        )
        self.began, self.drafted, self.ended = (make_event(device) for _ in range(3))
        self.requests: int | None = None  # whose probabilities it holds
        self.drafting_end: Any = None  # one of the events, if its step drafted


class Readback(Generic[_Step]):
    """A pinned ring buffer. `max_in_flight` steps may be unfinished when the next is launched.

    A step is whatever the caller wants to have back with its result. Each copy to the host is
    made within `copy_context`, from the tensor that the context gives.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        max_in_flight: int,
        device: torch.device,
        pin_memory: bool,
        copy_context: Callable[[torch.Tensor], AbstractContextManager[torch.Tensor]] = nullcontext,
    ) -> None:
        self.max_in_flight = max_in_flight
        self._copy_context = copy_context
        # One more is being filled, and one holds the end of the last step that was read.
        self._ring = deque(_Buffer(shape, device, pin_memory) for _ in range(max_in_flight + 2))
        self._pending: deque[tuple[_Step, _Buffer]] = deque()
        self._last_end: Any = None
        self._drafting_end: Any = None

    def begin_drafting(self) -> None:
        """The device gets here once it has finished what is queued, and no sooner than the host."""
        self._ring[0].began.record()
        self._drafting_end = self._ring[0].ended

    def end_drafting(self) -> None:
        """Without this call, drafting lasts until the end of the step."""
        self._drafting_end = self._ring[0].drafted
        self._drafting_end.record()

    def end_step(self, step: _Step, probabilities: torch.Tensor | None) -> None:
        """`probabilities` [requests, K] are Q15, and `None` if none were made on the device."""
        buffer = self._ring[0]
        self._ring.rotate(-1)
        buffer.requests = None if probabilities is None else len(probabilities)
        if probabilities is not None:
            with self._copy_context(probabilities) as source:
                buffer.probabilities[: buffer.requests].copy_(source, non_blocking=True)
        buffer.drafting_end, self._drafting_end = self._drafting_end, None
        buffer.ended.record()
        self._pending.append((step, buffer))

    def results(self, in_flight: int) -> Iterator[StepResult[_Step]]:
        """Wait for all steps but the last `in_flight`."""
        while len(self._pending) > in_flight:
            step, buffer = self._pending.popleft()
            buffer.ended.synchronize()
            probabilities = seconds = drafting_seconds = None
            if self._last_end is not None:
                seconds = self._last_end.elapsed_time(buffer.ended) / 1e3
            if buffer.requests is not None:
                probabilities = buffer.probabilities.numpy()[: buffer.requests] / PROBABILITY_ONE
            if buffer.drafting_end is not None:
                drafting_seconds = buffer.began.elapsed_time(buffer.drafting_end) / 1e3
            self._last_end = buffer.ended
            yield StepResult(step, probabilities, seconds, drafting_seconds)

    def discard(self) -> None:
        """Drop the steps so far, once the device has finished with their buffers."""
        for _ in self.results(in_flight=0):
            pass
