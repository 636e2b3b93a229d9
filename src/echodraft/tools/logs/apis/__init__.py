"""Translate each API's requests and responses into OpenAI's chat and completions form.

A request and its response are recognised apart, since gateways translate one and not the other.
"""

import re
from typing import Any

from echodraft.tools.logs.apis import anthropic, genai, openai, responses, streams
from echodraft.tools.logs.report import Report
from echodraft.tools.logs.reprs import check_answer
from echodraft.tools.logs.values import (
    NO_RESPONSE,
    decoded,
    first_of,
    is_ids,
    is_objects,
    unwrapped,
)

# Each has NAME, REQUEST_KEYS, is_request, to_chat, is_answer and to_answer.
_TRANSLATED = genai, responses, anthropic
REQUEST_KEYS = openai.REQUEST_KEYS.union(*(api.REQUEST_KEYS for api in _TRANSLATED))

_BODY_MARKS = (
    {"status_code", "body"},
    {"object", "message", "code"},  # an engine's error
    {"meta_info"},  # SGLang's /generate
    {"model", "done"},  # Ollama
    {"candidates", "usageMetadata"},  # Gemini, which is then refused
)
_STREAM_MARKS = "choices", "content_block_delta", "response.output"
_BROKEN_BODY = re.compile(
    r"""\s*((ChatCompletion\w*|ModelResponse\w*|Completion|Response|Message)\(id=|b?['"]?[\[{].*?(
        ['"]object\\?['"]:\s*\\?['"](chat\.completion|text_completion|response)
        |['"]choices['"]:\s*\[\s*\{.*?['"](message|delta|finish_reason)['"]
        |['"]role['"]:\s*['"]assistant['"]))""",
    re.DOTALL | re.VERBOSE,
)
_BURIED_BODY = re.compile(
    r'"object\\?":\s*\\?"chat\.completion|data: ?\{.*("choices\\?"|content_block_|response\.output)'
)


def is_embedding(request: Any, response: Any) -> bool:
    if not isinstance(request, dict) or "input" not in request:
        return False
    body = unwrapped(response)
    return "encoding_format" in request or (isinstance(body, dict) and body.get("object") == "list")


def read_request(request: Any, response: Any, report: Report) -> tuple[str, dict[str, Any]]:
    """The API's name, and the request as a body for OpenAI's chat or completions route."""
    if not isinstance(request, dict):
        raise ValueError(f"the request must be an object, got {request!r:.40}")
    request = {key: decoded(v) if key in openai.NESTED_KEYS else v for key, v in request.items()}
    answered = unwrapped(response)
    for api in _TRANSLATED:
        if api.is_request(request, answered):
            body = openai.body_of(api.to_chat(request, report))
            may_have_prefill = api is anthropic and response is not NO_RESPONSE
            return api.NAME, anthropic.with_prefill(body) if may_have_prefill else body
    body = openai.body_of(request)
    return openai.name_of(request, body), body


def read_answers(response: Any, report: Report, is_body: bool = True) -> list[Any]:
    """Each choice as text, token ids or a list of OpenAI messages. A failed request has none.

    `is_body` is false for a field that usually holds the model's own text, which may be JSON.
    """
    if response is None or response in ("", [], {}):
        return []
    if isinstance(response, str):
        return _from_text(response, report, is_body)
    if is_ids(response):
        return [response]
    if isinstance(response, list) and (events := streams.events_in(response)):
        return read_answers(streams.assemble(events), report)
    for api in _TRANSLATED:
        if api.is_answer(response):
            return [answer] if (answer := api.to_answer(response, report)) else []
    if is_objects(response):
        return [response]
    if not isinstance(response, dict):
        raise ValueError(f"expected text, token ids, messages or chunks, got {response!r:.40}")
    return _from_object(response, report)


def _from_object(response: dict[str, Any], report: Report) -> list[Any]:
    if has_failed(response):
        return []
    if "body" in response:
        return read_answers(response["body"], report)
    if "role" in response or response.keys() & {"content", "tool_calls"}:
        return [[{"role": "assistant", **response}]]
    for key in (*openai.OUTPUT_KEYS, "message", "token_ids", "text"):
        if response.get(key) is None:
            continue
        if key != "choices":
            return read_answers(response[key], report, is_body=key == "response")
        choices = decoded(response[key])
        if choices != [] and not is_objects(choices):
            raise ValueError('"choices" must be a list of objects')
        if any("delta" in choice and "message" not in choice for choice in choices):
            raise ValueError("the response is one chunk of a stream, and not the whole answer")
        return [answer for choice in choices for answer in _from_choice(choice, report)]
    if response.keys() & {*openai.OUTPUT_KEYS, "message"}:
        return []
    raise ValueError(
        f'a response needs "choices", a "message" or a "text"; found {", ".join(response):.80}. '
        "--response-field names the answer's place"
    )


def _from_choice(choice: dict[str, Any], report: Report) -> list[Any]:
    answer = first_of(choice, ("message", "token_ids", "text"))
    if isinstance(answer, str):
        return [answer]
    return read_answers(choice if answer is None else answer, report)


def has_failed(fields: dict[str, Any]) -> bool:
    status = str(first_of(fields, ("status_code", "status")))
    is_error = fields.get("error") and not first_of(fields, openai.OUTPUT_KEYS)
    return bool(is_error or fields.get("object") == "error" or re.fullmatch(r"[45]\d\d", status))


def _from_text(text: str, report: Report, is_body: bool) -> list[Any]:
    """A body that was logged as text must not count as what the model wrote."""
    value = decoded(text)
    if _is_envelope(value, is_body):
        return read_answers(value, report)
    may_be_stream = is_body or any(mark in text for mark in _STREAM_MARKS)
    if may_be_stream and (
        events := streams.events_in(value if isinstance(value, list) else [text])
    ):
        return read_answers(streams.assemble(events), report)
    if value is text and _BROKEN_BODY.match(text[:1000]):
        raise ValueError(f"the response is cut off, or is not JSON: {text!r:.60}")
    if is_body and _BURIED_BODY.search(text[:1000]):
        raise ValueError(
            f"the response holds a body or a stream among other things: {text!r:.60}. "
            "--response-field names its place"
        )
    if value is not text:
        report.count("Answers in JSON, taken as the model's own text (else see --response-field)")
    else:
        check_answer(text, is_body, report)
    return [text]


def _is_envelope(value: Any, is_body: bool) -> bool:
    first = value[0] if is_objects(value) else value
    if not isinstance(first, dict):
        return False
    if is_objects(first.get("choices")):
        return is_body or bool(first["choices"][0].keys() & {"message", "delta", "finish_reason"})
    if first.get("role") == "assistant" or first.get("object") in ("response", "chat.completion"):
        return True
    if responses.is_answer(value) and ("id" in first or "call_id" in first):
        return True
    is_marked = any(first.keys() >= marks for marks in _BODY_MARKS)
    is_error = "error" in first and (len(first) == 1 or isinstance(first["error"], dict))
    return is_body and (is_marked or is_error or anthropic.is_answer(value))
