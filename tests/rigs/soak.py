"""Seeded traffic of many clients, against plain decoding.

The servers run a model of `save_tiny_model`. For example:

    clients = soak.traffic(300)
    soak.assert_soak(server, clients, soak.reference(plain, clients))
"""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from tests.rigs.responses import ask, ask_all, assert_same, events
from tests.rigs.tiny_language import prompt_ids, token_id

# All truncate: plain SGLang's seeded draw for a request that does not depends on its batch.
_SAMPLING = (
    {"temperature": 1.2, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 50, "frequency_penalty": 0.5},
)


class Client(NamedTuple):
    body: dict
    hangs_up_after: int | None  # so many events of its stream


def traffic(clients, longest_prompt=64, longest_output=40, seed=0):
    """With at least `longest_prompt` clients, there is a prompt of every length up to that.

    One client in eight hangs up, a third sample with a seed, and a quarter share a prefix. Half ask
    for logprobs, which show a wrong cache even where the text stays the same.
    """
    chance = random.Random(seed)
    lengths = [1 + index % longest_prompt for index in range(clients)]
    chance.shuffle(lengths)
    result = []
    for length in lengths:
        text = chance.randrange(3) if chance.random() < 0.25 else chance.getrandbits(32)
        body = {
            "prompt": prompt_ids(length, text),
            "max_tokens": chance.randint(1, longest_output),
            "temperature": 0,
            "ignore_eos": chance.random() < 0.8,
            "stream": chance.random() < 0.3,
        }
        if chance.random() < 0.33:
            body |= {"seed": chance.getrandbits(40), **chance.choice(_SAMPLING)}
        if chance.random() < 0.5:
            body["logprobs"] = 0
        if chance.random() < 0.15:
            body |= chance.choice([{"stop": ["home"]}, {"stop_token_ids": [token_id(" goat")]}])
        hangs_up_after = chance.randrange(1, 4) if chance.random() < 0.125 else None
        if hangs_up_after:
            body |= {"stream": True, "ignore_eos": True, "max_tokens": longest_output}
        result.append(Client(body, hangs_up_after))
    return result


def _staying(clients):
    return [client.body for client in clients if not client.hangs_up_after]


def reference(plain, clients, at_once=32):
    """Plain decoding's responses to the clients that wait for theirs."""
    return ask_all(plain, _staying(clients), at_once)


def assert_soak(server, clients, expected, at_once=32, ignore=()):
    """Each client comes as another leaves, so prompts arrive while others decode.

    The caller checks what only its engine can tell: that drafts were accepted, and that requests
    were aborted and retracted.
    """

    def visit(client):
        if not client.hangs_up_after:
            return ask(server, client.body)
        with closing(events(server, client.body)) as stream:
            assert list(islice(stream, client.hangs_up_after))
        return None

    assert not [response for response in expected if "refused" in response]
    with ThreadPoolExecutor(at_once) as pool:
        responses = [response for response in pool.map(visit, clients) if response is not None]
    assert_same(_staying(clients), responses, expected, ignore)
