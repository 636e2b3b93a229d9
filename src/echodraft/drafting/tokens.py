"""Read token ids from whatever a caller holds them in."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.arguments import as_array

TokenIds = Sequence[int] | NDArray[np.integer[Any]]

_INT32_MAX = np.iinfo(np.int32).max


def append_tokens(history: "array[int]", token_ids: TokenIds) -> None:
    """Append ids to an int32 array, or raise `ValueError` and leave it as it was."""
    if not _append_list(history, token_ids):
        history.frombytes(as_int32(token_ids).data.cast("B"))


def _append_list(history: "array[int]", token_ids: TokenIds) -> bool:
    """The usual case, a list of int32 values, for which numpy takes ten times as long."""
    if type(token_ids) is not list:
        return False
    try:
        history.fromlist(token_ids)
    except (TypeError, OverflowError, RuntimeError):
        return False  # numpy folds what is too large and names what is no integer
    return True


def as_int32(token_ids: TokenIds) -> NDArray[np.int32]:
    """A contiguous int32 array. Ids that do not fit are folded onto negative ones."""
    if _append_list(listed := array("i"), token_ids):
        return np.frombuffer(listed, np.int32)
    ids = as_array("token ids", token_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(
            f"token ids must be a flat list or array of integers, got {type(token_ids).__name__} "
            f"with shape {ids.shape} and type {ids.dtype}"
        )
    if ids.size and ids.dtype != np.int32 and (ids.max() > _INT32_MAX or ids.min() < -_INT32_MAX):
        narrow = ids.astype(np.int32)
        return np.where(narrow == ids, narrow, narrow | np.int32(~_INT32_MAX))
    return np.ascontiguousarray(ids, np.int32)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How far two texts, in tokens or in characters, are the same."""
    parted = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(parted, min(len(first), len(second)))
