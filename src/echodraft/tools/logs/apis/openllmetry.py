"""OpenLLMetry's spans, which have an attribute for each field: `gen_ai.prompt.0.content`."""

from typing import Any

from echodraft.tools.logs.apis import anthropic
from echodraft.tools.logs.apis.genai import INPUT, OUTPUT
from echodraft.tools.logs.report import Report
from echodraft.tools.logs.values import decoded, is_objects

_MESSAGE_KEYS = ("role", "content", "refusal", "reasoning_content", "tool_call_id")
# A type of content part, and a field that it must have.
_PARTS = {
    "text": "text",
    "image_url": "image_url",
    "input_audio": "input_audio",
    "image": "source",
    "document": "source",
    "tool_use": "input",
    "tool_result": "tool_use_id",
}


def is_call(attributes: dict[str, Any]) -> bool:
    return INPUT not in attributes and bool(_numbered(attributes, "gen_ai.prompt."))


def has_start(attributes: dict[str, Any]) -> bool:
    """A span with too many attributes loses its oldest, and not every exporter says so."""
    return any(key.startswith("gen_ai.prompt.0.") for key in attributes)


def to_conventions(attributes: dict[str, Any], report: Report) -> dict[str, Any]:
    """The messages and tools, under the names that the semantic conventions give them."""
    prompt = [_message(fields, "user") for fields in _numbered(attributes, "gen_ai.prompt.")]
    tools = [
        tool | {"parameters": decoded(tool.get("parameters") or tool.get("input_schema"))}
        for tool in _numbered(attributes, "llm.request.functions.")
    ]
    return {
        INPUT: [each for message in prompt for each in _with_parts(message, report)],
        OUTPUT: _answers(_numbered(attributes, "gen_ai.completion.")),
        "gen_ai.tool.definitions": tools,
    }


def _message(fields: dict[str, Any], role: str) -> dict[str, Any]:
    calls = [
        {"id": call.pop("id", ""), "type": "function", "function": call}
        for call in _numbered(fields, "tool_calls.")
    ]
    said = {key: fields[key] for key in _MESSAGE_KEYS if key in fields}
    return {"role": role, "tool_calls": calls or None} | said


def _with_parts(message: dict[str, Any], report: Report) -> list[dict[str, Any]]:
    """A list of content parts is logged as a string of JSON. Any other JSON is the text itself."""
    parts = decoded(message.get("content"))
    if not is_objects(parts) or not any(map(_is_part, parts)):
        return [message]
    request = {"messages": [message | {"content": parts}]}
    is_anthropics = anthropic.is_request(request, None)
    return (anthropic.to_chat(request, report) if is_anthropics else request)["messages"]


def _is_part(part: dict[str, Any]) -> bool:
    return any(part.get("type") == kind and key in part for kind, key in _PARTS.items())


def _answers(completions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Thinking is logged as a choice before its answer, and a filtered answer as "FILTERED"."""
    answers, thought = [], {}
    for fields in completions:
        if fields.get("role") == "thinking":
            thought = {"reasoning_content": fields.get("content")}
        elif fields.get("finish_reason") != "content_filter":
            answers.append(_message(thought | fields, "assistant"))
            thought = {}
    return answers


def _numbered(fields: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    items: dict[int, dict[str, Any]] = {}
    for key, value in fields.items():
        index, _, name = key.removeprefix(prefix).partition(".")
        if key.startswith(prefix) and index.isdecimal():
            items.setdefault(int(index), {})[name] = value
    return [items[index] for index in sorted(items)]
