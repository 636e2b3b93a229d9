"""The requests to send: those of a request file, or those that a log has."""

import math
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from echodraft.tools.logs.apis.openai import NUMBERS
from echodraft.tools.logs.reader import Exchange, Reader
from echodraft.tools.logs.report import LogError, Report
from echodraft.tools.logs.values import NO_RESPONSE, is_ids

_DEEPEST = 200  # the servers' parsers, and our own encoder, give up not far below


class Request(NamedTuple):
    line: int
    body: dict[str, Any]  # for OpenAI's chat or completions route
    file: str = ""
    is_one_of_several: bool = False  # files
    title: str = ""  # of a request that comes from no file

    @property
    def name(self) -> str:
        file = f" in {self.file}" * self.is_one_of_several
        return self.title or f"the request of line {self.line}{file}"

    @property
    def is_greedy(self) -> bool:
        return bool(self.body["temperature"] == 0)


class Group(NamedTuple):
    """Requests that are sent together, and reported together.

    Attributes:
        concurrency: The most requests in flight, in place of the experiment's.
        is_dealt_out: Whether each repeat sends its own share of the requests, and none twice.
        is_reference: Whether only the baseline gets the requests, for their answers alone.
    """

    name: str
    requests: list[Request]
    repeats: int
    concurrency: int | None = None
    is_dealt_out: bool = False
    is_reference: bool = False

    def sent_in(self, repeat: int) -> list[Request]:
        if not self.is_dealt_out:
            return self.requests
        share = len(self.requests) // self.repeats
        return self.requests[repeat * share : (repeat + 1) * share]


def read_groups(
    reader: Reader, max_tokens: int, repeats: int, limit: int | None = None
) -> list[Group]:
    """Raises `LogError`. `max_tokens` is for requests that set no limit of their own."""

    def convert(exchange: Exchange) -> Iterator[tuple[str, int, Request]]:
        place, name, most = exchange.pair.place, exchange.pair.group, exchange.pair.repeats
        most = repeats if most is None else most
        if type(most) is not int or most < 1:
            raise ValueError(f'"repeats" must be a positive integer, got {most!r:.40}')
        body = _body(exchange, max_tokens, reader.report)
        request = Request(place.number, body, str(place.path), len(reader.files) > 1)
        yield "requests" if name is None else str(name), most, request

    groups: dict[str, Group] = {}
    with closing(reader.read(convert)) as requests:
        for name, most, request in islice(requests, limit):
            group = groups.get(name) or Group(name, [], repeats)
            group.requests.append(request)
            groups[name] = group._replace(repeats=min(group.repeats, most))
    if not groups:
        raise LogError(" ".join([f"{reader.name} has no request.", *reader.report.notes]))
    return list(groups.values())


def _body(exchange: Exchange, max_tokens: int, report: Report) -> dict[str, Any]:
    body = {key: value for key, value in exchange.body.items() if key != "id"}
    if exchange.scope:
        body["cache_salt"] = exchange.scope
    is_logged = exchange.pair.response is not NO_RESPONSE
    if body.get("n", 1) != 1:
        raise ValueError('"n" must be 1: repeat the request instead')
    if exchange.messages is None:
        prompt = body["prompt"]
        if not prompt or not (is_ids(prompt) or isinstance(prompt, str)):
            raise ValueError(f"the prompt must be a string or token ids, got {prompt!r:.40}")
    else:
        body.pop("prompt", None)
        is_answered = exchange.messages and exchange.messages[-1].role == "assistant"
        if is_answered and not is_logged and not body.get("continue_final_message"):
            body["messages"] = body["messages"][:-1]  # a conversation asks for its last answer
        if not body["messages"]:
            raise ValueError("there is no message to answer")
        if body.get("tools"):
            body["tools"] = [*map(_typed_tool, body["tools"])]
    _check_values(body)

    defaults: dict[str, Any] = {"temperature": 0}
    if "max_completion_tokens" not in body:
        defaults["max_tokens"] = max_tokens
    for key, value in defaults.items():
        if is_logged and key not in body:
            report.count(f"Logged requests with no {key}, sent with {value}")
    return defaults | body


def _typed_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT gives the function alone."""
    return tool if "type" in tool else {"type": "function", "function": tool.get("function", tool)}


def _check_values(body: dict[str, Any]) -> None:
    """Before any server is started, since that takes minutes."""
    for key in sorted(NUMBERS):
        if type(body.get(key, 0)) not in (int, float):
            raise ValueError(f'"{key}" must be a number, got {body[key]!r:.40}')
    level: list[Any] = [body]
    for _ in range(_DEEPEST):
        if any(type(value) is float and not math.isfinite(value) for value in level):
            raise ValueError("the request has NaN or Infinity, which JSON lacks")
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)
        )
        if not (level := [value for values in nested for value in values]):
            return
    raise ValueError("the record is nested too deeply")
