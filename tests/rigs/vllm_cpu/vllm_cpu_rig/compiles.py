"""What Triton would compile on a GPU, for the launches that it interprets here.

Triton compiles a kernel once for each key that its binder gives. The key has the arguments' types,
the constexprs, the launch's options, and which integers are 1 or multiples of 16 and which pointers
are aligned, except where the kernel opts out. This module runs that binder, for NVIDIA's backend.
"""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature


class Compile(NamedTuple):
    kernel: str
    arguments: tuple[tuple[str, str], ...]  # each one's name and specialisation, then the options


@functools.cache
def _binder(kernel):
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, CUDABackend)


@contextlib.contextmanager
def recorded():
    """Yields a list that gains each `Compile`, when a launch in this process first needs it."""
    compiles, cache, run = [], set(), InterpretedFunction.run

    def record_and_run(kernel, *args, grid, warmup, **kwargs):
        bound, specialisations, options = _binder(kernel)(*args, **kwargs)
        parts = *zip(bound, specialisations, strict=True), *options.items()
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        key = Compile(name, tuple((argument, str(part)) for argument, part in parts))
        if key not in cache:
            cache.add(key)
            compiles.append(key)
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with mock.patch.object(InterpretedFunction, "run", record_and_run):
        yield compiles
