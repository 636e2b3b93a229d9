"""LiteLLM's standard logging payload, and the rows of its spend logs."""

from collections.abc import Iterator
from typing import Any

from echodraft.tools.logs.forms.base import Form, Pair
from echodraft.tools.logs.report import Place
from echodraft.tools.logs.scopes import scope_fields
from echodraft.tools.logs.values import decoded, is_objects, unwrapped

_GENERATING = ("completion", "text_completion", "responses", "anthropic_messages")


class LiteLlm(Form):
    NAME = "LiteLLM"

    def matches(self, record: Any) -> bool:
        marks = "model_parameters", "proxy_server_request", "startTime"
        return (
            isinstance(record, dict) and "call_type" in record and any(m in record for m in marks)
        )

    def read(self, place: Place, record: dict[str, Any]) -> Iterator[Pair]:
        call = str(record["call_type"] or "completion").strip().lower()
        call = call if call in _GENERATING else call.removeprefix("a")  # for an async call
        if call not in _GENERATING:
            self.report.count(f"LiteLLM calls of type {record['call_type']!r:.40}, left out")
        elif str(record.get("cache_hit")).lower() == "true":
            self.report.count("Answers from LiteLLM's cache, which reached no server, left out")
        elif record.get("status") == "failure" and not _has_request(record):
            self.report.count("Records with no answer")
        else:
            has_none = record.get("status") == "failure" or record.get("response") == "{}"
            response = None if has_none else record.get("response")
            yield Pair(place, self._request(record, call), response, scope=scope_fields(record))

    def _request(self, record: dict[str, Any], call: str) -> dict[str, Any]:
        if not _has_request(record):
            raise ValueError("it has no messages. Set store_prompts_in_spend_logs in LiteLLM")
        if body := unwrapped(record.get("proxy_server_request")):
            return self.request_fields(body)
        fields = self.request_fields(decoded(record.get("model_parameters")) or {})
        fields["model"] = record.get("model_group") or record.get("model")
        messages = decoded(record["messages"])
        if not is_objects(messages):
            messages = [{"role": "user", "content": record["messages"]}]
        if call == "text_completion" and len(messages) == 1:
            return fields | {"prompt": messages[0]["content"]}
        return fields | {"input" if call == "responses" else "messages": messages}


def _has_request(record: dict[str, Any]) -> bool:
    return bool(decoded(record.get("messages")) or unwrapped(record.get("proxy_server_request")))
