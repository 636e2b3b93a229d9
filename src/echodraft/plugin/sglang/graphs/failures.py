"""Tell a lack of memory, for which a kind of step may be dropped, from a fault."""

from typing import NamedTuple

import torch

# What the drivers, cuBLAS and FlashInfer's workspace say when they raise a plain RuntimeError.
_NO_MEMORY = "out of memory", "STATUS_ALLOC_FAILED", "available in AlignedAllocator"


class Failure(NamedTuple):
    """Why a kind of step could not be built. The ranks send it to each other."""

    message: str
    lacks_memory: bool


def failure_of(error: BaseException) -> Failure:
    """SGLang wraps a failed capture in a bare Exception, and ending one may raise again."""
    cause: BaseException | None = error
    while cause is not None and not _is_lack_of_memory(cause):
        cause = cause.__cause__ or cause.__context__
    shown = cause or error
    return Failure(f"{type(shown).__name__}: {shown}".splitlines()[0], cause is not None)


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
