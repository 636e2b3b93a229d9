"""Time the engine's decode steps, and give every rank the first rank's timings."""

import time
from typing import Any

from echodraft.drafting.cost import Timing
from echodraft.drafting.width import WidthPolicy

_STEPS_PER_BROADCAST = 8


class StepTimer:
    """Times a step from the moment that its input is on the host to the next such moment.

    The host has just waited for the previous step's tokens then, so this adds no wait for the
    device, and it counts the scheduler's own work too.
    """

    def __init__(self, policy: WidthPolicy, group: Any) -> None:
        self._policy = policy
        self._group = group
        self._steps = 0
        self._began = 0.0
        self._running: tuple[int, int, float | None] | None = None
        self._finished: list[tuple[Timing, float | None]] = []

    def begin_step(self, continues: bool) -> None:
        """`continues` is false if the engine may have been idle since the last step."""
        now = time.perf_counter()
        if self._running and continues:
            batch_size, width, drafting = self._running
            self._finished.append(
                (Timing(self._steps, batch_size, width, now - self._began), drafting)
            )
        self._began = now
        self._steps += 1
        # Ranks must choose the same width, so they all go by one rank's clock.
        if self._group.world_size == 1 or self._steps % _STEPS_PER_BROADCAST == 0:
            for timing, drafting in self._group.broadcast_object(self._finished, src=0):
                self._policy.observe(timing, drafting)
            self._finished = []

    def launch(self, batch_size: int, width: int, drafted: bool) -> None:
        """Say what the step that has begun turned out to be."""
        drafting = time.perf_counter() - self._began if drafted else None
        self._running = (batch_size, width, drafting)

    def interrupt(self) -> None:
        """Other work, such as a prefill, came after the last step, whose end is thus unknown."""
        self._running = None
