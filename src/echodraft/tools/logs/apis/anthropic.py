"""Anthropic's Messages API."""

from typing import Any

from echodraft.tools.logs.apis.conversation import (
    Conversation,
    function_tools,
    json_schema,
    named_tool,
)
from echodraft.tools.logs.report import Report
from echodraft.tools.logs.values import is_objects, renamed

NAME = "Anthropic Messages"
REQUEST_KEYS = {"stop_sequences", "thinking", "output_config", "anthropic_version"}

_OWN_BLOCKS = (
    *("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"),
    *("document", "search_result"),
)
_NOT_SENT = {*REQUEST_KEYS, "system", "metadata", "cache_control", "container", "service_tier"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def _has_own_blocks(content: Any) -> bool:
    return is_objects(content) and any(
        block.get("type") in _OWN_BLOCKS or block.get("source") for block in content
    )


def _is_body(response: Any) -> bool:
    return isinstance(response, dict) and response.get("type") == "message"


def is_request(request: dict[str, Any], response: Any) -> bool:
    messages, tools = request.get("messages"), request.get("tools")
    return is_objects(messages) and bool(
        (_is_body(response) and "stop_reason" in response)
        or (request.get("system") and "max_tokens" in request)
        or isinstance(request.get("system"), list)
        or any(request.get(key) for key in ("stop_sequences", "anthropic_version"))
        or (is_objects(tools) and any("input_schema" in tool for tool in tools or ()))
        or any(_has_own_blocks(message.get("content")) for message in messages or ())
    )


def to_chat(request: dict[str, Any], report: Report) -> dict[str, Any]:
    body = renamed(request, stop_sequences="stop")
    body = {key: value for key, value in body.items() if key not in _NOT_SENT}
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    body["messages"] = _messages(system + request["messages"], report)
    body["tools"] = function_tools(request.get("tools"), report)
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and "function" not in choice:
        kind = choice["type"]
        body["tool_choice"] = named_tool(choice["name"]) if kind == "tool" else _TOOL_CHOICES[kind]
        if choice.get("disable_parallel_tool_use"):
            body["parallel_tool_calls"] = False
    if not body["tools"]:
        body["tool_choice"] = None
    if form := (request.get("output_config") or {}).get("format"):
        body["response_format"] = json_schema(form)
    if request.get("thinking"):
        report.unused("thinking")
    return body


def with_prefill(body: dict[str, Any]) -> dict[str, Any]:
    """In this API the model continues a last message of its own, with no option to say so."""
    if body["messages"] and body["messages"][-1]["role"] == "assistant":
        return body | {"continue_final_message": True, "add_generation_prompt": False}
    return body


def is_answer(response: Any) -> bool:
    """A message, or its blocks alone."""
    if isinstance(response, dict):
        return _is_body(response) or _has_own_blocks(response.get("content"))
    return is_objects(response) and response[0].get("type") in ("text", *_OWN_BLOCKS)


def to_answer(response: Any, report: Report) -> list[dict[str, Any]]:
    content = response["content"] if isinstance(response, dict) else response
    return _messages([{"role": "assistant", "content": content}], report)


def _messages(messages: list[dict[str, Any]], report: Report) -> list[dict[str, Any]]:
    translated = []
    for message in messages:
        if is_objects(message.get("content")):
            conversation = Conversation(report)
            _add(conversation, message["role"], message["content"])
            translated += [message | each for each in conversation.messages]
        else:
            translated.append(message)
    return translated


def _add(conversation: Conversation, role: str, content: Any) -> None:
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        match block["type"], block.get("source"):
            case "text", _:
                conversation.text(role, block["text"])
            case "thinking", _:
                conversation.reasoning(block["thinking"])
            case "tool_use", _:
                conversation.tool_call(block.get("id"), block["name"], block["input"])
            case "tool_result", _:
                conversation.start_tool_result(block["tool_use_id"])
                _add(conversation, "tool", block.get("content") or "")
                conversation.end_message()
            case "search_result", _:
                _add(conversation, role, block["content"])
            case (
                "document",
                {"type": "text", "data": inner} | {"type": "content", "content": inner},
            ):
                _add(conversation, role, inner)
            case "image", {"type": "base64", "media_type": media_type, "data": data}:
                conversation.image(role, f"data:{media_type};base64,{data}")
            case "image", {"type": "url", "url": url}:
                conversation.image(role, url)
            case "image_url", _:
                conversation.part(role, block)
            case kind, _:
                conversation.leave_out(kind)


def from_stream(events: list[dict[str, Any]]) -> dict[str, Any]:
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif event.get("type") == "content_block_delta" and event["delta"]["type"] in _DELTAS:
            if event["index"] not in blocks:
                raise ValueError("the start of the stream is missing")
            block, key = blocks[event["index"]], _DELTAS[event["delta"]["type"]]
            block[key] = block.get(key, "") + event["delta"][key]
    for block in blocks.values():
        block["input"] = block.get("partial_json") or block.get("input")
    return {"type": "message", "content": [*blocks.values()]} if blocks else {}
