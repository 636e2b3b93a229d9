"""How the host backend's functions are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from echodraft.jit.cache import cache_for

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No compiled function allocates, so numba's reference counting, an atomic operation for every
# array in every call, is switched off.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def helper(function: _Function) -> _Function:
    """Compile a function that only other compiled functions call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(_Function, numba.njit(**_OPTIONS, **options)(function))


def entry_point(function: _Function) -> _Function:
    """Compile a function that Python calls, and cache its code on disk."""
    cache = cache_for(function)
    dispatcher = numba.njit(**_OPTIONS, nogil=True)(function)
    dispatcher._cache = cache  # as `cache=True` does, which takes no class of ours
    return cast(_Function, dispatcher)
