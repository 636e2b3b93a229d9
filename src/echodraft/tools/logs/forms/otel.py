"""OpenTelemetry's spans and events: OTLP JSON, or one to a record with plain attributes."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from echodraft.tools.logs.apis import openllmetry
from echodraft.tools.logs.apis.genai import INPUT, OUTPUT
from echodraft.tools.logs.forms.base import Form, Pair, shows_request
from echodraft.tools.logs.report import Place
from echodraft.tools.logs.scopes import scope_fields
from echodraft.tools.logs.values import decoded, first_of, is_objects

_LEVELS = ("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords")
_GENERATING = (None, "chat", "text_completion", "generate_content")
_TIMES = ("startTimeUnixNano", "timeUnixNano", "start_time", "timestamp")
_NO_CONTENT = (
    f"Model calls with no {INPUT}, left out. Instrumentations record it with "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental and "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"
)
_DROPPED = (
    "Model calls whose first messages or other attributes were dropped, left out. "
    "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT, which is 128 by default"
)


class OpenTelemetry(Form):
    """A call may be both a span and an event, so calls are held, once each, and sorted."""

    NAME = "OpenTelemetry"

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict) or shows_request(record):
            return False
        is_batch = record.keys() & {"resourceSpans", "resourceLogs", "resourceMetrics"}
        is_span = "attributes" in record and record.keys() & {"context", "spanId", "span_id"}
        return bool(is_batch or is_span or INPUT in record)

    def read(self, place: Place, record: dict[str, Any]) -> Iterator[Pair]:
        for span in _spans(record):
            attributes = span if INPUT in span else _attributes(span)
            for event in span.get("events") or ():
                attributes = _attributes(event) | attributes
            if not openllmetry.is_call(attributes):
                self._hold(place, span, attributes)
            elif span.get("droppedAttributesCount") or not openllmetry.has_start(attributes):
                self.report.count(_DROPPED)
            else:
                translated = openllmetry.to_conventions(attributes, self.report)
                self._hold(place, span, attributes | translated)
        yield from ()

    def _hold(self, place: Place, span: dict[str, Any], attributes: dict[str, Any]) -> None:
        operation = attributes.get("gen_ai.operation.name")
        if operation not in _GENERATING or not (operation or INPUT in attributes):
            # An agent's span repeats the messages of the calls under it.
            self.report.count("Spans and events that are no call to a model, left out")
        elif not attributes.get(INPUT):
            self.report.count(_NO_CONTENT)
        else:
            output = decoded(attributes.get(OUTPUT))
            choices = [{"message": each} for each in output] if is_objects(output) else output
            if operation == "text_completion" and is_objects(output):
                choices = [{"text": _text_of(message)} for message in output]
            span_id = first_of(span | (span.get("context") or {}), ("spanId", "span_id"))
            call = span_id, decoded(attributes[INPUT]), output
            key = hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()
            pair = Pair(place, attributes, {"choices": choices}, scope=scope_fields(span))
            self.held.put(key if span_id else None, pair, str(first_of(span, _TIMES)).zfill(20))


def _text_of(message: dict[str, Any]) -> str:
    return "".join(part["content"] for part in message.get("parts", [message]))


def _spans(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if not any(key.startswith("resource") and key != "resource" for key in record):
        yield record
    for resources, scopes, spans in _LEVELS:
        for resource in record.get(resources) or ():
            for scope in resource.get(scopes) or ():
                yield from scope.get(spans) or ()


def _attributes(span: dict[str, Any]) -> dict[str, Any]:
    attributes = decoded(span.get("attributes")) or {}
    return attributes if isinstance(attributes, dict) else _fields(attributes)


def _fields(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {entry["key"]: _value(entry.get("value") or {}) for entry in entries}


def _value(value: dict[str, Any]) -> Any:
    """OTLP tags each value with its type, and writes a 64-bit integer as text."""
    match value:
        case {"arrayValue": array}:
            return [*map(_value, array.get("values") or ())]
        case {"kvlistValue": fields}:
            return _fields(fields.get("values") or [])
        case {"intValue": number}:
            return int(number)
    return next(iter(value.values()), None)
