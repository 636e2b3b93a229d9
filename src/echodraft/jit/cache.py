"""numba's disk cache, made optional: whatever is wrong with it costs only a compilation."""

import hashlib
import logging
import pickle
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize

from echodraft.jit.digest import source_digest

logger = logging.getLogger(__name__)
_warned = False


def cache_for(function: Callable[..., Any]) -> Any:
    """The cache of a function that is about to be compiled. This renames the function."""
    # numba notices a change only to the function's own file, not to its helpers or constants, and
    # two numbas that share a folder overwrite each other's files. It names those after the
    # function, so with a digest in the name each build has files of its own.
    versions = numba.__version__, llvmlite.__version__, np.__version__
    build = " ".join([source_digest(function.__module__), *versions])
    function.__qualname__ += f"_{hashlib.sha256(build.encode()).hexdigest()[:12]}"
    try:
        return _OptionalCache(function)
    except (RuntimeError, OSError) as error:  # no folder is writable
        _warn_once(error)
        return caching.NullCache()


class _OptionalCache(caching.FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: _CheckedFiles = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception as error:  # a damaged pickle may raise anything
            _warn_once(error)
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_once(error)


class _CheckedFiles:
    """numba's index and data files, with each entry's key and checksum stored beside its code.

    numba would run damaged machine code. It also numbers its data files without a lock, so after
    a race between two processes the index may point to the code of another signature or CPU.
    """

    def __init__(self, files: Any) -> None:
        self._files = files
        self.flush = files.flush

    def load(self, key: Any) -> Any:
        if (entry := self._files.load(key)) is None:
            return None
        checksum, payload = entry
        if hashlib.sha256(payload).digest() != checksum:
            raise ValueError("cached code does not match its checksum")
        saved_key, data = pickle.loads(payload)
        return data if saved_key == key else None

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps((key, data))
        entry = hashlib.sha256(payload).digest(), payload
        try:
            self._files.save(key, entry)
        except Exception:  # saving reads the index first, so replace a damaged one
            self.flush()
            self._files.save(key, entry)


def _warn_once(error: Exception) -> None:
    global _warned
    if not _warned:
        _warned = True
        logger.warning(
            "echodraft: numba's cache is unusable (%s: %s), so the drafter is compiled anew. If "
            "this recurs, set NUMBA_CACHE_DIR to a writable folder with free space.",
            type(error).__name__,
            error,
        )
