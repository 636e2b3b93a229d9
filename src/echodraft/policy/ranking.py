"""Rank a batch's draft tokens by their probabilities, in a histogram and so without a sort.

These loops are compiled, since NumPy's overhead for each call would exceed their work.
"""

import numpy as np
from numpy.typing import NDArray

from echodraft.jit.compile import entry_point, helper

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

LEVELS = 256
_MAX_KEY = LEVELS * LEVELS - 1
# What is known of each request: how many it stands for, what one of its tokens is worth, the factor
# of at most 1 by which its probabilities are ranked, and its context.
COUNT, VALUE, RANK, CONTEXT = range(4)
_LEAST_VALUE = 0.01


@helper
def level_of(probability: float) -> int:
    return min(int(probability * LEVELS), LEVELS - 1)


@entry_point
def mean_and_most(values: Floats) -> tuple[float, float]:
    whole = most = 0.0
    for value in values:
        whole, most = whole + value, max(most, value)
    return whole / len(values), most


@entry_point
def weigh(contexts: Floats, reading: float, attending: float, row: float, requests: Floats) -> None:
    """Fill in `requests`, [4, requests]. Amounts are in what an average request's token saves.

    An accepted token saves its request's share of a step, so it is worth more after a long context.
    Its row costs more there too, and tokens are ranked by their worth over their cost.

    Args:
        reading: What a token of context adds to a request's share of a step.
        attending: What it adds to a draft row, which costs `row` with no context.
    """
    mean, most = mean_and_most(contexts)[0], 0.0
    for index, context in enumerate(contexts):
        value = max(1 + reading * (context - mean), _LEAST_VALUE)
        requests[COUNT, index], requests[VALUE, index] = 1, value
        requests[RANK, index] = value / (row + attending * context)
        requests[CONTEXT, index] = context
        most = max(most, requests[RANK, index])
    for index in range(len(contexts)):
        requests[RANK, index] /= most


@helper
def add_first(histogram: Floats, column: int, totals: Ints, weight: float, sums: Floats) -> None:
    """Add up a column over the tokens that rank first, for each of `totals`, which ascend.

    `histogram` has a row for each level, whose first column counts that level's tokens.
    """
    level, tokens, whole = LEVELS - 1, 0.0, 0.0
    for index, total in enumerate(totals):
        while level >= 0 and tokens + histogram[level, 0] <= total:
            tokens += histogram[level, 0]
            whole += histogram[level, column]
            level -= 1
        part = 0.0
        if level >= 0:
            part = (total - tokens) * histogram[level, column] / histogram[level, 0]
        sums[index] += weight * (whole + part)


@entry_point
def expect(
    drafts: Floats,
    rows: Ints,
    requests: Floats,
    lengths: Ints,
    totals: Ints,
    histogram: Floats,
    outlook: Floats,
) -> None:
    """Fill in `outlook`, [3, steps]: at each of `lengths` for all, then at each of `totals`.

    Its rows are the draft tokens that get a row, the value of those that are accepted, and the
    context that the rows attend to.

    Args:
        rows: Each request's row of `drafts`.
        requests: [4, requests], from `COUNT` to `CONTEXT`.
        histogram: Scratch of [LEVELS, 4]. No draft is longer than that.
    """
    histogram[:] = 0
    outlook[:] = 0
    size = whole = 0.0
    for request, row in enumerate(rows):
        count, rank = requests[COUNT, request], requests[RANK, request]
        value, context = count * requests[VALUE, request], count * requests[CONTEXT, request]
        size, whole = size + count, whole + context
        for position in range(drafts.shape[1]):
            probability = drafts[row, position]
            if not probability > 0:
                break
            histogram[position, 3] += value * probability
            if len(totals):
                level = level_of(rank * probability)
                histogram[level, 0] += count
                histogram[level, 1] += value * probability
                histogram[level, 2] += context
    for index, length in enumerate(lengths):
        outlook[0, index], outlook[2, index] = length * size, length * whole
        for position in range(length):
            outlook[1, index] += histogram[position, 3]
    for column in range(3):
        add_first(histogram, column, totals, 1.0, outlook[column, len(lengths) :])


@entry_point
def cut(
    drafts: Floats, rows: Ints, ranks: Floats, total: int, limit: int, counts: Ints, lengths: Ints
) -> tuple[int, bool]:
    """Fill in each request's share of the `total` tokens that rank first among its first `limit`.

    It is a radix select on 16 bits of each probability times its request's rank, and ties go to the
    earlier request. Returns the sum of the shares, and whether all are equal.

    Args:
        rows: Each request's row of `drafts`.
        counts: Scratch of `LEVELS`.
    """
    width = min(limit, drafts.shape[1])
    least, left = 0, total  # the key of the last token that is chosen, and the rows for its like
    for step in (LEVELS, 1):
        counts[:] = 0
        for request, row in enumerate(rows):
            scale = ranks[request] * _MAX_KEY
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
    shared, are_equal = 0, True
    for request, row in enumerate(rows):
        length, scale = 0, ranks[request] * _MAX_KEY
        while length < width and drafts[row, length] > 0:
            key = int(drafts[row, length] * scale)
            if key < least or (key == least and left <= 0):
                break
            left -= key == least
            length += 1
        lengths[request] = length
        shared, are_equal = shared + length, are_equal and length == lengths[0]
    return shared, are_equal
