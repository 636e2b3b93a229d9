"""Bring each step's draft probabilities and its duration to the host, behind the device's back."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from echodraft.drafting.model import PROBABILITY_ONE
from echodraft.plugin.vllm.forecast import Chances


class _HostEvent:
    """On a CPU, work is done when its call returns."""

    def record(self) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return (end._time - self._time) * 1e3


def make_event(device: torch.device) -> Any:
    if device.type == "cpu":
        return _HostEvent()
    return torch.Event(device, enable_timing=True, blocking=True)


class Step(NamedTuple):
    """What the host knows of a step when it launches it."""

    number: int
    request_ids: list[str]
    width: int | None  # of a step that only decodes, with that many tokens for every request


class Report(NamedTuple):
    """What the device adds. A step that did not draft has no chances and no drafting time."""

    step: Step
    chances: Chances | None
    seconds: float | None  # since the end of the step before
    drafting_seconds: float | None


@dataclass
class _Parcel:
    probabilities: torch.Tensor
    began: Any
    ended: Any


class Feed:
    """A ring of host buffers. `in_flight` steps may be unfinished when the next is launched."""

    def __init__(
        self, shape: tuple[int, int], in_flight: int, device: torch.device, pin_memory: bool
    ) -> None:
        # One more is being filled, and one holds the end of the last step that was received.
        self._ring = deque(
            _Parcel(
                torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=pin_memory),
                make_event(device),
                make_event(device),
            )
            for _ in range(in_flight + 2)
        )
        self._sent: deque[tuple[Step, _Parcel, bool]] = deque()
        self._last_end: Any = None

    def begin_drafting(self) -> None:
        self._ring[0].began.record()

    def send(self, step: Step, probabilities: torch.Tensor | None) -> None:
        """End a step. `probabilities` [requests, K] are Q15, and `None` if it did not draft."""
        parcel = self._ring[0]
        self._ring.rotate(-1)
        if probabilities is not None:
            parcel.probabilities[: len(probabilities)].copy_(probabilities, non_blocking=True)
        parcel.ended.record()
        self._sent.append((step, parcel, probabilities is not None))

    def receive(self, leave: int) -> Iterator[Report]:
        """Wait for all steps but the last `leave`.

        It never asks whether a later step happens to be done: ranks would get different answers.
        """
        while len(self._sent) > leave:
            step, parcel, drafted = self._sent.popleft()
            parcel.ended.synchronize()
            chances = seconds = drafting_seconds = None
            if self._last_end is not None:
                seconds = self._last_end.elapsed_time(parcel.ended) / 1e3
            if drafted:
                chances = parcel.probabilities.numpy()[: len(step.request_ids)] / PROBABILITY_ONE
                drafting_seconds = parcel.began.elapsed_time(parcel.ended) / 1e3
            self._last_end = parcel.ended
            yield Report(step, chances, seconds, drafting_seconds)
