"""One width for the data-parallel ranks of a MoE model.

They run every step together, padded to the rows of the largest, and replay a graph of one width
only if all have that width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from vllm.distributed import get_dp_group

from echodraft.plugin.vllm.config.sizing import widest_within


class Vote(NamedTuple):
    """A rank's next step. An idle rank has no requests."""

    requests: int = 0  # that decode
    width: int = 0  # that it has planned
    widest: int = 0  # that all its requests were scheduled for
    prefills: bool = False


def agree_on_width(vote: Vote, widths: Sequence[int]) -> int | None:
    """Every rank must call this for every forward pass, as it does vLLM's own agreement."""
    group = get_dp_group()  # `Ranks.gather` pickles and takes two collectives, too slow for a step
    votes = torch.zeros(group.world_size, len(vote), dtype=torch.int32, device="cpu")
    votes[group.rank_in_group] = torch.tensor(vote, device="cpu")
    group.cpu_all_reduce_(votes)
    return common_width([Vote(*row) for row in votes.tolist()], widths)


def common_width(votes: Sequence[Vote], widths: Sequence[int]) -> int | None:
    """Each rank proposes a number of rows, and all are padded to the largest. So all use the widest
    width that fits in those rows. It is `None` where the step has no full graph to lose."""
    busy = [vote for vote in votes if vote.requests]
    if not busy or any(vote.prefills for vote in votes):
        return None
    rows = max(vote.requests * vote.width for vote in busy)
    fitting = rows // max(vote.requests for vote in busy)
    return widest_within(widths, min(fitting, *(vote.widest for vote in busy)))
