"""Choose the batch sizes to capture at each narrower width, within the widest's own count."""

import math
from collections.abc import Sequence

# An accelerator computes about this many rows in the time that it takes to read the weights.
_FREE_ROWS = 64


def narrow_batch_sizes(
    widths: Sequence[int], stock_sizes: Sequence[int], *, alignment: int = 1, padded: bool = True
) -> dict[int, list[int]]:
    """The ascending batch sizes of each width but the last. A width that gets none is left out.

    Together they are no more graphs than `stock_sizes`, and none has more rows than the largest of
    those. Each list covers the largest stock batch, so a narrow step never runs eagerly where a
    wide one would replay a graph.

    Args:
        widths: Ascending. The engine has captured the last at `stock_sizes`.
        alignment: What a graph's rows must be a multiple of.
        padded: Whether a batch may replay a larger graph. If not, only whole lists are of use.
    """
    *narrow, widest = widths
    sizes = {}
    for width in narrow:
        step = alignment // math.gcd(alignment, width)
        aligned = sorted({-(-size // step) * step for size in stock_sizes})
        fits = aligned[-1] * width <= max(stock_sizes) * widest
        if fits and (padded or aligned == sorted(stock_sizes)):
            sizes[width] = aligned
    # The narrowest width is what keeps a loaded server as fast as plain decoding, so it goes last.
    sizes = dict(list(sizes.items())[: len(stock_sizes) if padded else 1])
    while sum(map(len, sizes.values())) > len(stock_sizes):
        # A lone request's graph goes only when no other can, and then the widest one first.
        *_, width, index = min(
            (index == 0, -width if index == 0 else _padding(kept, index, width), width, index)
            for width, kept in sizes.items()
            for index in range(len(kept) - 1)
        )
        del sizes[width][index]
    return sizes


def _padding(sizes: list[int], index: int, width: int) -> float:
    """The share that dropping a graph would add to the steps of the batches that use it.

    Each doubling of the batch size counts alike. Width 1 counts double, since its steps have no
    accepted tokens to make up for their padding.
    """
    added_rows = (sizes[index + 1] - sizes[index]) * width
    return (2 if width == 1 else 1) * sum(
        added_rows / max(batch * width, _FREE_ROWS) / batch
        for batch in range(sizes[index - 1] + 1, sizes[index] + 1)
    )
