"""Rank a batch's draft tokens by their probabilities, in a histogram and so without a sort.

These loops are compiled, since NumPy's overhead for each call would exceed their work.
"""

import numpy as np
from numpy.typing import NDArray

from echodraft.jit.compile import entry_point, helper

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

LEVELS = 256


@helper
def level_of(probability: float) -> int:
    return min(int(probability * LEVELS), LEVELS - 1)


@helper
def add_likeliest(histogram: Floats, totals: Ints, weight: float, accepted: Floats) -> None:
    """Add what the likeliest tokens give, for each of `totals`, which ascend.

    `histogram` has, for each level, a row of the tokens and a row of their summed probabilities.
    """
    level, tokens, gained = LEVELS - 1, 0.0, 0.0
    for index, total in enumerate(totals):
        while level >= 0 and tokens + histogram[0, level] <= total:
            tokens += histogram[0, level]
            gained += histogram[1, level]
            level -= 1
        part = (total - tokens) * histogram[1, level] / histogram[0, level] if level >= 0 else 0.0
        accepted[index] += weight * (gained + part)


@entry_point
def expect(
    drafts: Floats,
    requests: Floats,
    lengths: Ints,
    totals: Ints,
    histogram: Floats,
    accepted: Floats,
) -> None:
    """Fill in `accepted`: at each of `lengths` for all requests, then at each of `totals`.

    Args:
        requests: How many each of `drafts` stands for. Empty, for one each.
        histogram: Scratch of [3, LEVELS]. No draft is longer than that.
    """
    histogram[:] = 0
    accepted[:] = 0
    for row in range(len(drafts)):
        count = requests[row] if len(requests) else 1.0
        for position in range(drafts.shape[1]):
            histogram[2, position] += count * drafts[row, position]
        for position in range(drafts.shape[1] if len(totals) else 0):
            probability = drafts[row, position]
            if not probability > 0:
                break
            histogram[0, level_of(probability)] += count
            histogram[1, level_of(probability)] += count * probability
    for index, length in enumerate(lengths):
        for position in range(length):
            accepted[index] += histogram[2, position]
    add_likeliest(histogram, totals, 1.0, accepted[len(lengths) :])


@entry_point
def cut(drafts: Floats, total: int, limit: int, counts: Ints, lengths: Ints) -> None:
    """Fill in each request's share of the `total` likeliest tokens among its first `limit`.

    It is a radix select on 16 bits of each probability, and ties go to the earlier request.
    `counts` is scratch of `LEVELS`.
    """
    scale, width = LEVELS * LEVELS - 1, min(limit, drafts.shape[1])
    least, left = 0, total  # the key of the last token that is chosen, and the rows for its like
    for step in (LEVELS, 1):
        counts[:] = 0
        for row in range(len(drafts)):
            for position in range(width):
                above = int(drafts[row, position] * scale) - least
                if above < 0 or not drafts[row, position] > 0:
                    break
                if above < step * LEVELS:
                    counts[above >> 8 if step > 1 else above] += 1
        digit = LEVELS - 1
        while digit > 0 and counts[digit] < left:
            left -= counts[digit]
            digit -= 1
        least += digit * step
    for row in range(len(drafts)):
        length = 0
        while length < width and drafts[row, length] > 0:
            key = int(drafts[row, length] * scale)
            if key < least or (key == least and left <= 0):
                break
            left -= key == least
            length += 1
        lengths[row] = length
