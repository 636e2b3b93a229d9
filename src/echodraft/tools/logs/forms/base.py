"""What every form of log has in common."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from echodraft.tools.logs.apis import REQUEST_KEYS
from echodraft.tools.logs.apis.openai import CHAT_KEYS, PROMPT_KEYS
from echodraft.tools.logs.held import Held
from echodraft.tools.logs.report import Place, Report
from echodraft.tools.logs.scopes import SCOPE_KEYS


class Pair(NamedTuple):
    """A request and its response, each in the form of any API. A failed one has `None`."""

    place: Place
    request: Any
    response: Any
    group: Any = None  # for `ab`, as is the next
    repeats: Any = None
    scope: Mapping[str, Any] = {}  # the `scope_fields` that the record has outside the request


def shows_request(record: dict[str, Any]) -> bool:
    """Such a record is a plain one, even if its other fields are named like some exporter's."""
    return any(record.get(key) is not None for key in ("request", *CHAT_KEYS, *PROMPT_KEYS))


def as_response(output: str | list[int]) -> dict[str, Any]:
    """For what is known to be the model's own output, even if it looks like a response."""
    return {"choices": [{"text" if isinstance(output, str) else "token_ids": output}]}


class Form:
    """One reading of one form. A record that it cannot read raises `ValueError`."""

    NAME: ClassVar[str]

    def __init__(self, report: Report) -> None:
        self.report = report
        self.held = Held()

    def matches(self, record: Any) -> bool:
        """`record` is an object, or a line of a server's log."""
        raise NotImplementedError

    def read(self, place: Place, record: Any) -> Iterator[Pair]:
        """The pairs that this record completes."""
        raise NotImplementedError

    def finish(self) -> Iterator[Pair]:
        """The pairs that were held back, after the last record of the last file."""
        return self.held.rest()

    def request_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Where a request's fields stand among a logger's, only those that an API has count."""
        for key, value in fields.items():
            is_known = key in REQUEST_KEYS or key in SCOPE_KEYS or key.startswith("stream")
            if not is_known and value is not None:
                self.report.unused(key)
        return {key: value for key, value in fields.items() if key in REQUEST_KEYS}
