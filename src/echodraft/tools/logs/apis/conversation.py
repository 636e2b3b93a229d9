"""Build OpenAI messages from the blocks, items or parts that other APIs have."""

import json
from typing import Any

from echodraft.tools.logs.report import Report
from echodraft.tools.logs.values import present


class Conversation:
    """What one role says in a row becomes one message, until `end_message`."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._messages: list[dict[str, Any]] = []
        self._is_open = False

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [message | {"content": _content(message["content"])} for message in self._messages]

    def text(self, role: str, text: str) -> None:
        self.part(role, {"type": "text", "text": text})

    def image(self, role: str, url: str) -> None:
        self.part(role, {"type": "image_url", "image_url": {"url": url}})

    def part(self, role: str, part: dict[str, Any]) -> None:
        self.message(role)["content"].append(part)

    def reasoning(self, text: str) -> None:
        message = self.message("assistant")
        message["reasoning_content"] = message.get("reasoning_content", "") + text

    def tool_call(self, call_id: str | None, name: str, arguments: Any) -> None:
        function = {"name": name, "arguments": as_text(arguments)}
        call = {"id": call_id or "", "type": "function", "function": function}
        self.message("assistant").setdefault("tool_calls", []).append(call)

    def start_tool_result(self, call_id: str | None) -> None:
        """Its content follows, in the role "tool"."""
        self.end_message()
        self.message("tool")["tool_call_id"] = call_id or ""

    def leave_out(self, kind: object) -> None:
        self.report.count(f"Parts of type {kind!r:.40}, left out")

    def end_message(self) -> None:
        self._is_open = False

    def message(self, role: str) -> dict[str, Any]:
        if not self._is_open or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        self._is_open = True
        return self._messages[-1]


def _content(parts: list[dict[str, Any]]) -> Any:
    if len(parts) == 1 and parts[0].get("type") == "text":
        return parts[0]["text"]
    return parts or ""


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def function_tools(tools: Any, report: Report) -> list[dict[str, Any]] | None:
    """OpenAI's form of tools that are given flat. Those that the provider runs have none."""
    kept = []
    for tool in tools or ():
        schema = tool.get("parameters") or tool.get("input_schema")
        if "function" in tool:
            kept.append(tool)
        elif schema or tool.get("type") in (None, "function", "custom"):
            fields = {"name": tool["name"], "description": tool.get("description")}
            function = present(fields | {"parameters": schema, "strict": tool.get("strict")})
            kept.append({"type": "function", "function": function})
        else:
            report.count(f"Tools of type {tool['type']!r:.40}, left out")
    return kept or None


def named_tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def json_schema(form: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in form.items() if key != "type"}
    return {"type": "json_schema", "json_schema": {"name": "response", **fields}}
