"""A log as a stream of requests, in tokens."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.config import MAX_DRAFT_TOKENS
from echodraft.drafting.preload import Preload
from echodraft.drafting.tokens import as_int32
from echodraft.plugin.prediction import PredictionReader
from echodraft.tokenizer import TokenizerSource
from echodraft.tools.logs.chat import Chat, ChatFormat
from echodraft.tools.logs.encoding import Ints, PromptEncoder, encode
from echodraft.tools.logs.generated import Completion, Text, generated, max_draft_in, prediction_in
from echodraft.tools.logs.history import History, answers_in
from echodraft.tools.logs.reader import Exchange, Reader
from echodraft.tools.logs.report import LogError
from echodraft.tools.logs.selection.base import Record, Selection
from echodraft.tools.logs.selection.conversations import Conversations
from echodraft.tools.logs.values import NO_RESPONSE

_WATCHED_ANSWERS = 1000
_TELLING_OVERLAP = 0.05  # of the generated tokens: a few requests may well recur word for word
_MOST_IDS = 1 << 31
_REPEATING = "Records that repeat earlier records' answers, which were counted once"
_UNANSWERED = "Records with no answer"

OnProgress = Callable[[float], None]


class NoRequestsError(LogError):
    """Neither the log nor the part of it that was chosen has an answer."""


class Turn(NamedTuple):
    """One request."""

    prompt: NDArray[np.int32]
    output: list[int]
    scope: str = ""
    record: int | None = None  # its number in the log
    conversation: int = 0  # likewise
    prediction: Sequence[int] = ()
    max_draft: int = MAX_DRAFT_TOKENS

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


@dataclass
class Log:
    """A log and how to tokenise it. The tokenizer is loaded only when there is text.

    With `prompt_ends_only`, only a prompt's last tokens are sure to be right, outside the sample.
    """

    origin: Reader | Path
    source: TokenizerSource = field(default_factory=TokenizerSource)
    chat_template: str | None = None
    sample_size: int = 0
    prompt_ends_only: bool = False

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

    def turns(
        self,
        on_reading: OnProgress = lambda share: None,
        selection: Selection | None = None,
        on_tokenising: OnProgress = lambda share: None,
    ) -> Iterator[Turn]:
        """Raises `LogError` on a bad record, and at the end if there was no request.

        With a `selection`, the whole log is read first, and then the chosen records are tokenised.
        """
        self._seen = _Seen()
        records = self._records(on_reading)
        chosen = selection.choose(records) if selection else ((each, 0.0) for each in records)
        for record, share in chosen:
            with self.reader.blaming(record.place):
                yield from self._turns(record)
            on_tokenising(share)
        if not self._seen.requests:
            message = f'{self.reader.name} has no "assistant" message or completion.'
            raise NoRequestsError(" ".join([message, *self.notes]))

    def _records(self, on_progress: OnProgress) -> Iterator[Record]:
        history, conversations, numbers = History(), Conversations(), count()

        def convert(exchange: Exchange) -> Iterator[Record]:
            report, scope, known = self.reader.report, exchange.scope, conversations.count
            number, choices = next(numbers), [*generated(exchange, report)]
            chats = [each for each in choices if isinstance(each, Chat)]
            answers = [answers_in(chat.messages, scope) for chat in chats]
            if exchange.pair.response is NO_RESPONSE:
                repeats = history.repeats(answers[0], len(chats[0].messages))
                choices = [chats[0]._replace(repeats=repeats)]
                if repeats:
                    report.count(_REPEATING)
            if not choices:
                report.count(_UNANSWERED)
                return
            if chats or isinstance(choices[0][0], str):
                _ = self.tokenizer  # so that a wrong name is reported before a long log is read
            if isinstance(choices[0], Completion):
                conversation = conversations.of_completion(choices[0], scope)
            else:
                conversation = conversations.of_chat(answers)
            place, body = exchange.pair.place, exchange.body
            asked = prediction_in(body), max_draft_in(body)
            is_continuation = conversation <= known
            yield Record(place, number, conversation, is_continuation, scope, choices, *asked)

        yield from self.reader.read(convert, on_progress)

    def _turns(self, record: Record) -> Iterator[Turn]:
        before, prediction = self._seen.requests, self._prediction(record.prediction)
        conversation = record.conversation
        for choice in record.choices:
            # A record's earlier turns had predictions of their own, which it does not hold.
            last = choice.request_count if isinstance(choice, Chat) else 1
            for index, (prompt, output) in enumerate(self._tokenise(choice, conversation), 1):
                if output:
                    own = (prediction if index == last else ()), record.max_draft
                    turn = Turn(prompt, output, record.scope, record.number, conversation, *own)
                    self._take_in(turn)
                    yield turn
        has_repeats = any(isinstance(each, Chat) and each.repeats for each in record.choices)
        if self._seen.requests == before and not has_repeats:
            self.reader.report.count(_UNANSWERED)

    def _prediction(self, given: Any) -> Sequence[int]:
        if given is None or self.prompt_ends_only:
            return ()
        tokenizer = None if isinstance(given, list) else self.tokenizer
        try:
            return PredictionReader(tokenizer, _MOST_IDS).read_parameter(given)
        except ValueError:
            self.reader.report.count("Predictions that a server would refuse, left out")
            return ()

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

    @cached_property
    def _prompts(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer)

    def _tokenise(
        self, one: Chat | Completion, conversation: int
    ) -> Iterator[tuple[Ints, list[int]]]:
        if self.has_text:
            is_shown = len(self._seen.sample) < self.sample_size
            self._prompts.ends_only = self.prompt_ends_only and not is_shown
        if isinstance(one, Chat):
            yield from self._chat_format.requests(one, self._prompts, conversation)
            return
        prompt, output = one
        yield (
            self._prompts.completion(prompt) if isinstance(prompt, str) else as_int32(prompt),
            encode(self.tokenizer, output) if isinstance(output, str) else output,
        )

    def _shown(self, ids: list[int]) -> Text:
        is_text = self.has_text and min(ids, default=0) >= 0
        return self.tokenizer.decode(ids) if is_text else ids


def _digest(prompt_end: NDArray[np.int32], output: NDArray[np.int32]) -> int:
    return hash((prompt_end.tobytes(), output.tobytes()))
