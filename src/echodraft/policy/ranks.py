"""Keep tensor-parallel ranks on one shape, without which they would hang in a collective."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from echodraft.policy.costs import Timing
from echodraft.policy.planner import Planner

_STEPS_PER_BROADCAST = 8

_T = TypeVar("_T")


class Group(Protocol):
    """The part of either engine's `GroupCoordinator` that is needed here."""

    world_size: int
    rank_in_group: int

    def broadcast_object(self, obj: Any, src: int) -> Any: ...


def on_first_rank(group: Group, decide: Callable[..., _T], *arguments: Any) -> _T:
    """Call `decide` on the first rank, and return its result on all."""
    decision = decide(*arguments) if group.rank_in_group == 0 else None
    return group.broadcast_object(decision, src=0)


class SharedTimings:
    """Gives every rank's planner the first rank's timings, so that they all plan alike.

    This is for an engine whose device idles while the host plans. One whose host runs ahead of the
    device can afford to plan `on_first_rank`, with a broadcast in every step.
    """

    def __init__(self, planner: Planner, group: Group) -> None:
        self._planner = planner
        self._group = group
        self._unshared: list[Timing] = []

    def add(self, timing: Timing) -> None:
        self._unshared.append(timing)

    def share(self, step: int) -> None:
        """All ranks must call this in every step. Only every few steps does it broadcast."""
        if self._group.world_size == 1 or step % _STEPS_PER_BROADCAST == 0:
            for timing in on_first_rank(self._group, lambda: self._unshared):
                self._planner.observe(timing)
            self._unshared = []
