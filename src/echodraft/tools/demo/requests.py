"""The built-in requests. Each is one of a workload's tasks, about one of the subjects."""

import tomllib
from collections.abc import Iterator, Sequence
from importlib import resources
from itertools import cycle, islice
from string import Template
from typing import Any

from echodraft.tools.ab.workload import Group, Request

WORKLOADS = "edit", "agent", "prose"
REFERENCE = "the reference outputs"

_SETTINGS = {
    "temperature": 0,
    # A model's own default would make the chosen token another than the most probable one.
    "repetition_penalty": 1,
    # Or a reasoning model would spend all its tokens before it began the task.
    "chat_template_kwargs": {"enable_thinking": False},
}


def timed_groups(
    clients: Sequence[int], per_client: int, repeats: int, max_tokens: int
) -> list[Group]:
    """A group for each workload and number of clients. Raises `ValueError`.

    No request is sent twice, since a stock drafter would copy the second answer from the first.
    """
    texts = tomllib.loads(resources.files(__package__).joinpath("requests.toml").read_text("utf-8"))
    groups, needed = [], sum(clients) * per_client * repeats
    for workload in WORKLOADS:
        requests = [*_requests(texts, workload, max_tokens)]
        if needed > len(requests):
            raise ValueError(
                f"that takes {needed:,} different requests of each workload, and the demo has "
                f"{len(requests)}. Lower --clients, --requests or --repeats, or run `echodraft ab` "
                "on requests of your own"
            )
        unsent = iter(requests)
        for count in clients:
            name = f"{workload}, {count} client{'s' * (count > 1)}"
            share = [*islice(unsent, count * per_client * repeats)]
            groups.append(Group(name, share, repeats, concurrency=count, is_dealt_out=True))
    return groups


def reference_group(groups: Sequence[Group]) -> Group:
    """Every request once more, in larger batches, and with each token's runner-up."""
    requests = [
        request._replace(body=request.body | {"logprobs": True, "top_logprobs": 2})
        for group in groups
        for request in group.requests
    ]
    clients = 2 * max(group.concurrency or 1 for group in groups)
    return Group(REFERENCE, requests, 1, concurrency=clients, is_reference=True)


def _requests(texts: dict[str, Any], workload: str, max_tokens: int) -> Iterator[Request]:
    """Each pair of a task and a subject, so ordered that neighbours have neither in common."""
    tasks, rows = texts[workload], texts["subjects"]
    subjects = [dict(zip(texts["subject_fields"], row, strict=True)) for row in rows]
    for shift in range(len(tasks)):
        for index, subject in enumerate(subjects):
            number, task = shift * len(subjects) + index + 1, tasks[(index + shift) % len(tasks)]
            words = subject | {"Item": subject["item"].title(), "tools": texts["tools"]}
            words |= {"id": 1009 + 37 * number, "few": 3 + number % 7, "many": 40 + 3 * number}
            messages = [
                {"role": role, "content": Template(turn).substitute(words).strip()}
                for role, turn in zip(cycle(("user", "assistant")), task["turns"], strict=False)
            ]
            body = _SETTINGS | {"messages": messages, "max_tokens": max_tokens}
            yield Request(0, body, title=f"{workload} request {number}")
