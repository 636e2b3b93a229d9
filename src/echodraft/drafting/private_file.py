"""Replace a file atomically with one that only its owner can read."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX, _SUFFIX = ".echodraft-", ".partial"


def write_private_file(path: Path, data: bytes) -> None:
    """A reader sees the old file or the whole new one, even if the machine stops meanwhile.

    A symbolic link stays, and the file that it leads to is replaced. Raises `OSError`.
    """
    target = path.resolve()
    _remove_abandoned_files(target.parent)
    with _partial_file(target.parent) as (partial, file):
        _keep_group_access(target, file.fileno())
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        partial.replace(target)


@contextmanager
def _partial_file(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file of mode 0600, with a lock that tells other writers that it is in use."""
    while True:
        descriptor, name = tempfile.mkstemp(_SUFFIX, _PREFIX, folder)
        with open(descriptor, "wb") as file:
            try:
                with suppress(OSError):  # a file system without locks has nothing removed either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.exists(name):  # or another writer removed it before it was locked
                    yield Path(name), file
                    return
            finally:
                Path(name).unlink(missing_ok=True)


def _remove_abandoned_files(folder: Path) -> None:
    """A writer that is killed leaves its partial file behind, but loses its lock."""
    for partial in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


def _keep_group_access(old: Path, descriptor: int) -> None:
    """An owner who opened the old file to one group, such as the server's, need not do so again."""
    with suppress(FileNotFoundError, PermissionError):
        status = old.stat()
        if status.st_size and status.st_uid == os.geteuid() and not status.st_mode & 0o007:
            os.fchown(descriptor, -1, status.st_gid)
            os.fchmod(descriptor, 0o600 | status.st_mode & 0o060)
