"""Detect a record's format, and extract its prompt and its outputs."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from echodraft.logs.messages import Message, read_message, read_messages

Text = str | list[int]

CHAT_KEYS = ("messages", "conversations", "conversation")
_PROMPT_ID_KEYS = ("prompt_token_ids", "prompt_ids", "input_ids")
PROMPT_KEYS = (*_PROMPT_ID_KEYS, "prompt")
_OUTPUT_ID_KEYS = ("output_token_ids", "output_ids", "completion_token_ids", "completion_ids")
OUTPUT_KEYS = (*_OUTPUT_ID_KEYS, "completion", "output", "response", "choices")

_FORMATS = (
    'expected "messages", "conversations", "request" and "response", "prompt" and "completion", '
    'or "prompt_token_ids" and "output_token_ids"'
)


class Chat(NamedTuple):
    """Each assistant message from `first_generated` on is a request."""

    messages: list[Message]
    first_generated: int
    tools: Any


class Completion(NamedTuple):
    """One request that goes through no chat template."""

    prompt: Text
    output: Text


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def request_of(record: Any) -> dict[str, Any]:
    """The request's own fields. They may be the record's, or stand under "request" or "body"."""
    if not isinstance(record, dict):
        raise ValueError(f"a record must be an object, got {record!r:.40}")
    request = _unwrap(record.get("request", record))
    if not isinstance(request, dict):
        raise ValueError(f'"request" must be an object, got {request!r:.40}')
    if request is not record and "text" in request:  # SGLang's /generate
        request = {"prompt": request["text"], **request}
    if first_of(request, CHAT_KEYS + PROMPT_KEYS) is None:
        raise ValueError(f"{_FORMATS}; found {', '.join(map(json.dumps, request)) or 'no key':.80}")
    return request


def read_record(record: dict[str, Any], request: dict[str, Any]) -> Iterator[Chat | Completion]:
    """`request` is `request_of(record)`. Raises `ValueError`. No answer yields nothing."""
    prompt, messages = first_of(request, PROMPT_KEYS), first_of(request, CHAT_KEYS)
    if messages is None and isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        messages = prompt
    is_pair = "request" in record or any(key in record for key in OUTPUT_KEYS)
    if messages is None:
        if not is_pair:
            raise ValueError('the prompt has no "completion" or "output_token_ids"')
        yield from (Completion(_text(prompt), _text(output)) for output in _outputs(record))
        return

    history = read_messages(messages)
    if isinstance(request.get("system"), str) and request["system"]:
        history.insert(0, Message("system", request["system"]))
    tools = request.get("tools") or None
    if isinstance(tools, str):  # as ShareGPT has them
        tools = json.loads(tools)
    if not is_pair:
        yield Chat(history, 0, tools)
    # A pair's earlier answers have records of their own.
    for output in _outputs(record):
        if isinstance(output, dict | str):
            answer = output if isinstance(output, dict) else {"content": output}
            yield Chat(
                [*history, read_message({"role": "assistant", **answer})], len(history), tools
            )
        elif prompt is not None and prompt is not messages and is_ids(output):
            yield Completion(_text(prompt), output)
        else:
            yield Chat(history + read_messages(output), len(history), tools)


def _outputs(record: dict[str, Any]) -> list[Any]:
    """Each answer, as text, ids, a message or a list of messages."""
    key = next((key for key in OUTPUT_KEYS if record.get(key) is not None), None)
    if key is None:
        return []
    if key == "choices":
        choices = record[key]
        if not isinstance(choices, list) or not all(isinstance(c, dict) for c in choices):
            raise ValueError('"choices" must be a list of objects')
        return [_answer(choice) for choice in choices]
    if key != "response":
        return [record[key]]
    response = _unwrap(record[key]) if record.keys() & {"request", "body"} else record[key]
    if not isinstance(response, dict):
        return [response]
    if any(key in response for key in OUTPUT_KEYS):
        return _outputs(response)
    return [] if response.get("error") or response.get("object") == "error" else [_answer(response)]


def _answer(fields: dict[str, Any]) -> Any:
    if "role" in fields or "content" in fields:
        return fields
    answer = first_of(fields, ("message", "token_ids", "text"))
    if answer is None:
        raise ValueError('a response needs "choices", a "message" or a "text"')
    return answer


def _unwrap(value: Any) -> Any:
    """Proxies log a body as a string of JSON, and batch files put it under "body"."""
    value = _from_json(value)
    return _from_json(value["body"]) if isinstance(value, dict) and "body" in value else value


def _from_json(value: Any) -> Any:
    """What a string holds, if that is a request or a response. An answer may be JSON too."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else None
    except (ValueError, RecursionError):
        return value
    if isinstance(parsed, dict):
        return parsed if parsed.keys() & {*CHAT_KEYS, *PROMPT_KEYS, "choices", "error"} else value
    return value


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _text(value: Any) -> Text:
    if isinstance(value, str):
        return value
    if not is_ids(value):
        raise ValueError(f"expected a string or a list of token ids, got {value!r:.40}")
    if value and not -(1 << 31) < min(value) <= max(value) < 1 << 31:
        raise ValueError("a token id does not fit in 32 bits")
    return value
