"""A seeded fuzz of the request fields that echodraft adds, for either engine's server.

Each request must get the text that plain decoding gives without the field, or a 400 that names the
field. A stream counts as refused only if its status says so.
"""

import json
import random
import urllib.error
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from echodraft.drafting.prediction import MAX_PREDICTION_TOKENS
from echodraft.plugin.prediction import CHAT_FIELD, KEY, MAX_PREDICTION_CHARACTERS

_IDS = [0, 1, 97, 255]  # which every vocabulary has
_NO_IDS = [-1, -2, 10**6, 2**31 - 1, 2**31, 2**32 + 5, 2**63 - 1, 2**63, 2**64, -(2**63) - 1]
_OTHER_SCALARS = [None, True, False, 1.0, 1.5, 1e300, "7"]
_TEXTS = ["", " red fox, blue", "\0", "<|end|><|im_end|>", "\N{FOX FACE}\u202e", "a\ud800"]
_HUGE = [
    "a" * (MAX_PREDICTION_CHARACTERS + 1),
    [1] * MAX_PREDICTION_TOKENS,
    [1] * (MAX_PREDICTION_TOKENS + 1),
]
# Every route gets these, streamed and not, before the random ones.
_ALWAYS = [[5, 2**63], [5, 10**6], "a\ud800", " red fox, blue"]


class Route(NamedTuple):
    """`body` has no field of ours. `place` returns what a value adds to it."""

    path: str
    body: dict
    place: Callable
    field: str = KEY
    streams: bool = True
    batches: tuple = ({},)  # further fields, of which a request takes one set


def openai_routes(common, container):
    """The routes that both engines have. `container` is the engine's field for extra parameters."""
    chat = common | {"messages": [{"role": "user", "content": "Count."}], "max_tokens": 3}
    completion = common | {"prompt": " red fox,", "max_tokens": 3}

    def as_parameter(value):
        return {container: {KEY: value}}

    several = {}, {"n": 2, "temperature": 1, "top_k": 1}  # vLLM refuses n with no temperature
    return [
        Route("/v1/chat/completions", chat, lambda v: {CHAT_FIELD: v}, CHAT_FIELD, True, several),
        Route("/v1/chat/completions", chat, as_parameter, batches=several),
        Route(
            "/v1/completions",
            completion,
            as_parameter,
            batches=(*several, {"prompt": [" red fox,", " old goat"]}),
        ),
    ]


def _value(chance, depth=0):
    def some(make):
        return [make() for _ in range(chance.randrange(4))]

    def inner():
        return _value(chance, depth + 1)

    def part():
        return {"type": chance.choice(["text", "text", "image_url"]), "text": inner()}

    kinds = [
        lambda: chance.choice(_TEXTS),
        lambda: chance.choice(_NO_IDS + _OTHER_SCALARS),
        lambda: some(lambda: chance.choice(_IDS)),
        lambda: [*some(lambda: chance.choice(_IDS)), chance.choice(_NO_IDS + _OTHER_SCALARS)],
        lambda: chance.choice(_HUGE),
        lambda: {"type": "content", "content": chance.choice(_TEXTS)},
        lambda: {"type": "content", "content": some(part)},
        lambda: {"type": chance.choice(["content", inner()]), "content": inner()},
        lambda: some(inner),
    ]
    return chance.choice(kinds if depth < 2 else kinds[:4])()


def _merged(body, fields):
    both = {key for key in body.keys() & fields.keys() if isinstance(fields[key], dict)}
    return body | fields | {key: body[key] | fields[key] for key in both}


def _texts(events, cumulative):
    """Each choice's text, or its tokens, from the events of a response on any route."""
    found = defaultdict(str)
    for position, event in enumerate(events):
        assert not event.get("error"), f"an error under the status 200: {event}"
        if "meta_info" in event:  # SGLang's own route, where each event has the whole text so far
            found[event.get("index", 0 if cumulative else position)] = event["text"]
        for choice in event.get("choices", ()):
            text = (choice.get("delta") or choice.get("message") or {}).get("content")
            tokens = "".join(f"{token} " for token in choice.get("token_ids") or ())
            found[choice["index"]] += text or choice.get("text") or tokens
        for item in event.get("response", event).get("output", ()):  # the Responses API
            found[0] = "".join(part["text"] for part in item["content"])
    return dict(found)


def _send(server, path, body):
    """The status, and the texts or the error."""
    try:
        with server.open(path, body) as response:
            if body.get("stream"):
                lines = (line for line in response if line.startswith(b"data: {"))
                events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
            else:
                events = whole if isinstance(whole := json.load(response), list) else [whole]
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        raise RuntimeError(f"no answer from the server:\n{server.log[-6000:]}") from error
    return 200, _texts(events, body.get("stream"))


def fuzz(server, plain, route, count, seed=0):
    """Send the fixed values and `count` random ones, and then see that the server still answers."""
    chance, expected, statuses = random.Random(f"{seed} {route.path} {route.field}"), {}, Counter()
    streams = [False, True] if route.streams else [False]
    always = _ALWAYS
    if route.field == CHAT_FIELD:
        always = [{"type": "content", "content": value} for value in always]
    cases = [(value, stream) for value in always for stream in streams]
    cases += [(_value(chance), chance.choice(streams)) for _ in range(count)]
    for value, stream in [*cases, (None, False)]:
        batch = chance.randrange(len(route.batches))
        body = _merged(route.body, route.batches[batch])
        if batch not in expected:
            expected[batch] = _send(plain, route.path, body)
            assert expected[batch][0] == 200, expected[batch]
            assert any(expected[batch][1].values())
        ours = _merged(body, route.place(value)) if value is not None else body
        status, answer = _send(server, route.path, ours | {"stream": stream})
        case = f"{value!a:.200} with {route.batches[batch]}, {stream=}: {status} {answer!a:.600}"
        if status == 400 and value is not None:
            # An engine's JSON library may refuse a lone surrogate, and cannot name the field.
            assert route.field in answer or "surrogate" in answer, case
        else:
            assert (status, answer) == expected[batch], case
        statuses[status] += 1
    assert min(statuses[200], statuses[400]) >= 2, statuses
