"""Whole responses against plain decoding's, over request parameters and their combinations.

The servers run a model of `save_tiny_model`. For example:

    bodies = parity.requests()
    parity.assert_parity(server, bodies, ask_all(plain, bodies, clients=8))
"""

import random
from itertools import combinations, product

from tests.rigs.responses import ask_all, assert_same
from tests.rigs.tiny_language import STORY, token_id

_SCHEMA = {
    "type": "object",
    "properties": {
        "who": {"enum": [" red fox, blue owl", " red fox and green frog; old goat"]},
        "seen": {"type": "boolean"},
    },
    "required": ["who", "seen"],
    "additionalProperties": False,
}

# For each parameter, the fields that each of its settings adds to a request. Both engines take
# them. `chat` and `logprobs` are spelled out by `_body`.
PARAMETERS = {
    "route": [{}, {"chat": True}],
    "stream": [{}, {"stream": True, "stream_options": {"include_usage": True}}],
    "length": [{"max_tokens": count} for count in (5, 12, 28)],
    "stop strings": [
        {},
        {"stop": [" frog", " green", " owl"]},  # the last of the list is the first in the text
        {"stop": ["og; o", "n fa", "\N{FOX FACE}"]},  # they begin and end inside tokens
        {"stop": [" green frog!", " far"]},  # the text begins the first, and never ends it
    ],
    "stop tokens": [{}, *({"stop_token_ids": [token_id(word)]} for word in (" and", " ran"))],
    "min_tokens": [{}, {"min_tokens": 7}],
    "ignore_eos": [{}, {"ignore_eos": True}],
    "penalties": [
        {},
        {"frequency_penalty": 1.5},
        {"presence_penalty": 2.0},
        {"repetition_penalty": 1.3},
    ],
    "logit bias": [{}, {"logit_bias": {str(token_id(" blue")): -100, str(token_id(" ran")): 2}}],
    "logprobs": [{}, {"logprobs": 0}, {"logprobs": 2}],
    "echo": [{}, {"echo": True}],
    "n": [{}, {"n": 2}],
    "structured output": [
        {},
        {},  # twice, since the other settings matter most in free text
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "sighting", "schema": _SCHEMA},
            }
        },
    ],
    "sampling": [
        {"temperature": 0},
        {"temperature": 1.3},
        {"temperature": 1.3, "top_k": 4},
        {"temperature": 1.3, "top_p": 0.9},
        {"temperature": 1.3, "min_p": 0.02},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.95, "min_p": 0.005},
    ],
}


def covering_rows(sizes, strength, chance):
    """Rows of indices, in which any `strength` columns take all of their combinations."""
    groups = list(combinations(range(len(sizes)), strength))
    missing = {
        (group, values)
        for group in groups
        for values in product(*(range(sizes[column]) for column in group))
    }

    def covered_by(row):
        return missing & {(group, tuple(row[column] for column in group)) for group in groups}

    while missing:
        given = dict(zip(*min(missing), strict=True))
        candidates = (
            [given.get(column, chance.randrange(size)) for column, size in enumerate(sizes)]
            for _ in range(50)
        )
        row = max(candidates, key=lambda row: len(covered_by(row)))
        missing -= covered_by(row)
        yield row


def _body(settings, seed):
    fields = {name: value for setting in settings for name, value in setting.items()}
    if "min_tokens" in fields:
        fields["min_tokens"] = min(fields["min_tokens"], fields["max_tokens"])
    if fields["temperature"]:
        fields["seed"] = seed
    # The story is there to be drafted from. The number makes the contexts differ.
    prompt = f"{seed}{STORY}"
    if not fields.pop("chat", False):
        return {"prompt": prompt, **fields}
    if "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    return {"messages": [{"role": "user", "content": prompt}], **fields}


def requests(strength=2, parameters=PARAMETERS, seed=0):
    """Bodies in which the settings of any `strength` parameters meet.

    2 gives the short form, of about 30 requests, and 3 the long one, of about 130. An engine's own
    parameters are added as `PARAMETERS | {...}`.
    """
    columns = list(parameters.values())
    rows = covering_rows([*map(len, columns)], strength, random.Random(seed))
    return [
        _body([column[index] for column, index in zip(columns, row, strict=True)], number)
        for number, row in enumerate(rows)
    ]


def assert_parity(server, bodies, expected, clients=8, ignore=()):
    """`expected` are plain decoding's responses. The caller checks that drafts were accepted."""
    answered = [response for response in expected if "refused" not in response]
    assert len(answered) > 0.7 * len(bodies), [r for r in expected if "refused" in r][:3]
    endings = {choice["finish_reason"] for response in answered for choice in response["choices"]}
    assert endings >= {"stop", "length"}
    assert_same(bodies, ask_all(server, bodies, clients), expected, ignore)
