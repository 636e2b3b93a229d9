"""A log as a stream of requests, in tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.logs.chat import ChatFormat, encode
from echodraft.logs.json_stream import MAX_RECORD_MB, LogError, bad_record, read_json
from echodraft.logs.records import Chat, Completion, Text, read_record, request_of
from echodraft.tokenizer import TokenizerError, TokenizerSource

_NAMED_SKIPS = 5


class Turn(NamedTuple):
    """One request."""

    prompt: NDArray[np.int32]
    output: list[int]
    scope: str = ""
    record: int | None = None  # its number in the log

    def follows(self, earlier: "Turn") -> bool:
        """Whether it continues that request's conversation, and so contains its answer."""
        if self.record is not None and self.record == earlier.record:
            return True
        size = len(earlier.prompt)
        return 0 < size < len(self.prompt) and np.array_equal(self.prompt[:size], earlier.prompt)


@dataclass
class Log:
    """A log and how to read it. The tokenizer is loaded only when there is text to tokenise."""

    path: Path
    source: TokenizerSource = field(default_factory=TokenizerSource)
    chat_template: str | None = None
    max_record_mb: float = MAX_RECORD_MB
    skip_bad: bool = False

    def __post_init__(self) -> None:
        self._notes: dict[str, None] = {}
        self._skipped = self._unanswered = 0

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load()

    @property
    def has_text(self) -> bool:
        return "tokenizer" in vars(self)

    @property
    def notes(self) -> list[str]:
        """Warnings about what has been skipped or substituted so far."""
        counts = {"Bad records skipped": self._skipped, "Records with no answer": self._unanswered}
        return [*self._notes, *(f"{what}: {count:,}." for what, count in counts.items() if count)]

    def turns(self, on_progress: Callable[[float], None] = lambda share: None) -> Iterator[Turn]:
        """Raises `LogError` on a bad record, and at the end if there was no request."""
        total = 0
        records = read_json(self.path, self.max_record_mb, self._on_bad, on_progress)
        for number, (line, record) in enumerate(records):
            before = total
            try:
                request = request_of(record)
                exchanges = list(read_record(record, request))
                scope = str(request.get("cache_salt") or "")
                for prompt, output in (pair for one in exchanges for pair in self._tokenise(one)):
                    if output:
                        total += 1
                        yield Turn(np.array(prompt, np.int32), output, scope, number)
            except TokenizerError:
                raise
            except ValueError as error:
                self._on_bad(bad_record(self.path, line, error))
            else:
                self._unanswered += total == before
        if not total:
            message = f'{self.path} has no "assistant" message or completion.'
            raise LogError(" ".join([message, *self.notes]))

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.chat_template, self._notes.setdefault)

    def _tokenise(self, exchange: Chat | Completion) -> Iterator[tuple[list[int], list[int]]]:
        if isinstance(exchange, Chat):
            yield from self._chat_format.requests(exchange)
        else:
            yield self._ids(exchange.prompt, True), self._ids(exchange.output, False)

    def _ids(self, text: Text, is_prompt: bool) -> list[int]:
        return encode(self.tokenizer, text, is_prompt) if isinstance(text, str) else text

    def _on_bad(self, error: LogError) -> None:
        if not self.skip_bad:
            raise LogError(f"{error}. --skip-bad reads on past bad records") from None
        self._skipped += 1
        if self._skipped <= _NAMED_SKIPS:
            self._notes.setdefault(f"Skipped {error}.")
