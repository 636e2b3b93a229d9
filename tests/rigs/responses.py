"""Ask either engine over the OpenAI routes, and tell how two servers' responses differ."""

import json
import math
import urllib.error
from concurrent.futures import ThreadPoolExecutor

# Logprobs in float32 move this little with the shape of a batch.
TOLERANCE = 2e-3
# These tell when and by what a response was made, and what the prefix cache held.
_INCIDENTAL = {"id", "created", "model", "system_fingerprint", "prompt_tokens_details"}
_STREAMED_TEXT = {"text", "content", "reasoning", "reasoning_content"}


def _route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def events(server, body):
    """The events of a streamed response. Closing this generator hangs up."""
    with server.open(_route(body), body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


def _join(whole, part, name=None):
    """A stream so far, with one more event. Where the events were cut leaves no trace."""
    if whole is None or part is None:
        return whole if part is None else part
    if isinstance(part, dict):
        return {key: _join(whole.get(key), part.get(key), key) for key in whole | part}
    if isinstance(part, list) or name in _STREAMED_TEXT:
        return whole + part
    return part


def _whole(stream):
    whole, choices = {}, {}
    for event in stream:
        for choice in event.pop("choices", ()):
            choices[choice["index"]] = _join(choices.get(choice["index"]), choice)
        whole = _join(whole, event)
    return whole | {"choices": [choices[index] for index in sorted(choices)]}


def ask(server, body):
    """The whole response to a completion or a chat, streamed or not. A refusal is one too."""
    try:
        if body.get("stream"):
            response = _whole(events(server, body))
        else:
            with server.open(_route(body), body) as answer:
                response = json.load(answer)
    except urllib.error.HTTPError as error:
        return {"refused": error.code, "because": error.read().decode()}
    except OSError as error:
        raise RuntimeError(f"no answer from the server:\n{server.log[-6000:]}") from error
    return response


def ask_all(server, bodies, clients):
    """The response to each, from so many clients at a time."""
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda body: ask(server, body), bodies))


def _last_row(state):
    """With or without speculation, SGLang gives all the rows of a prefill pass for a last token
    that came from one: in a mixed chunk, or after a retraction."""
    return state[-1] if state and isinstance(state[-1], list) else state


def differences(got, expected, ignore=(), path=""):
    """A line for each place at which two responses differ, but for the fields named `ignore`."""
    if path.startswith(".choices") and path.endswith(".hidden_states"):
        got, expected = _last_row(got), _last_row(expected)
    if isinstance(got, dict) and isinstance(expected, dict):
        for key in sorted((got.keys() | expected.keys()) - _INCIDENTAL - set(ignore)):
            yield from differences(got.get(key), expected.get(key), ignore, f"{path}.{key}")
    elif isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        for index, pair in enumerate(zip(got, expected, strict=True)):
            yield from differences(*pair, ignore, f"{path}[{index}]")
    elif isinstance(got, float) and isinstance(expected, float):
        if not math.isclose(got, expected, abs_tol=TOLERANCE):
            yield f"{path}: {got} in place of {expected}"
    elif got != expected:
        yield f"{path}: {got!r:.300} in place of {expected!r:.300}"


def assert_same(bodies, responses, expected, ignore=()):
    """Fails with the first few requests whose responses differ, and where they do."""
    reports = []
    for body, *pair in zip(bodies, responses, expected, strict=True):
        if lines := list(differences(*pair, ignore)):
            lines.sort(key=lambda line: "logprobs" in line)  # the text says more
            reports.append("\n    ".join([json.dumps(body), *lines[:4]]))
    if reports:
        summary = f"{len(reports)} of {len(bodies)} responses are not plain decoding's:"
        raise AssertionError("\n".join([summary, *reports[:8]]))
