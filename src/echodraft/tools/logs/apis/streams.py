"""Put a streamed answer together, from server-sent events or from a list of chunks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from echodraft.tools.logs.apis import anthropic, openai, responses
from echodraft.tools.logs.values import is_objects

_FIELD = r"(?:data|event|id|retry)?:"
_SSE = re.compile(rf"[\s\ufeff]*(?:{_FIELD}[^\r\n]*[\r\n]+)*?data: ?(\{{|\[DONE\])")
_STARTS_A_LINE = re.compile(rf"\s*($|{_FIELD})")
_BETWEEN = re.compile(r"(?:\s|\[DONE\])*")
_ANTHROPIC_EVENTS = ("message_start", "content_block_")
_DECODER = json.JSONDecoder()


def events_in(chunks: list[Any]) -> list[dict[str, Any]]:
    """The events in a list of objects or of texts, or none if it is no stream."""
    if all(isinstance(chunk, str) for chunk in chunks):
        # A logger keeps either the lines, or the pieces in which the network delivered them.
        text = ("\n" if all(map(_STARTS_A_LINE.match, chunks)) else "").join(chunks)
        if _SSE.match(text):
            return _parse_sse(text)
        try:
            chunks = list(_values(text))
        except (ValueError, RecursionError):
            return []
    events = [chunk for chunk in chunks if chunk != "[DONE]"]
    return events if is_objects(events) and any(map(_is_event, events)) else []


def assemble(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The response that the request would have had without streaming."""
    kinds = [str(event.get("type")) for event in events]
    if any("choices" in event for event in events):
        if any("message" in choice for event in events for choice in event.get("choices") or ()):
            return {"choices": [choice for event in events for choice in event["choices"]]}
        return openai.from_stream(events)
    if any(kind.startswith("response.") for kind in kinds):
        return responses.from_stream(events)
    if any(kind.startswith(_ANTHROPIC_EVENTS) for kind in kinds):
        return anthropic.from_stream(events)
    if all(not event or "error" in event or event.get("type") == "ping" for event in events):
        return {}
    raise ValueError(f"the stream is not OpenAI's or Anthropic's: {events[0]!r:.60}")


def _is_event(event: dict[str, Any]) -> bool:
    choices = event.get("choices")
    if is_objects(choices):
        return bool((choices or [{}])[0].keys() & {"delta", "message", "index", "finish_reason"})
    return str(event.get("type")).startswith(("response.", *_ANTHROPIC_EVENTS))


def _parse_sse(text: str) -> list[dict[str, Any]]:
    # Only these end a line: `splitlines` knows more, which the model may have written.
    lines = re.split(r"\r\n?|\n", text.lstrip("\ufeff \r\n"))
    data = "\n".join(line.removeprefix("data:") for line in lines if line.startswith("data:"))
    try:
        return list(_values(data)) or [{}]
    except ValueError:
        raise ValueError("the stream is cut off inside an event, or an event is not JSON") from None


def _values(text: str) -> Iterator[Any]:
    at = 0
    while (gap := _BETWEEN.match(text, at)) and gap.end() < len(text):
        value, at = _DECODER.raw_decode(text, gap.end())
        yield value
