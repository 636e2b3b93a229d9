"""Leave out the records that a file has copied from an earlier file."""

import marshal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from echodraft.tools.logs.forms.batch import is_batch_request
from echodraft.tools.logs.report import Place, Report

Records = Iterable[tuple[Place, Any]]

_SIZE = 8  # bytes of a record's hash


class Copies:
    """Finds a file that is all or part of an earlier one, holds an earlier one, or overlaps it.

    Records are compared as parsed, so names, compression and layout make no difference. A record
    that merely recurs among different ones is a request of its own, and stays.
    """

    def __init__(self, report: Report, read_ahead: Callable[[Path], Records]) -> None:
        self._report, self._read_ahead = report, read_ahead
        self._hashes = bytearray()  # of every record so far, file after file
        self._files: dict[bytes, list[slice]] = defaultdict(list)  # by the first record's hash

    def without_copies(self, path: Path, records: Records) -> Iterator[tuple[Place, Any]]:
        hashes, ahead, copied_until = bytearray(), b"", 0
        for place, record in records:
            at, key = len(hashes), _hash(record)
            hashes += key
            may_start_a_copy = key in self._files or (not at and key in self._hashes)
            if may_start_a_copy and at >= copied_until and path.is_file():  # a pipe is read once
                ahead = ahead or b"".join(_hash(each) for _, each in self._read_ahead(path))
                copied_until = at + self._copied_length(ahead, at)
            # A batch that is run again has the same requests, and its new results need them.
            if at < copied_until and not is_batch_request(record):
                self._report.count("Records that are copies from an earlier file, left out")
            else:
                yield place, record
        if hashes:
            start = len(self._hashes)
            self._hashes += hashes
            self._files[bytes(hashes[:_SIZE])].append(slice(start, len(self._hashes)))

    def _copied_length(self, hashes: bytes, at: int) -> int:
        """How many bytes of a file's `hashes`, from `at` on, stand for copied records."""
        earlier = memoryview(self._hashes)
        runs = [earlier[file] for file in self._files.get(hashes[at : at + _SIZE], ())]
        if not at and any(run == hashes for run in runs):
            return len(hashes)
        if not at and (start := self._hashes.rfind(hashes[: 2 * _SIZE])) >= 0:
            runs.append(memoryview(hashes) if hashes in self._hashes else earlier[start:])
        # One equal record may be chance, such as a health check.
        lengths = (len(run) for run in runs if len(run) > _SIZE and hashes.startswith(run, at))
        return max(lengths, default=0)


def _hash(record: Any) -> bytes:
    """Version 2 of `marshal` gives equal values equal bytes, and is far quicker than JSON."""
    plain = dict(record) if isinstance(record, dict) else str(record)
    return hash(marshal.dumps(plain, 2)).to_bytes(_SIZE, signed=True)
