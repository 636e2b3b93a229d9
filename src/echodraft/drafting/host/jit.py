"""How the host backend's functions are compiled."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No compiled function allocates, so numba's reference counting, an atomic operation for every
# array in every call, is switched off.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}


def _source_digest() -> str:
    folder = Path(__file__).parent
    sources = [*sorted(folder.glob("*.py")), folder.parent / "model.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


_DIGEST = _source_digest()


def helper(function: _Function) -> _Function:
    """Compile a function that only other compiled functions call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(_Function, numba.njit(**_OPTIONS, **options)(function))


def entry_point(function: _Function) -> _Function:
    """Compile a function that Python calls, and cache its code on disk."""
    # numba checks only the function's own file for changes, not those of its helpers. It names
    # the cache after the function, so a digest in the name keeps stale code from loading.
    function.__qualname__ += f"_{_DIGEST}"
    return cast(_Function, numba.njit(**_OPTIONS, cache=True, nogil=True)(function))
