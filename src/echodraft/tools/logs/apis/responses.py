"""OpenAI's Responses API."""

from typing import Any

from echodraft.tools.logs.apis.conversation import (
    Conversation,
    function_tools,
    json_schema,
    named_tool,
)
from echodraft.tools.logs.report import Report
from echodraft.tools.logs.values import decoded, first_of, is_objects, renamed

NAME = "OpenAI Responses"
REQUEST_KEYS = {
    *("input", "instructions", "max_output_tokens", "previous_response_id"),
    *("reasoning", "text"),
}

_CALLS = ("function_call", "custom_tool_call")
_ANSWER_ITEMS = ("reasoning", *_CALLS)
_ELSEWHERE = ("previous_response_id", "conversation", "prompt")
_NOT_SENT = {*REQUEST_KEYS, *_ELSEWHERE, "background", "include", "store", "truncation"}


def _is_body(response: Any) -> bool:
    return isinstance(response, dict) and response.get("object") == "response"


def is_request(request: dict[str, Any], response: Any) -> bool:
    """An "input" alone is not enough: data sets have one beside an "instruction"."""
    if request.get("input") is None or isinstance(request.get("prompt"), str | list):
        return False
    if first_of(request, ("messages", "conversations")) or "instruction" in request:
        return False
    has_items = is_objects(decoded(request["input"]))
    return has_items or _is_body(response) or bool(request.keys() & {"model", "instructions"})


def to_chat(request: dict[str, Any], report: Report) -> dict[str, Any]:
    conversation = Conversation(report)
    if request.get("instructions"):
        conversation.text("system", request["instructions"])
        conversation.end_message()
    items = decoded(request["input"])
    if not (is_objects(items) and items[0].keys() & {"role", "type"}):
        items = request["input"]
    _add_items(
        conversation, [{"role": "user", "content": items}] if isinstance(items, str) else items
    )
    if first_of(request, _ELSEWHERE):
        report.count("Requests without their earlier turns or prompt, which the server kept")

    body = renamed(request, max_output_tokens="max_tokens")
    body = {key: value for key, value in body.items() if key not in _NOT_SENT}
    body["tools"] = function_tools(request.get("tools"), report)
    choice = body.get("tool_choice")
    if isinstance(choice, dict):
        body["tool_choice"] = named_tool(choice["name"]) if "name" in choice else choice.get("mode")
    if not body["tools"]:
        body["tool_choice"] = None
    if body.get("top_logprobs"):
        body["logprobs"] = True
    if effort := (request.get("reasoning") or {}).get("effort"):
        body["reasoning_effort"] = effort
    if form := (request.get("text") or {}).get("format"):
        body["response_format"] = json_schema(form) if form["type"] == "json_schema" else form
    return body | {"messages": conversation.messages}


def _is_item(item: dict[str, Any]) -> bool:
    kind, content = str(item.get("type")), item.get("content")
    if kind == "message":
        return is_objects(content) and (content or [{}])[0].get("type") in (
            "output_text",
            "refusal",
        )
    return kind in _ANSWER_ITEMS


def is_answer(response: Any) -> bool:
    """A response, its items, or one of them."""
    items = [response] if isinstance(response, dict) else response
    return _is_body(response) or (is_objects(items) and any(map(_is_item, items)))


def to_answer(response: Any, report: Report) -> list[dict[str, Any]]:
    conversation = Conversation(report)
    items = response.get("output") or [] if _is_body(response) else response
    _add_items(conversation, [items] if isinstance(items, dict) else items)
    return conversation.messages


def _add_items(conversation: Conversation, items: list[dict[str, Any]]) -> None:
    for item in items:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "message":
            _add_content(conversation, item["role"], item["content"])
            if item["role"] != "assistant":
                conversation.end_message()
        elif kind in _CALLS:
            arguments = first_of(item, ("arguments", "input"))
            conversation.tool_call(item.get("call_id"), item["name"], arguments or "")
        elif kind in (f"{call}_output" for call in _CALLS):
            conversation.start_tool_result(item["call_id"])
            _add_content(conversation, "tool", item["output"])
        elif kind == "reasoning":
            if not item.get("content"):
                conversation.report.count("Reasoning that the log has only as a summary, if at all")
            for part in item.get("content") or item.get("summary") or ():
                conversation.reasoning(part["text"])
        else:
            conversation.leave_out(kind)


def _add_content(conversation: Conversation, role: str, content: Any) -> None:
    for part in [{"text": content}] if isinstance(content, str) else content:
        if (text := first_of(part, ("text", "refusal"))) is not None:
            conversation.text(role, text)
        elif part["type"] == "input_image" and part.get("image_url"):
            conversation.image(role, part["image_url"])
        else:
            conversation.leave_out(part["type"])


def from_stream(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The last event repeats the whole response. A stream that broke off has its finished items."""
    last: dict[str, Any] = next((e["response"] for e in reversed(events) if e.get("response")), {})
    items: list[dict[str, Any]] = []
    deltas: list[str] = []
    for event in events:
        if event.get("type") == "response.output_item.done":
            items.append(event["item"])
            deltas.clear()
        elif event.get("type") == "response.output_text.delta":
            deltas.append(event["delta"])
    items += [{"role": "assistant", "content": "".join(deltas)}] * bool(deltas)
    return {"object": "response", "output": last.get("output") or items}
