"""Read the request file."""

from pathlib import Path
from typing import Any, NamedTuple

from echodraft.logs.json_stream import LogError, bad_record, read_json
from echodraft.logs.messages import openai_form, read_messages
from echodraft.logs.records import CHAT_KEYS, OUTPUT_KEYS, PROMPT_KEYS, first_of, is_ids, request_of

_NOT_SENT = {*CHAT_KEYS, *PROMPT_KEYS, *OUTPUT_KEYS, "group", "repeats", "id", "text"}


class Request(NamedTuple):
    line: int
    body: dict[str, Any]  # for OpenAI's chat or completions route

    @property
    def is_greedy(self) -> bool:
        return bool(self.body["temperature"] == 0)


class Group(NamedTuple):
    """Requests that are sent together, and reported together."""

    name: str
    requests: list[Request]
    repeats: int


def read_groups(path: Path, max_tokens: int, repeats: int) -> list[Group]:
    """Raises `LogError`. `max_tokens` is for requests that set no limit of their own."""
    groups: dict[str, Group] = {}
    for line, record in read_json(path):
        try:
            request = Request(line, _body(record, max_tokens))
            most = record.get("repeats", repeats)
            if type(most) is not int or most < 1:
                raise ValueError(f'"repeats" must be a positive integer, got {most!r}')
        except ValueError as error:
            raise bad_record(path, line, error) from None
        name = str(record.get("group", "requests"))
        group = groups.get(name) or Group(name, [], repeats)
        group.requests.append(request)
        groups[name] = group._replace(repeats=min(group.repeats, most))
    if not groups:
        raise LogError(f"{path} has no request")
    return list(groups.values())


def _body(record: Any, max_tokens: int) -> dict[str, Any]:
    fields = request_of(record)
    body = {"temperature": 0} | {
        k: v for k, v in fields.items() if k not in _NOT_SENT and v is not None
    }
    if body.get("n", 1) != 1:
        raise ValueError('"n" must be 1: repeat the request instead')
    if not body.keys() & {"max_tokens", "max_completion_tokens"}:
        body["max_tokens"] = max_tokens
    messages = first_of(fields, CHAT_KEYS)
    if messages is None:
        prompt = first_of(fields, PROMPT_KEYS)
        if not prompt or not (is_ids(prompt) or isinstance(prompt, str)):
            raise ValueError(f"the prompt must be a string or token ids, got {prompt!r:.40}")
        return body | {"prompt": prompt}
    roles = [message.role for message in read_messages(messages)]
    # A recorded conversation asks for its last answer again.
    asked = messages[:-1] if roles[-1:] == ["assistant"] else messages
    if not asked:
        raise ValueError("there is no message to answer")
    return body | {"messages": [openai_form(message) for message in asked]}
