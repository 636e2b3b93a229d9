"""A command may replace only a file of the kind that it writes, and never one of its inputs."""

import re
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from echodraft.drafting.memory_file import FORMAT
from echodraft.tools.demo import REPORT_FORMAT

_START_BYTES = 1 << 13


class FileKind(NamedTuple):
    name: str
    start: re.Pattern[bytes]  # how such a file begins, so that a damaged one can be replaced too


# A safetensors file has the length of its header, and then the header, with the metadata in it.
MEMORY_FILE = FileKind(
    "a memory file", re.compile(rb'(?s).{4}\0{4}\{.*"format": ?"%b"' % FORMAT.encode())
)
# Matplotlib signs what it draws, so a photo or a paper is not taken for an earlier plot.
PLOT = FileKind(
    "a .png, .svg or .pdf plot",
    re.compile(
        rb"(?s)\x89PNG.{0,100}Software\0Matplotlib"
        rb"|<\?xml.{0,1000}<dc:title>Matplotlib"
        rb"|%PDF-1\.\d\n%\xac\xdc \xab\xba\n"
    ),
)
REPORT = FileKind(
    "a report of `echodraft demo`", re.compile(rb'\{\s*"format": "%b"' % REPORT_FORMAT.encode())
)


def check_output(path: Path, kind: FileKind, inputs: Iterable[Path | None]) -> None:
    """Raises `ValueError` unless `path` can be written with no loss.

    Call it before the long work, so that the work is not wasted, and again before writing.
    """
    try:
        if path.is_symlink() or path.exists():
            _check_replaceable(path, kind, inputs)
        elif not path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent}")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot write {path}: {error}") from None


def _check_replaceable(path: Path, kind: FileKind, inputs: Iterable[Path | None]) -> None:
    if not path.exists():
        raise ValueError("it is a symbolic link that leads to no file")
    if path.is_dir():
        raise ValueError("it is a folder")
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is a device, a pipe or a socket")
    if any(each and each.exists() and path.samefile(each) for each in inputs):
        raise ValueError("it is the log, a file in the log's folder or another input")
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    if start and not kind.start.match(start):  # an empty file, as from mktemp, has nothing to lose
        raise ValueError(
            f"it exists and is not {kind.name}. Choose another name, or delete that file first"
        )
