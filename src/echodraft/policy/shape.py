"""The step shapes that a server can allow."""

from enum import IntEnum


class Shape(IntEnum):
    """The widths that a step's decode requests may have. Each shape includes those before it."""

    FIXED = 0  # the full draft length, as under stock speculation
    UNIFORM = 1  # one width a step
    RAGGED = 2  # also a width for each request, in steps that replay no full graph
