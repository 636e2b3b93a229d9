"""Rejection sampling over one chain of draft tokens: a round of speculative decoding."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from echodraft.drafting.arguments import as_array

Rows = Sequence[ArrayLike] | NDArray[Any]


@dataclass(frozen=True)
class Round:
    """What a round decided.

    Attributes:
        drafts: The tokens that were proposed.
        emitted: The accepted drafts and, after a rejection, the one token drawn in its place.
        stopped_on_rejection: If false, every draft was accepted, and the caller draws the next
            token.
    """

    drafts: tuple[int, ...]
    emitted: tuple[int, ...]
    stopped_on_rejection: bool

    @property
    def proposed(self) -> int:
        """The number of drafts."""
        return len(self.drafts)

    @property
    def accepted(self) -> int:
        """The number of drafts that were accepted."""
        return len(self.emitted) - self.stopped_on_rejection


def decide(
    p_rows: Rows,
    q_rows: Rows | None,
    drafts: ArrayLike,
    accept_uniforms: ArrayLike,
    resample_uniforms: ArrayLike,
) -> Round:
    """Accept or reject each draft in turn, so that the emitted tokens follow the target.

    Draft x is accepted when u < p(x) / q(x), and rejected when q(x) is 0. The first rejection ends
    the round with a token drawn from the normalised positive part of p - q. Rows past that one, or
    past the last draft, are not read. Tensors of any type and on any device serve as arrays.

    Args:
        p_rows: [at least drafts, vocabulary]: the target's distribution at each draft's position.
        q_rows: The same for the drafter, or `None` if it is deterministic.
        drafts: The proposed token ids.
        accept_uniforms: One value in [0, 1) for each draft: its u.
        resample_uniforms: One value in [0, 1) for each draft, which picks its replacement.

    Raises:
        ValueError: On no drafts, too few rows or uniforms, an id outside the vocabulary, a
            uniform outside [0, 1), or a negative or non-finite probability in a row that is read.
    """
    tokens = _checked_drafts(drafts, p_rows, q_rows)
    accept = _checked_uniforms("accept_uniforms", accept_uniforms, len(tokens))
    resample = _checked_uniforms("resample_uniforms", resample_uniforms, len(tokens))
    vocab_size = _checked_vocab_size(tokens, p_rows)
    for index, token in enumerate(tokens):
        p = _checked_row("p_rows", p_rows, index, vocab_size)
        if q_rows is None:
            q = np.zeros(vocab_size)
            q[token] = 1
        else:
            q = _checked_row("q_rows", q_rows, index, vocab_size)
        if q[token] == 0 or not accept[index] < float(p[token]) / float(q[token]):
            residual = np.maximum(p - q, 0)
            # Only if q covers all of p is nothing left, and then p itself is what to draw from.
            replacement = _draw(residual if residual.any() else p, resample[index])
            return Round(tokens, (*tokens[:index], replacement), stopped_on_rejection=True)
    return Round(tokens, tokens, stopped_on_rejection=False)


def _draw(weights: NDArray[np.float64], uniform: float) -> int:
    """Inverse-CDF sampling from unnormalised `weights`: [vocabulary]."""
    running = np.cumsum(weights)
    return int(np.searchsorted(running / running[-1], uniform, side="right"))


def _checked_drafts(drafts: ArrayLike, p_rows: Rows, q_rows: Rows | None) -> tuple[int, ...]:
    ids = as_array("drafts", drafts)
    if ids.size == 0:
        raise ValueError("a round needs at least one draft")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"drafts must be a flat list of integers, got {drafts!r}")
    _check_row_count("p_rows", p_rows, len(ids))
    if q_rows is not None:
        _check_row_count("q_rows", q_rows, len(ids))
    return tuple(ids.tolist())


def _check_row_count(name: str, rows: Rows, drafts: int) -> None:
    try:
        if len(rows) < drafts:
            raise ValueError(f"there are {drafts} drafts, but {name} has {len(rows)} rows")
        rows[0]
    except (TypeError, KeyError):
        raise ValueError(f"{name} must be [rows, vocabulary], got {type(rows).__name__}") from None


def _as_float64(name: str, values: object) -> NDArray[np.float64]:
    array = as_array(name, values)
    if array.dtype.kind != "c":  # numpy would drop the imaginary part
        with suppress(TypeError, ValueError, OverflowError):
            return array.astype(np.float64, copy=False)
    raise ValueError(f"{name} must hold real numbers, got {array.dtype}")


def _checked_vocab_size(tokens: tuple[int, ...], p_rows: Rows) -> int:
    shape = as_array("p_rows[0]", p_rows[0]).shape
    if len(shape) != 1:
        raise ValueError(f"p_rows must be [rows, vocabulary], but its first row has shape {shape}")
    for token in tokens:
        if not 0 <= token < shape[0]:
            raise ValueError(f"draft {token} is outside the vocabulary of {shape[0]} tokens")
    return shape[0]


def _checked_uniforms(name: str, uniforms: ArrayLike, count: int) -> list[float]:
    values = _as_float64(name, uniforms)
    if values.ndim != 1 or len(values) < count:
        raise ValueError(f"{name} needs a value for each of {count} drafts, got {uniforms!r}")
    if not ((values >= 0) & (values < 1)).all():
        raise ValueError(f"{name} must lie in [0, 1), got {uniforms!r}")
    return values.tolist()


def _checked_row(name: str, rows: Rows, index: int, vocab_size: int) -> NDArray[np.float64]:
    row = _as_float64(f"{name}[{index}]", rows[index])
    if row.shape != (vocab_size,):
        raise ValueError(f"{name}[{index}] has shape {row.shape}, not ({vocab_size},)")
    if not (np.isfinite(row) & (row >= 0)).all():
        raise ValueError(f"{name}[{index}] holds a negative or non-finite probability")
    if name == "p_rows" and not row.any():
        raise ValueError(f"{name}[{index}] gives no token any probability")
    return row
