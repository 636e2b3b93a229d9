"""Choose the widths and the graphs of an SGLang server. No engine is imported, so `replay` can ask.

A step's rows are bounded, and not only its requests. So a wide width has graphs only for small
batches, and the logits and buffers do not grow with the longest draft.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from echodraft.policy.candidates import Candidate, candidates
from echodraft.policy.shape import Graph, Server, Shape, verify_widths

if TYPE_CHECKING:  # it imports numba, which a process that only reads arguments does without
    from echodraft.policy.planner import Plan, Planner

DEFAULT_WIDTH = 17
STOCK_ROWS = 48 * 12  # of stock NGRAM's steps, on any device
# An accelerator computes about this many rows in the time that it takes to read the weights.
_FREE_ROWS = 64
# Beside ragged graphs, those of one width are for trees and small batches alone.
_MAX_UNIFORM_ROWS = 256
# A tree gains about 12% on a chain, which a widest step that costs a quarter more has used up.
_MAX_TREE_COST = 0.25
_MIN_GRAPHS = 3  # for each width, on average
_TIERS = (4, 8, 16, 24, *range(32, 128, 16), *range(128, 512, 32), *range(512, 1024, 128))


@dataclass(frozen=True)
class GraphSizes:
    """Sizes ascend.

    Attributes:
        uniform: For each width that has graphs, their batch sizes.
        tiers: The rows of each ragged graph.
        slots: The most requests that one of those holds.
    """

    uniform: dict[int, list[int]] = field(default_factory=dict)
    tiers: list[int] = field(default_factory=list)
    slots: int = 0


def max_step_rows(prefill_tokens: int) -> int:
    """SGLang reserves memory for a prefill chunk, but none for a row of logits for each token.

    At a vocabulary of 152k, the logits and a sampler's two copies of this many rows take a sixth
    of that reserve.
    """
    return max(prefill_tokens // 8, STOCK_ROWS)


def step_widths(max_width: int, *, ragged: bool, trees: bool) -> tuple[int, ...]:
    """The widths that a whole batch may have."""
    if not ragged:  # a loaded server can afford no more than one draft token a request
        return tuple(sorted({2, *verify_widths(max_width)}))
    return verify_widths(max_width) if trees else (1, max_width)


def joint_widths(head_width: int, max_width: int) -> tuple[int, ...]:
    """No draft, the head's own, the widest, and one between those two if they are far apart."""
    between = round(math.sqrt(head_width * max_width)) if max_width >= 3 * head_width else 1
    return tuple(sorted({1, head_width, between, max_width}))


def plain_batch_sizes(sizes: Sequence[int]) -> list[int]:
    """Of SGLang's default sizes under speculation, those that it has without."""
    return [size for size in sizes if size in (1, 2, 4, 12, sizes[-1]) or size % 8 == 0]


