"""A log as a stream of requests, in tokens."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.preload import Preload
from echodraft.tokenizer import TokenizerSource
from echodraft.tools.logs.chat import Chat, ChatFormat, encode
from echodraft.tools.logs.generated import Completion, Text, generated
from echodraft.tools.logs.history import History
from echodraft.tools.logs.reader import Exchange, Reader
from echodraft.tools.logs.report import LogError
from echodraft.tools.logs.values import NO_RESPONSE

_WATCHED_ANSWERS = 1000
_TELLING_OVERLAP = 0.05  # of the generated tokens: a few requests may well recur word for word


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
class _Seen:
    """The requests so far, as far as they could make a result look better than it is."""

    requests: int = 0
    tokens: int = 0
    answers: Counter[int] = field(default_factory=Counter)  # by hash
    preloaded_requests: int = 0
    preloaded_tokens: int = 0
    sample: list[Turn] = field(default_factory=list)
    history: History = field(default_factory=History)


@dataclass
class Log:
    """A log and how to tokenise it. The tokenizer is loaded only when there is text."""

    origin: Reader | Path
    source: TokenizerSource = field(default_factory=TokenizerSource)
    chat_template: str | None = None
    sample_size: int = 0

    def __post_init__(self) -> None:
        self.reader = self.origin if isinstance(self.origin, Reader) else Reader([self.origin])
        self._seen = _Seen()
        self._preloaded: set[int] = set()
        self._preloaded_tokens = 0

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.load()

    @property
    def has_text(self) -> bool:
        return "tokenizer" in vars(self)

    @property
    def name(self) -> str:
        return Path(self.reader.name).name

    @property
    def summary(self) -> dict[str, Any]:
        """The files and forms that were read, and the sample."""
        sample = [
            {"prompt": self._shown(turn.prompt.tolist()), "output": self._shown(turn.output)}
            for turn in self._seen.sample
        ]
        return self.reader.summary | {"sample": sample}

    @property
    def notes(self) -> list[str]:
        """Warnings about what has been skipped or substituted so far."""
        seen, notes = self._seen, self.reader.report.notes
        same = max(seen.answers.values(), default=0)
        if same > max(seen.requests / 2, 2):
            notes.append(
                f"{same:,} of {seen.requests:,} answers are the same text. If that is a logger's "
                "placeholder, the result is too good. --sample shows what was read."
            )
        if seen.preloaded_tokens > _TELLING_OVERLAP * min(seen.tokens, self._preloaded_tokens):
            notes.append(
                f"The memory file already holds {seen.preloaded_requests:,} of these "
                f"{seen.requests:,} requests with their answers. If it was built from this log, "
                "the result is too good: build it from an earlier one."
            )
        return notes

    def watch_for(self, preload: Preload) -> None:
        """Have `notes` say if this memory was built from the requests that are read next."""
        self._preloaded = {_digest(*request) for request in preload.requests()}
        self._preloaded_tokens = preload.output_tokens

    def turns(self, on_progress: Callable[[float], None] = lambda share: None) -> Iterator[Turn]:
        """Raises `LogError` on a bad record, and at the end if there was no request."""
        self._seen, numbers = _Seen(), count()
        yield from self.reader.read(lambda one: self._turns(one, next(numbers)), on_progress)
        if not self._seen.requests:
            message = f'{self.reader.name} has no "assistant" message or completion.'
            raise LogError(" ".join([message, *self.notes]))

    def _turns(self, exchange: Exchange, number: int) -> Iterator[Turn]:
        before, scope, report = self._seen.requests, exchange.scope, self.reader.report
        repeats: frozenset[int] = frozenset()
        for one in list(generated(exchange, report)):
            if isinstance(one, Chat) and exchange.pair.response is NO_RESPONSE:
                repeats = self._seen.history.repeats(one.messages, scope)
                one = one._replace(repeats=repeats)
            for prompt, output in self._tokenise(one):
                if output:
                    turn = Turn(np.array(prompt, np.int32), output, scope, number)
                    self._take_in(turn)
                    yield turn
        if repeats:
            report.count("Records that repeat earlier records' answers, which were counted once")
        elif self._seen.requests == before:
            report.count("Records with no answer")

    def _take_in(self, turn: Turn) -> None:
        seen, answer = self._seen, hash(tuple(turn.output))
        seen.requests += 1
        seen.tokens += len(turn.output)
        if answer in seen.answers or len(seen.answers) < _WATCHED_ANSWERS:
            seen.answers[answer] += 1
        if len(seen.sample) < self.sample_size:
            seen.sample.append(turn)
        if self._preloaded:
            [kept] = Preload.of([(turn.prompt, turn.output)], len(turn.output)).requests()
            if _digest(*kept) in self._preloaded:
                seen.preloaded_requests += 1
                seen.preloaded_tokens += len(turn.output)

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.chat_template, lambda n: self.reader.report.note(n))

    def _tokenise(self, one: Chat | Completion) -> Iterator[tuple[list[int], list[int]]]:
        if isinstance(one, Chat):
            yield from self._chat_format.requests(one)
        else:
            yield self._ids(one.prompt, True), self._ids(one.output, False)

    def _ids(self, text: Text, is_prompt: bool) -> list[int]:
        return encode(self.tokenizer, text, is_prompt) if isinstance(text, str) else text

    def _shown(self, ids: list[int]) -> Text:
        is_text = self.has_text and min(ids, default=0) >= 0
        return self.tokenizer.decode(ids) if is_text else ids


def _digest(prompt_end: NDArray[np.int32], output: NDArray[np.int32]) -> int:
    return hash((prompt_end.tobytes(), output.tobytes()))
