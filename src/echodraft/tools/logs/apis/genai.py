"""The attributes of OpenTelemetry's semantic conventions for generative AI."""

from typing import Any

from echodraft.tools.logs.apis.conversation import Conversation, as_text, function_tools
from echodraft.tools.logs.report import Report
from echodraft.tools.logs.values import decoded, is_objects, renamed

NAME = "GenAI attributes"
INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
REQUEST_KEYS = {INPUT}

_PARAMETERS = (
    *("model", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop_sequences"),
    *("frequency_penalty", "presence_penalty", "choice.count"),
)


def is_request(request: dict[str, Any], _response: Any) -> bool:
    return INPUT in request or _has_parts(request.get("messages"))


def _has_parts(messages: Any) -> bool:
    return is_objects(messages) and "parts" in messages[0]


def to_chat(request: dict[str, Any], report: Report) -> dict[str, Any]:
    if INPUT not in request:  # another logger has kept the messages in this form
        return request | {"messages": _messages(request["messages"], report)}
    body = {name: request.get(f"gen_ai.request.{name}") for name in _PARAMETERS}
    body = renamed(body, stop_sequences="stop", **{"choice.count": "n"})
    system = decoded(request.get("gen_ai.system_instructions"))
    if isinstance(system, str):
        system = [{"type": "text", "content": system}]
    messages = decoded(request[INPUT])
    if not isinstance(messages, list):
        raise ValueError(f"{INPUT} is cut off, or is no list: {messages!r:.60}")
    messages = _messages([{"role": "system", "parts": system}] * bool(system) + messages, report)
    if request.get("gen_ai.operation.name") == "text_completion" and len(messages) == 1:
        return body | {"prompt": messages[0]["content"]}
    tools = function_tools(decoded(request.get("gen_ai.tool.definitions")), report)
    return body | {"messages": messages, "tools": tools}


def is_answer(response: Any) -> bool:
    return _has_parts([response] if isinstance(response, dict) else response)


def to_answer(response: Any, report: Report) -> list[dict[str, Any]]:
    return _messages([response] if isinstance(response, dict) else response, report)


def _messages(messages: list[dict[str, Any]], report: Report) -> list[dict[str, Any]]:
    """Older instrumentations write OpenAI's messages, which stay as they are."""
    translated = []
    for message in messages:
        conversation = Conversation(report)
        for part in message.get("parts") or ():
            _add(conversation, message["role"], part)
        translated += conversation.messages if "parts" in message else [message]
    return translated


def _add(conversation: Conversation, role: str, part: dict[str, Any]) -> None:
    match part["type"], part.get("modality"):
        case "text", _:
            conversation.text(role, part["content"])
        case "reasoning", _:
            conversation.reasoning(part["content"])
        case "tool_call", _:
            conversation.tool_call(part.get("id"), part["name"], part.get("arguments") or {})
        case "tool_call_response", _:
            conversation.start_tool_result(part.get("id"))
            conversation.text("tool", as_text(part["result" if "result" in part else "response"]))
            conversation.end_message()
        case "uri", "image":
            conversation.image(role, part["uri"])
        case "blob", "image" if part.get("mime_type"):
            conversation.image(role, f"data:{part['mime_type']};base64,{part['content']}")
        case kind, _:
            conversation.leave_out(kind)
