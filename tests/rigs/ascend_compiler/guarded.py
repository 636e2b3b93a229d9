"""Run a launch in a child process, with each tensor's storage beside memory that faults."""

import ctypes
import faulthandler
import itertools
import mmap
import os
import resource
import signal

# Wider than any slot or row that a test indexes with -1.
_GUARD = 1 << 26
_SCALARS = {
    "i1": ctypes.c_bool,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
}
_libc = ctypes.CDLL(None, use_errno=True)


class StrayAccessError(Exception):
    """A kernel touched memory outside its tensors."""


class _Copy:
    """A storage's bytes, shared with the child. They touch the guard after them or before them."""

    def __init__(self, storage, at_end):
        self.storage = storage
        size = -(-storage.nbytes() // mmap.PAGESIZE) * mmap.PAGESIZE
        self._mapping = mmap.mmap(-1, size + 2 * _GUARD)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping)) + _GUARD
        for guard in start - _GUARD, start + size:
            if _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(_GUARD), 0):
                raise OSError(ctypes.get_errno(), "cannot protect a guard")
        self.address = start + (size - storage.nbytes() if at_end else 0)
        ctypes.memmove(self.address, storage.data_ptr(), storage.nbytes())

    def write_back(self):
        ctypes.memmove(self.storage.data_ptr(), self.address, self.storage.nbytes())


def _memref(address):
    """Allocated and aligned pointers, offset, size and stride. Kernels use only the pointers."""
    return [ctypes.c_int64(field) for field in (address, address, 0, 0, 1)]


def _place(arguments, at_end):
    """The kernel's arguments as C values, and the copies that they point into."""
    # The two hidden arguments are the lock and the workspace.
    words, copies = _memref(0) + _memref(0), {}
    for kind, value in arguments:
        if not kind.startswith("*"):
            words.append(_SCALARS[kind](value))
            continue
        storage = value.untyped_storage()
        base = storage.data_ptr()
        if base not in copies:
            copies[base] = _Copy(storage, at_end)
        words += _memref(copies[base].address + value.data_ptr() - base)
    return words, copies.values()


def run(function, grid, arguments):
    """`arguments` pairs Triton's name of each type with the value. Tensors change in place."""
    # A storage seldom fills its pages, so the launch runs once against each guard.
    placements = [_place(arguments, at_end) for at_end in (False, True)]
    if not (child := os.fork()):
        status = 1
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for (words, _), *program in itertools.product(placements, *map(range, grid)):
                function(*words, *grid, *program)
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGSEGV:
        raise StrayAccessError(f"{function.__name__} touched memory outside its tensors")
    assert status == 0, f"{function.__name__} ended with status {status}"
    for copy in placements[-1][1]:
        copy.write_back()
