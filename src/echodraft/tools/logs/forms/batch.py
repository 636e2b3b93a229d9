"""The input and output files of OpenAI's and Anthropic's batch APIs, joined on `custom_id`."""

from collections.abc import Iterator
from typing import Any

from echodraft.tools.logs.forms.base import Form, Pair, shows_request
from echodraft.tools.logs.report import Place
from echodraft.tools.logs.scopes import scope_fields
from echodraft.tools.logs.values import decoded, first_of

_REQUESTS, _RESPONSES = ("body", "params"), ("response", "result", "error")


def is_batch_request(record: Any) -> bool:
    return isinstance(record, dict) and "custom_id" in record and bool(first_of(record, _REQUESTS))


class Batch(Form):
    """Results come in any order, and either file may be given first."""

    NAME = "batch"

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict) or record.get("custom_id") is None:
            return False
        halves = [keys for keys in (_REQUESTS, _RESPONSES) if first_of(record, keys)]
        return len(halves) == 1 and not shows_request(record)

    def read(self, place: Place, record: dict[str, Any]) -> Iterator[Pair]:
        key, request = str(record["custom_id"]), decoded(first_of(record, _REQUESTS))
        if request and str(record.get("url")).endswith("/embeddings"):
            request = {"encoding_format": "float", **request}  # or it passes for Responses
        result = decoded(record.get("result")) or {}
        response = record.get("response") or result.get("message")
        ours = record.get("group"), record.get("repeats")
        half = Pair(place, request, response, *ours, scope_fields(record))
        other = self.held.pop(key)
        if other is None:
            self.held.put(key, half)
        elif (other.request is None) == (request is None):
            raise ValueError(
                f"the custom_id {key!r:.60} is also in {other.place}. Give each batch's input "
                "and output one after the other"
            )
        elif request is None:
            yield other._replace(response=response)
        else:
            yield half._replace(response=other.response)

    def finish(self) -> Iterator[Pair]:
        for half in self.held.rest():
            if half.request is None:
                self.report.count("Batch results whose request is in none of the files")
            else:
                self.report.count("Batch requests whose result is in none of the files")
                yield half
