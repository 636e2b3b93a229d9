"""A log file as text, of which no more is held than one record may take."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from xopen import xopen

MAX_RECORD_MB = 16

_HEAD = 1 << 18


class TextFile:
    """Reading raises `OSError`. `head` is the start of the text, by which its kind is told."""

    def __init__(self, path: Path, file: BinaryIO, max_record_mb: float) -> None:
        self.path = path
        self.limit = int(min(max_record_mb * (1 << 20), sys.maxsize >> 4))
        self.too_large = f"the record is over {max_record_mb:g} MiB (see --max-record-mb)"
        stream: Any = xopen(file, "rb", threads=0)
        encoding = json.detect_encoding(_unpacking(stream.peek, 4)[:4])
        # Bad bytes become surrogates, which `check` finds in the record that holds them.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(stream, encoding, errors)
        self.head: str = _unpacking(self._text.read, _HEAD)
        self._unread = io.StringIO(self.head)

    def read(self, size: int) -> str:
        return self._unread.read(size) or _unpacking(self._text.read, size)

    def lines(self) -> Iterator[str]:
        """One that is too long is cut to just over the limit, so that `check` refuses it."""
        while line := self._readline(self.limit + 1):
            yield line
            while line and not line.endswith("\n"):
                line = self._readline(_HEAD)

    def check(self, record: str) -> None:
        try:
            size = len(record.encode())
        except UnicodeError:
            raise ValueError("the text is not UTF-8 or UTF-16") from None
        if size > self.limit:
            raise ValueError(self.too_large)

    def _readline(self, size: int) -> str:
        line = self._unread.readline(size)
        if line.endswith("\n"):
            return line
        return line + _unpacking(self._text.readline, size - len(line))


def _unpacking(read: Callable[[int], Any], size: int) -> Any:
    try:
        return read(size)
    except Exception as error:  # each decompressor has a type of its own
        raise OSError(error) from None
