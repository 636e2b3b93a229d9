"""Count the steps that greedy verification would take over recorded text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from echodraft.drafting.draft import Draft
from echodraft.replay.trace import Turn
from echodraft.verify import DraftProvider

# Free tokens, then a lightly loaded, a busy and a saturated device.
TOKEN_COSTS = (0, 0.02, 0.1, 0.3)
_CALIBRATION_BINS = 20


@dataclass
class Tally:
    """What a replay counted. A request's first token comes from prefill and is left out."""

    requests: int = 0
    tokens: int = 0
    steps: int = 0
    verified: int = 0
    # For each band of probabilities: accepted tokens, less the number expected.
    _surplus: list[float] = field(default_factory=lambda: [0.0] * (_CALIBRATION_BINS + 1))

    @property
    def accepted(self) -> int:
        return self.tokens - self.steps

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps

    @property
    def calibration_error(self) -> float:
        """The expected calibration error of the verified tokens' probabilities."""
        return sum(map(abs, self._surplus)) / max(self.verified, 1)

    def speedup(self, token_cost: float) -> float:
        """The modelled speed-up, if each verified token adds `token_cost` to a step."""
        return self.tokens / (self.steps + token_cost * self.verified)

    def count_step(self, draft: Draft, path: Sequence[int]) -> None:
        self.tokens += len(path) + 1
        self.steps += 1
        self.verified += len(draft.tokens)
        for index, probability in enumerate(draft.probabilities):
            self._surplus[int(probability * _CALIBRATION_BINS)] += (index in path) - probability


def accepted_path(draft: Draft, upcoming: Sequence[int]) -> list[int]:
    """The indices of the draft's tokens that spell out the start of `upcoming`."""
    path: list[int] = []
    tip = -1
    for index, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent == tip and len(path) < len(upcoming) and token == upcoming[len(path)]:
            path.append(index)
            tip = index
    return path


def replay_turn(drafter: DraftProvider, turn: Turn, tally: Tally) -> None:
    """Run one request to its end, and add it to `tally`."""
    request_id, output = object(), turn.output
    drafter.start(request_id, turn.prompt)
    drafter.extend(request_id, output[:1])
    done = 1
    while done < len(output):
        [draft] = drafter.propose([request_id])
        # The target produces the last token of a step itself, so the final one is never a gain.
        path = accepted_path(draft, output[done : min(done + len(draft.tokens), len(output) - 1)])
        tally.count_step(draft, path)
        drafter.extend(request_id, output[done : done + len(path) + 1])
        done += len(path) + 1
    drafter.finish(request_id)
    tally.requests += 1


def replay(drafter: DraftProvider, turns: Iterable[Turn]) -> Tally:
    """Run requests one at a time, in order."""
    tally = Tally()
    for turn in turns:
        replay_turn(drafter, turn, tally)
    return tally
