"""Made-up devices, of about the speed of an 8B model on an H100. Times are in milliseconds."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from echodraft.policy.shape import Graph


def dense(rows):
    """Reading the weights hides the first 200 rows' products."""
    return max(6.0, 0.03 * rows) + 0.002 * rows


def experts(rows):
    """Each row takes 8 of 256."""
    return 30 - 28 * (31 / 32) ** rows + 0.01 * rows


def same_experts(rows):
    """As `experts`, if nearly all rows took the same ones."""
    return experts(min(rows, 2)) + 0.01 * rows


def tiles(size, fixed, a_tile):
    return lambda rows: fixed + a_tile * math.ceil(rows / size)


# Attention, from each request's context and width.


def grouped(contexts, widths):
    """Bound by reading the cache, at any width that a draft can have."""
    return contexts @ np.maximum(4e-5, 1.3e-6 * widths)


def latent(contexts, widths):
    """Bound by computing, as MLA is: every row pays for its context."""
    return 2.4e-5 * (contexts @ widths)


def unsplit(contexts, widths):
    """A verify kernel in which one program reads a whole context."""
    return max(grouped(contexts, widths), 3e-4 * contexts.max() if widths.max() > 1 else 0)


def four_rows_a_pass(contexts, widths):
    return 4e-5 * (contexts @ np.ceil(widths / 4))


def windowed(contexts, widths):
    return 3 * latent(np.minimum(contexts, 4096), widths)


class Machine(NamedTuple):
    """A device with a model on it.

    Attributes:
        dummy_rows, dummy_attention: What the start-up profile sees, if that is something else.
        prefill_attention: For each token that a prefill row attends to.
        launching: What a step takes longer with piecewise graphs, and with none.
        noise: The deviation of the logarithm of a step's time.
        pads_drafts: As a `Server` has it.
    """

    rows: Callable = dense
    attention: Callable = grouped
    dummy_rows: Callable | None = None
    dummy_attention: Callable | None = None
    prefill_attention: float = 0.0
    launching: tuple[float, float] = (0.5, 1.5)
    noise: float = 0.03
    pads_drafts: bool = False

    def of_rows(self, rows, graph):
        return self.rows(rows) + (
            self.launching[graph is Graph.NONE] if graph > Graph.RAGGED else 0
        )

    def dummy_seconds(self, dummy):
        (size, rows, _, graph), draft_tokens, context = dummy
        seen = self._replace(rows=self.dummy_rows or self.rows)
        attention = self.dummy_attention or self.attention
        attending = attention(np.full(size, context), np.full(size, 1 + draft_tokens / size))
        return (seen.of_rows(rows, graph) + attending) / 1e3
