"""Count the steps that greedy verification would take over recorded text."""

import math
import zlib
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from echodraft.drafting.draft import Draft
from echodraft.drafting.prediction import with_prediction
from echodraft.drafting.scopes import Throwaway, has_lasting_scope
from echodraft.drafting.tokens import TokenIds
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.open_turns import OpenTurns
from echodraft.verify import DraftProvider

_LOADS = {0: "idle", 0.02: "light", 0.1: "busy", 0.3: "saturated"}
TOKEN_COSTS = tuple(_LOADS)
_CALIBRATION_BINS = 20
_GROUPS, _FEWEST_GROUPS = 31, 5  # of conversations, whose spread gives the sampling error
_MAX_WAITING = 128  # turns of one conversation, which bounds the memory that they hold


def describe_load(token_cost: float) -> str:
    return f"{_LOADS[token_cost]} ({token_cost:g})" if token_cost in _LOADS else f"{token_cost:g}"


def scope_in_a_server(turn: Turn, record: int, share: bool) -> str:
    """A turn's own scope is its salt. The choices of a request have one record and one prompt."""
    if has_lasting_scope(turn.scope, share):
        return turn.scope
    return Throwaway(f"{record} {zlib.crc32(turn.prompt.tobytes())}")


class ScopedProvider(DraftProvider, Protocol):
    def start(self, request_id: Hashable, prompt_ids: TokenIds, scope: str = "", /) -> None: ...


@dataclass
class Tally:
    """What a replay counted. A request's first token comes from prefill and is left out."""

    requests: int = 0
    tokens: int = 0
    steps: int = 0
    verified: int = 0
    # For each probability bin: accepted tokens minus their expected number.
    _residuals: list[float] = field(default_factory=lambda: [0.0] * (_CALIBRATION_BINS + 1))
    # For each group of conversations: its tokens and steps.
    _groups: dict[int, tuple[int, int]] = field(default_factory=dict, compare=False)

    @property
    def accepted(self) -> int:
        return self.tokens - self.steps

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps

    @property
    def wasted(self) -> float:
        """The share of the verified draft tokens that were rejected."""
        return (self.verified - self.accepted) / max(self.verified, 1)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error of the verified tokens' probabilities."""
        return sum(map(abs, self._residuals)) / max(self.verified, 1)

    @property
    def sampling_error(self) -> float | None:
        """Two standard errors of `tokens_per_step`, as a share of it, over the conversations."""
        groups, ratio = len(self._groups), self.tokens_per_step
        if groups < _FEWEST_GROUPS:
            return None
        squares = sum((tokens - ratio * steps) ** 2 for tokens, steps in self._groups.values())
        return 2 * math.sqrt(squares * groups / (groups - 1)) / self.tokens

    def speedup(self, token_cost: float) -> float:
        """The modelled speed-up, if each verified token adds `token_cost` to a step."""
        return self.tokens / (self.steps + token_cost * self.verified)

    def count_step(self, draft: Draft, path: Sequence[int]) -> None:
        self.tokens += len(path) + 1
        self.steps += 1
        self.verified += len(draft.tokens)
        for index, probability in enumerate(draft.probabilities):
            self._residuals[int(probability * _CALIBRATION_BINS)] += (index in path) - probability

    def count_request(self, turn: Turn, steps: int) -> None:
        group = turn.conversation % _GROUPS
        tokens, earlier_steps = self._groups.get(group, (0, 0))
        self._groups[group] = tokens + len(turn.output) - 1, earlier_steps + steps


def accepted_path(draft: Draft, upcoming: Sequence[int]) -> list[int]:
    """The indices of the draft's tokens that match a prefix of `upcoming`."""
    path: list[int] = []
    last_accepted = -1
    for index, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent == last_accepted and len(path) < len(upcoming) and token == upcoming[len(path)]:
            path.append(index)
            last_accepted = index
    return path


@dataclass
class _Running:
    turn: Turn
    later_turns: deque[Turn]
    done: int = 0
    steps: int = 0


class Simulation:
    """A server that decodes up to `concurrency` requests in each step, in order of arrival.

    A conversation's turns wait for each other. Otherwise a later prompt would hand an answer to
    the drafter before it was generated. Without `share`, a request with no salt is a scope of its
    own. If the drafter `is_ours`, each request's prediction and limit on its drafts hold.
    """

    def __init__(
        self,
        drafter: ScopedProvider,
        concurrency: int = 1,
        share: bool = True,
        is_ours: bool = False,
    ) -> None:
        self._drafter, self._concurrency, self._share = drafter, concurrency, share
        self._is_ours = is_ours
        self._running: dict[Hashable, _Running] = {}
        self._last_turns: OpenTurns[Hashable] = OpenTurns()  # running or waiting, by request id
        self._tally = Tally()

    def submit(self, turn: Turn) -> None:
        """Take a request, and decode until there is room for the next."""
        queue: deque[Turn] = deque()
        if earlier := self._last_turns.followed_by(turn):
            queue = self._running[earlier[0]].later_turns
            queue.append(turn)
            self._last_turns.put(earlier[0], turn)
        else:
            self._start(turn, queue)
        while len(self._running) >= self._concurrency or len(queue) > _MAX_WAITING:
            self._step()

    def drain(self) -> Tally:
        while self._running:
            self._step()
        return self._tally

    def _step(self) -> None:
        request_ids = list(self._running)
        for request_id, draft in zip(request_ids, self._drafter.propose(request_ids), strict=True):
            request = self._running[request_id]
            output, limit = request.turn.output, request.turn.max_draft
            if self._is_ours and len(draft.tokens) > limit:
                draft = Draft(
                    draft.tokens[:limit], draft.parents[:limit], draft.probabilities[:limit]
                )
            # The target produces the last token of a step itself, so the final one is no gain.
            end = min(request.done + len(draft.tokens), len(output) - 1)
            path = accepted_path(draft, output[request.done : end])
            self._tally.count_step(draft, path)
            request.steps += 1
            self._commit(request_id, len(path) + 1)

    def _start(self, turn: Turn, later_turns: deque[Turn]) -> None:
        request_id = self._tally.requests
        self._tally.requests += 1
        record = request_id if turn.record is None else turn.record
        prompt = with_prediction(turn.prompt, turn.prediction) if self._is_ours else turn.prompt
        self._drafter.start(request_id, prompt, scope_in_a_server(turn, record, self._share))
        self._last_turns.put(request_id, later_turns[-1] if later_turns else turn)
        self._running[request_id] = _Running(turn, later_turns)
        self._commit(request_id, 1)

    def _commit(self, request_id: Hashable, count: int) -> None:
        request = self._running[request_id]
        self._drafter.extend(request_id, request.turn.output[request.done : request.done + count])
        request.done += count
        if request.done >= len(request.turn.output):
            self._drafter.finish(request_id)
            del self._running[request_id]
            self._last_turns.close(request_id)
            self._tally.count_request(request.turn, request.steps)
            if request.later_turns:
                self._start(request.later_turns.popleft(), request.later_turns)


def replay(drafter: ScopedProvider, turns: Iterable[Turn], concurrency: int = 1) -> Tally:
    simulation = Simulation(drafter, concurrency)
    for turn in turns:
        simulation.submit(turn)
    return simulation.drain()
