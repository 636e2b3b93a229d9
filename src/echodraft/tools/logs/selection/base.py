"""A record that has been read but not tokenised, and what chooses among such records."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from echodraft.tools.logs.chat import Chat
from echodraft.tools.logs.generated import Completion, Text
from echodraft.tools.logs.report import Place

_BYTES_A_TOKEN = 4


class Record(NamedTuple):
    place: Place
    number: int
    conversation: int
    is_continuation: bool  # whether an earlier record is of the same conversation
    scope: str
    choices: list[Chat | Completion]
    prediction: Any  # as it was logged
    max_draft: int


class Size(NamedTuple):
    """One request's tokens. Those of text are estimated from its bytes."""

    prompt: float
    new_prompt: float  # the part that was not tokenised for an earlier request
    output: float


class Selection(Protocol):
    def choose(self, records: Iterable[Record]) -> Iterator[tuple[Record, float]]:
        """Read all, then yield those chosen in their order, each with the share done after it."""


def sizes(record: Record) -> Iterator[Size]:
    """Of each request in the record that counts."""
    for choice in record.choices:
        if isinstance(choice, Completion):
            prompt = _tokens(choice.prompt)
            yield Size(prompt, prompt * isinstance(choice.prompt, str), _tokens(choice.output))
            continue
        prompt = known = 0.0
        for index, message in enumerate(choice.messages):
            size = _tokens(message.content) + _tokens(message.reasoning)
            for call in message.tool_calls:
                size += _tokens(call.name + call.arguments)
            if is_answer := choice.is_answer(index):
                yield Size(prompt, prompt - known, size)
            prompt += size
            if is_answer or (message.role == "assistant" and record.is_continuation):
                known = prompt


def _tokens(text: Text) -> float:
    if not isinstance(text, str):
        return len(text)
    return len(text if text.isascii() else text.encode(errors="surrogatepass")) / _BYTES_A_TOKEN
