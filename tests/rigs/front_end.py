"""Stream from an engine's real front end, in this process, while a script stands in for the model.

`vllm_front_end` and `sglang_front_end` put the script behind each engine's HTTP routes.
"""

import asyncio
import json
import random
import re
from dataclasses import dataclass, field
from itertools import zip_longest

import httpx

from tests.rigs.answers import CALLS, SCHEMA

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_QUESTION = [{"role": "user", "content": "What is the weather?"}]
_NAMES = [name for name, _ in CALLS]
_TOOL = {"description": "Asks about a city.", "parameters": SCHEMA}
_BODIES = {
    CHAT: {
        "messages": _QUESTION,
        "tools": [{"type": "function", "function": {"name": n, **_TOOL}} for n in _NAMES],
    },
    RESPONSES: {
        "input": _QUESTION,
        "tools": [{"type": "function", "name": name, **_TOOL} for name in _NAMES],
    },
    MESSAGES: {
        "messages": _QUESTION,
        "max_tokens": 1000,
        "tools": [{"name": name, "input_schema": SCHEMA} for name in _NAMES],
    },
}
# Ids and times differ from one response to the next.
_INCIDENTAL = re.compile(r"(.*_)?id|created(_at)?|completed_at|signature")


def request_body(route, **fields):
    """A streamed request that offers two tools. A field that is `None` is left out."""
    body = {"model": "rig", "stream": True, **_BODIES.get(route, {}), **fields}
    return {name: value for name, value in body.items() if value is not None}


def read_events(text):
    def without_incidentals(pairs):
        return {key: value for key, value in pairs if not _INCIDENTAL.fullmatch(key)}

    return [
        json.loads(line.removeprefix("data: "), object_pairs_hook=without_incidentals)
        for line in text.split("\n")
        if line.startswith("data: {")
    ]


@dataclass
class Answer:
    """What a client makes of a stream. A call is its name and the text of its arguments."""

    reasoning: str = ""
    content: str = ""
    calls: dict = field(default_factory=dict)
    finish_reason: str | None = None

    def add_to_call(self, index, name, arguments):
        before = self.calls.get(index, ("", ""))
        self.calls[index] = (name or before[0], before[1] + (arguments or ""))

    def has_call(self, name, city):
        spellings = {json.dumps(city), json.dumps(city, ensure_ascii=False)}
        return any(
            called == name and any(spelling in arguments for spelling in spellings)
            for called, arguments in self.calls.values()
        )


def of_choice(events, index):
    """The events of one of a chat's choices. Those of several choices interleave in any order."""
    return [each for each in events if any(c["index"] == index for c in each.get("choices", ()))]


def assert_same_events(events, expected):
    for got, right in zip_longest(events, expected):
        assert got == right, f"{got}\nin place of\n{right}"


def assemble(events):
    """The answer in the events of any of the three routes."""
    answer = Answer()
    for event in events:
        assert "error" not in event, event
        for choice in event.get("choices", ()):
            _add_chat_delta(answer, choice)
        kind = event.get("type", "")
        if kind.startswith("content_block"):
            part = event.get("content_block") or event.get("delta", {})
            answer.reasoning += part.get("thinking") or ""
            answer.content += part.get("text") or ""
            if part.get("name") or part.get("partial_json"):
                answer.add_to_call(event["index"], part.get("name"), part.get("partial_json"))
        elif kind == "response.reasoning_text.delta":
            answer.reasoning += event["delta"]
        elif kind == "response.output_text.delta":
            answer.content += event["delta"]
        elif kind == "response.output_item.done" and "arguments" in (item := event["item"]):
            answer.add_to_call(event["output_index"], item["name"], item["arguments"])
    return answer


def _add_chat_delta(answer, choice):
    delta = choice["delta"]
    answer.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
    answer.content += delta.get("content") or ""
    answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        answer.add_to_call(call["index"], function.get("name"), function.get("arguments"))


@dataclass
class Script:
    """The tokens of an answer, and how the engine delivers them.

    With no seed a step has one token. With one, it has from 1 to 17 after the first. If the
    front end `lags`, it reads nothing until the last step has come.
    """

    token_ids: list
    seed: int | None = None
    lags: bool = False
    is_aborted: bool = False  # on SGLang, after its last token

    def steps(self, choice=0):
        lengths, start, length = random.Random(f"{self.seed} {choice}"), 0, 1
        while start < len(self.token_ids):
            yield self.token_ids[start : start + length]
            start += length
            length = 1 if self.seed is None else lengths.randint(1, 17)


def logprob_of(position):
    return -(position + 1) / 64


class FrontEnd:
    """An engine's subclass sets `app` and `tokenizer`, and plays `script` in tasks of `scripts`."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()

    def stream(self, route, body, script, *, ours):
        """The response's events, from a server with echodraft or from one with no speculation."""
        self.script = script
        self.speculate(ours)
        response = self.loop.run_until_complete(asyncio.wait_for(self._post(route, body), 30))
        assert response.status_code == 200, response.text
        return read_events(response.text)

    async def _post(self, route, body):
        transport = httpx.ASGITransport(self.app)
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        async with asyncio.TaskGroup() as self.scripts, client:
            return await client.post(route, json=body)

    def close(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()

    def assert_streams_as_plain(self, route, body, token_ids):
        """Whatever the steps hold, the events are those of plain decoding. Returns these."""
        plain = self.stream(route, body, Script(token_ids), ours=False)
        for script in Script(token_ids, seed=1), Script(token_ids, seed=2, lags=True):
            events = self.stream(route, body, script, ours=True)
            if (choices := body.get("n", 1)) == 1:
                assert_same_events(events, plain)
            for index in range(choices):
                assert_same_events(of_choice(events, index), of_choice(plain, index))
            assert events[-1].get("usage") == plain[-1].get("usage")
        return plain
