"""What reading a log has to say for itself: errors, warnings and the forms that it found."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

_NAMED_SKIPS = 5
_MOST_REMARKS = 40  # some quote the log, which could make up any number of them


class LogError(ValueError):
    """A log cannot be read. The message names the place and the cause."""


class Place(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


class Report:
    """Whatever is skipped, left out or substituted goes through here."""

    def __init__(self, skip_bad: bool = False) -> None:
        self.forms: Counter[str] = Counter()  # the records that were read in each
        self._skip_bad = skip_bad
        self._notes: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._skipped = 0
        self._fields: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        counts = +Counter({"Bad records skipped": self._skipped, **self._counts})
        fields = [f"Fields that were not used: {', '.join(self._fields)}."] * bool(self._fields)
        return [*self._notes, *fields, *(f"{what}: {count:,}." for what, count in counts.items())]

    def note(self, text: str) -> None:
        self._notes.setdefault(
            text if len(self._notes) < _MOST_REMARKS else "There are more notes."
        )

    def count(self, what: str) -> None:
        has_room = what in self._counts or len(self._counts) < _MOST_REMARKS
        self._counts[what if has_room else "Other things left out"] += 1

    def unused(self, field: str) -> None:
        self._fields.setdefault(f"{field:.40}" if len(self._fields) < _MOST_REMARKS else "...")

    def bad(self, place: Place, cause: object) -> None:
        """Raises `LogError`, unless bad records are skipped."""
        if not self._skip_bad:
            raise LogError(f"{place}: {cause}. --skip-bad reads on past bad records") from None
        self._skipped += 1
        if self._skipped <= _NAMED_SKIPS:
            self.note(f"Skipped {place}: {cause}.")
