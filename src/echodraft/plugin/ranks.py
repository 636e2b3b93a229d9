"""Make the ranks of one model agree on the flags and on the drafts.

Each rank holds a part of every layer, so ranks that verify different tokens add up parts of
different answers. No engine would notice.
"""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch

from echodraft.flags import Flags, by_name
from echodraft.plugin.hooks import StartupError

_JUST_MET = timedelta(minutes=5)  # for ranks that come from one of the engine's own collectives
# Only the first rank reads the memory file, and each machine checks its own release.
_MAY_DIFFER = "ECHODRAFT_MEMORY_FILE", "ECHODRAFT_CHECK_VERSION"


def require_same_flags(flags: Flags, group: Any, patience: timedelta = _JUST_MET) -> None:
    """Raise `StartupError` unless all ranks of either engine's `GroupCoordinator` have `flags`.

    Ranks that were launched separately, as on several machines, each read their own environment.
    They meet in the group's key-value store, because a collective would hang without a message if
    one of them does not run echodraft at all.
    """
    if group.world_size == 1:
        return
    mine = {name: value for name, value in by_name(flags).items() if name not in _MAY_DIFFER}
    mine["ECHODRAFT_LIVE_FLAGS"] = "set" if flags.live_flags else "unset"
    store, me = group.cpu_group.get_group_store(), group.rank_in_group
    # The group may outlive an engine, so each meeting has keys of its own.
    meeting = f"echodraft/flags/{store.add(f'echodraft/meetings/{me}', 1)}"
    store.set(f"{meeting}/{me}", json.dumps(mine))
    for other in range(1, group.world_size) if me == 0 else [0]:
        try:
            store.wait([f"{meeting}/{other}"], patience)
        except torch.distributed.DistStoreError:
            raise StartupError(
                f"echodraft runs on rank {group.ranks[me]}, but has not heard from rank "
                f"{group.ranks[other]}. Install it on every machine, and give all of them the same "
                "ECHODRAFT, ECHODRAFT_JOINT and speculative options."
            ) from None
        theirs = json.loads(store.get(f"{meeting}/{other}"))
        if differing := [name for name in mine | theirs if mine.get(name) != theirs.get(name)]:
            raise StartupError(
                f"Ranks {group.ranks[me]} and {group.ranks[other]} were launched with different "
                f"values of {', '.join(differing)}. Give every machine the same echodraft flags."
            )


def take_from_first_rank(tensors: Iterable[torch.Tensor], group: Any) -> None:
    """Overwrite contiguous `tensors` with the first rank's, in one broadcast on their device.

    The host does not wait for it.
    """
    if group.world_size == 1:
        return
    parts = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    packed = group.broadcast(torch.cat(parts), src=0)
    if group.rank_in_group:
        torch.split_with_sizes_copy(packed, [len(part) for part in parts], out=parts)
