"""Langfuse's observations, as its exports and its API give them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from echodraft.tools.logs.apis.conversation import as_text
from echodraft.tools.logs.forms.base import Form, Pair, shows_request
from echodraft.tools.logs.report import Place
from echodraft.tools.logs.scopes import scope_fields
from echodraft.tools.logs.values import decoded, first_of, is_objects

_TRACE_ID = ("trace_id", "traceId", "traceid")
_UNSET = ("inf", "Infinity", "None")  # the SDK's limit for a request that has none


class Langfuse(Form):
    """Exports come newest first and may overlap, so generations are held, by id, and sorted."""

    NAME = "Langfuse"

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict) or shows_request(record):
            return False
        is_page = isinstance(record.get("data"), list) and "meta" in record
        is_score = first_of(record, _TRACE_ID) and record.keys() & {"data_type", "dataType"}
        is_trace = "bookmarked" in record or "htmlPath" in record
        is_whole_trace = is_objects(record.get("observations")) and "trace" in record
        return bool(is_page or is_score or is_trace or is_whole_trace or _is_observation(record))

    def read(self, place: Place, record: dict[str, Any]) -> Iterator[Pair]:
        inner = first_of(record, ("data", "observations"))
        if is_objects(inner):
            for each in inner:
                yield from self.read(place, each)
        elif not _is_observation(record):
            self.report.count("Langfuse traces and scores, left out: observations hold the calls")
        elif record["type"] != "GENERATION":
            self.report.count("Langfuse observations that are no generation, left out")
        elif not record.get("input"):
            self.report.bad(place, 'the generation has no "input". Export the io field group')
        else:
            start = first_of(record, ("start_time", "startTime", "starttime"))
            pair = Pair(place, self._request(record), _response(record), scope=scope_fields(record))
            self.held.put(str(record["id"]) if record.get("id") else None, pair, str(start))

    def _request(self, record: dict[str, Any]) -> dict[str, Any]:
        logged = first_of(record, ("model_parameters", "modelParameters", "modelparameters"))
        parameters = decoded(logged)
        fields = self.request_fields(parameters if isinstance(parameters, dict) else {})
        fields = {k: decoded(v) for k, v in fields.items() if str(v) not in _UNSET}
        fields["model"] = first_of(record, ("provided_model_name", "providedModelName", "model"))
        prompt = decoded(record["input"])
        if isinstance(prompt, dict):
            return fields | prompt
        if is_objects(prompt):
            if any(map(_is_responses_item, prompt)):
                return fields | {"input": prompt}
            return fields | _from_langchain(prompt)
        if isinstance(prompt, str) and not prompt.startswith(('[{"', '{"')):
            self.report.count("Langfuse inputs in plain text, taken as a user's message")
            return fields | {"messages": [{"role": "user", "content": _unquoted(prompt)}]}
        return fields | {"messages": prompt}


def _is_observation(record: dict[str, Any]) -> bool:
    kind = record.get("type")
    return isinstance(kind, str) and kind.isupper() and any(key in record for key in _TRACE_ID)


def _is_responses_item(item: dict[str, Any]) -> bool:
    parts = item["content"] if is_objects(item.get("content")) else []
    kinds = {part.get("type") for part in parts}
    return bool(item.get("type") or kinds & {"input_text", "input_image", "output_text"})


def _unquoted(text: str) -> str:
    """Langfuse keeps some strings as JSON."""
    with suppress(ValueError):
        return json.loads(text) if text.startswith('"') else text
    return text


def _response(record: dict[str, Any]) -> Any:
    if record.get("level") == "ERROR":
        return None
    output = decoded(record.get("output"))
    messages = [output] if isinstance(output, dict) else output
    if is_objects(messages) and all("role" in each and "type" not in each for each in messages):
        return {"choices": [{"message": _with_openai_calls(each)} for each in messages]}
    if isinstance(output, str):
        return {"output": _unquoted(output)}
    # The answer may be the model's own JSON, which the API gives parsed.
    return {"output": None if output is None else as_text(record["output"])}


def _from_langchain(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """Its handler appends the tools' definitions to the messages."""
    tools = [m for m in messages if m["role"] == "tool" and isinstance(m.get("content"), dict)]
    rest = [_with_openai_calls(message) for message in messages if message not in tools]
    return {"messages": rest} | ({"tools": [tool["content"] for tool in tools]} if tools else {})


def _with_openai_calls(message: dict[str, Any]) -> dict[str, Any]:
    calls = message.get("tool_calls")
    if not is_objects(calls) or not all("args" in call for call in calls or ()):
        return message
    functions = [(c.get("id"), c.get("name"), as_text(c["args"])) for c in calls or ()]
    return message | {
        "tool_calls": [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in functions
        ]
    }
