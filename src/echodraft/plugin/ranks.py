"""The ranks that run one model together, and what they must agree on.

Each rank holds a part of every layer. Ranks that verify different tokens add up parts of different
answers, which no engine would notice, and ranks that choose different shapes hang in a collective.
"""

import json
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from echodraft.flags import Flags, by_name
from echodraft.plugin.hooks import StartupError

_JUST_MET = timedelta(minutes=5)  # for ranks that come from one of the engine's own collectives
# Only the first rank reads the memory file, and each machine checks its own release.
_MAY_DIFFER = "ECHODRAFT_MEMORY_FILE", "ECHODRAFT_CHECK_VERSION"

_T = TypeVar("_T")
_Arguments = ParamSpec("_Arguments")


class _Group(Protocol):
    """The part of either engine's `GroupCoordinator` that is used here."""

    world_size: int
    rank_in_group: int
    ranks: list[int]

    @property
    def cpu_group(self) -> Any: ...
    def broadcast(self, tensor: torch.Tensor, /, src: int) -> Any: ...
    def broadcast_object(self, value: Any, /, src: int) -> Any: ...


class Ranks:
    """Every method is a collective: all ranks must make the same calls in the same order."""

    def __init__(self, group: _Group) -> None:
        self._group = group
        self.size, self.is_first = group.world_size, group.rank_in_group == 0

    def on_first(
        self, decide: Callable[_Arguments, _T], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _T:
        """Call `decide` on the first rank, and return its result on all."""
        return self.of_first(decide(*args, **kwargs) if self.is_first else None)  # type: ignore[return-value]

    def of_first(self, value: _T) -> _T:
        """The first rank's `value`."""
        return self._group.broadcast_object(value, src=0)

    def gather(self, value: _T) -> list[_T]:
        """Each rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value, group=self._group.cpu_group)
        return values

    def overwrite(self, tensors: Sequence[torch.Tensor]) -> None:
        """Give contiguous `tensors` the first rank's values, in one broadcast on their device.

        The host does not wait for it.
        """
        if self.size == 1:
            return
        if len(tensors) == 1:
            self._group.broadcast(tensors[0], src=0)
            return
        parts = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
        packed = self._group.broadcast(torch.cat(parts), src=0)
        if not self.is_first:
            torch.split_with_sizes_copy(packed, [len(part) for part in parts], out=parts)

    def start_overwriting(self, array: NDArray[np.float64]) -> Callable[[], object]:
        """The same for an array on the host. It is done once the function returned has returned."""
        source, group = self._group.ranks[0], self._group.cpu_group
        work = torch.distributed.broadcast(torch.from_numpy(array), source, group, async_op=True)
        assert work is not None
        return work.wait

    def require_same_flags(self, flags: Flags, patience: timedelta = _JUST_MET) -> None:
        """Raise `StartupError` unless all ranks have `flags`.

        Ranks that were launched separately, as on several machines, each read their own
        environment. They meet in the group's key-value store, because a collective would hang
        without a message if one of them does not run echodraft at all.
        """
        if self.size == 1:
            return
        mine = {name: value for name, value in by_name(flags).items() if name not in _MAY_DIFFER}
        mine["ECHODRAFT_LIVE_FLAGS"] = "set" if flags.live_flags else "unset"
        group = self._group
        store, me = group.cpu_group.get_group_store(), group.rank_in_group
        # The group may outlive an engine, so each meeting has keys of its own.
        meeting = f"echodraft/flags/{store.add(f'echodraft/meetings/{me}', 1)}"
        store.set(f"{meeting}/{me}", json.dumps(mine))
        for other in range(1, self.size) if self.is_first else [0]:
            try:
                store.wait([f"{meeting}/{other}"], patience)
            except torch.distributed.DistStoreError:
                raise StartupError(
                    f"echodraft runs on rank {group.ranks[me]}, but has not heard from rank "
                    f"{group.ranks[other]}. Install it on every machine, and give all of them the "
                    "same ECHODRAFT, ECHODRAFT_JOINT and speculative options."
                ) from None
            theirs = json.loads(store.get(f"{meeting}/{other}"))
            if differing := [name for name in mine | theirs if mine.get(name) != theirs.get(name)]:
                raise StartupError(
                    f"Ranks {group.ranks[me]} and {group.ranks[other]} were launched with "
                    f"different values of {', '.join(differing)}. Give every machine the same "
                    "echodraft flags."
                )
