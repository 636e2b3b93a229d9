"""Stream the records of a JSON file, each with the line that it starts on.

The file may hold JSON Lines, a JSON array or pretty-printed objects, gzipped or not, in UTF-8,
UTF-16 or UTF-32. All of that is detected from its content.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

MAX_RECORD_MB = 16

_CHUNK = 1 << 16
_BLANK = re.compile(r"[\s\ufeff]*")  # files that were joined have a BOM in the middle
_LONGEST_LITERAL = len(r"\ud83d\ude00")
_DECODER = json.JSONDecoder()


class LogError(ValueError):
    """A log cannot be read. The message names the place and the cause."""


def bad_record(path: Path, line: int, cause: object) -> LogError:
    return LogError(f"{path}, line {line}: {cause}")


def stop(error: LogError) -> None:
    raise error from None


class _Scanner:
    """Holds little more than the record that it is reading."""

    def __init__(self, text: TextIO, max_record_mb: float) -> None:
        self._text = text
        self._limit = int(max_record_mb * (1 << 20))
        self._too_large = f"the record is over {max_record_mb:g} MiB (see --max-record-mb)"
        self._buffer, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            blank = _BLANK.match(self._buffer, self._at)
            self._advance(blank.end() if blank else self._at)
            if self._at < len(self._buffer) or not self._fill(_CHUNK):
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._advance(self._at + found)
        return found

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            self._at = len(self._buffer)
            if not self._fill(_CHUNK):
                return
        self._advance(end + 1)

    def value(self) -> Any:
        """The next value. Raises `ValueError` and stays where it is if there is none."""
        value, end = self._decode()
        try:
            size = len(self._buffer[self._at : end].encode())
        except UnicodeError:
            raise ValueError("the text is not UTF-8 or UTF-16") from None
        if size > self._limit:
            raise ValueError(self._too_large)
        self._advance(end)
        return value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise ValueError("the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                held = len(self._buffer) - self._at
                near_end = error.pos >= len(self._buffer) - _LONGEST_LITERAL
                if near_end or error.msg.startswith("Unterminated string"):
                    if held > self._limit:
                        raise ValueError(self._too_large) from None
                    if self._fill(max(min(held, self._limit - held), _CHUNK)):
                        continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                place = f" on line {line}" if line > self.line else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise ValueError(f"the record is not valid JSON ({cause}{place})") from None

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self, size: int) -> bool:
        more = self._text.read(size)
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def read_json(
    path: Path,
    max_record_mb: float = MAX_RECORD_MB,
    on_bad: Callable[[LogError], None] = stop,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. If `on_bad` returns, the bad line is skipped."""
    try:
        with path.open("rb") as file:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = json.detect_encoding(stream.peek(4)[:4])
            # Bad bytes become surrogates, which are then found in the record that holds them.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            size = path.stat().st_size if file.seekable() else 0
            with io.TextIOWrapper(stream, encoding, errors) as text:
                for record in _records(path, _Scanner(text, max_record_mb), on_bad):
                    yield record
                    if size:
                        on_progress(file.tell() / size)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LogError(f"cannot read {path}: {cause}") from None


def _records(
    path: Path, scanner: _Scanner, on_bad: Callable[[LogError], None]
) -> Iterator[tuple[int, Any]]:
    if scanner.peek() == "[":
        while scanner.take("["):
            yield from _elements(path, scanner)
    while scanner.peek():
        line = scanner.line
        try:
            value = scanner.value()
        except ValueError as error:
            on_bad(bad_record(path, line, error))
            scanner.skip_line()
        else:
            yield line, value


def _elements(path: Path, scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    """Past a break in an array's syntax, there is no telling where the next record starts."""
    while not scanner.take("]"):
        line = scanner.line
        try:
            value = scanner.value()
        except ValueError as error:
            raise bad_record(path, line, error) from None
        yield line, value
        if not scanner.take(",") and scanner.peek() != "]":
            raise bad_record(path, scanner.line, 'the array needs a "," or a "]" here')