def choose_graphs(
    widths: Sequence[int],
    batch_sizes: Sequence[int],
    max_rows: int,
    *,
    ragged: bool = False,
    dense: bool = False,
    default_sizes: bool = True,
    alignment: int = 1,
    padded: bool = True,
) -> GraphSizes:
    """The narrowest width gets plain decoding's graphs. The others share as many as stock has.

    Args:
        widths: Ascending, and at least two.
        batch_sizes: Those that stock NGRAM would capture.
        dense: Whether attention pads ragged rows to the full width, so that one width may win.
        default_sizes: Whether SGLang chose them, and not the user.
        alignment: What a graph's rows must be a multiple of.
        padded: Whether a batch may replay a larger graph. If not, only whole lists are of use.
    """
    narrowest, *wider = widths
    widest = widths[-1]
    plain = plain_batch_sizes(batch_sizes) if default_sizes and padded else batch_sizes
    first = _aligned(plain, narrowest, alignment, padded)
    # SGLang sizes the logits and its collectives' workspaces by its own largest graph.
    most = max(max_rows, *(size * narrowest for size in first[-1:]), 0)
    largest = _aligned([min(batch_sizes[-1], -(-most // widest))], widest, alignment, True)[0]
    few = ragged and not dense
    if few:
        most = min(most, _MAX_UNIFORM_ROWS)
    sizes = {}
    for width in wider if padded else [widest]:
        aligned = _aligned(batch_sizes, width, alignment, padded)
        sizes[width] = [size for size in aligned if size * width <= min(most, largest * widest)]
    sizes[widest] = [*(size for size in sizes[widest] if size < largest), largest]
    if padded:
        _thin(sizes, max(0 if few else len(batch_sizes), _MIN_GRAPHS * (len(wider) + few)))
    sizes = {narrowest: [size for size in first if size * narrowest <= largest * widest], **sizes}
    tiers = _tiers(min(max_rows, largest * widest)) if ragged else []
    uniform = {width: kept for width, kept in sizes.items() if kept}
    return GraphSizes(uniform, tiers, batch_sizes[-1] if ragged else 0)


def describe_server(
    shape: Shape, widths: Sequence[int], max_batch_size: int, graphs: GraphSizes, max_rows: int
) -> Server:
    return Server(
        shape,
        tuple(widths),
        max_batch_size,
        uniform_graphs=graphs.uniform,
        ragged_graphs={rows: min(rows, graphs.slots) for rows in graphs.tiers},
        # A backend may use its graphs' buffers in an eager step too.
        max_rows=graphs.tiers[-1] if graphs.tiers else max_rows,
    )


def default_server(
    shape: Shape, max_batch_size: int, max_width: int = DEFAULT_WIDTH, *, trees: bool = False
) -> Server:
    """A server with default flags on one GPU of 80 GB, whose graphs end at 256 requests."""
    largest = min(max_batch_size, 256)
    ladder = (*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8))
    batch_sizes = [*(size for size in ladder if size < largest), largest]
    if shape is Shape.FIXED:
        return Server(shape, (max_width,), max_batch_size, {max_width: batch_sizes})
    ragged, max_rows = shape >= Shape.RAGGED, max_step_rows(8192)
    widths = step_widths(max_width, ragged=ragged, trees=trees)
    graphs = choose_graphs(widths, batch_sizes, max_rows, ragged=ragged)
    return describe_server(shape, widths, max_batch_size, graphs, max_rows)


def drafts_trees(planner: "Planner", batch_size: int) -> bool:
    """On a backend that takes trees. Under load chains win, since only they can be ragged."""
    server = planner.server
    if server.shape < Shape.RAGGED:
        return True
    widest = server.uniform_step(batch_size, server.widths[-1])
    as_fast = widest.graph is Graph.UNIFORM or not server.uniform_graphs
    fits = server.max_rows is None or widest.rows <= server.max_rows
    cost = planner.token_cost(batch_size) * (server.widths[-1] - 1)
    return as_fast and fits and cost <= _MAX_TREE_COST


def largest_plan(server: Server, batch_size: int, max_draft: int) -> "Plan":
    """The step of this batch that takes the most memory."""
    return even_plan(max(candidates(server, batch_size, max_draft), key=lambda c: c.step.rows))


def even_plan(candidate: Candidate) -> "Plan":
    from echodraft.policy.planner import Plan

    step, total = candidate
    return Plan(step, total, (total + np.arange(step.batch_size)) // step.batch_size)


def _aligned(sizes: Sequence[int], width: int, alignment: int, padded: bool) -> list[int]:
    step = alignment // math.gcd(alignment, width)
    return sorted({-(-size // step) * step for size in sizes if padded or size % step == 0})


def _tiers(most: int) -> list[int]:
    return [rows for rows in (*_TIERS, *range(1024, most, 256)) if rows < most] + [most]


def _thin(sizes: dict[int, list[int]], budget: int) -> None:
    """Drop the graphs whose batches lose least by being padded to the next. The largest stay."""
    while sum(map(len, sizes.values())) > budget:
        _, width, index = min(
            (_padding(kept, index, width), width, index)
            for width, kept in sizes.items()
            for index in range(len(kept) - 1)
        )
        del sizes[width][index]


def _padding(sizes: list[int], index: int, width: int) -> float:
    """The share that dropping a graph would add to the steps of the batches that use it.

    Each doubling of the batch size counts alike.
    """
    added_rows = (sizes[index + 1] - sizes[index]) * width
    first = sizes[index - 1] + 1 if index else 1
    return sum(
        added_rows / max(batch * width, _FREE_ROWS) / batch
        for batch in range(first, sizes[index] + 1)
    )
