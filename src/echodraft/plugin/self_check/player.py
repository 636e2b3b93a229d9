"""Give the script's rounds their tokens, and run them on the engine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from echodraft.plugin.hooks import StartupError
from echodraft.plugin.self_check.driver import (
    PLAIN,
    Answer,
    Decode,
    Driver,
    Kind,
    Prefill,
    Sampling,
)
from echodraft.plugin.self_check.script import Layout, Move, Round, plain_step
from echodraft.plugin.self_check.verdict import WAY_OUT


class Place(NamedTuple):
    """A token of a request's text. Plain decoding has one row of logits for it."""

    request: int
    position: int


Logits = dict[Place, NDArray[np.float32]]


class WrongTokensError(Exception):
    """The engine committed other tokens than the logits chose. Every rank raises it."""


class Text:
    """Random tokens for each request, from a part of the vocabulary that has no special tokens."""

    def __init__(self, layout: Layout, seed: int) -> None:
        vocab_size, rng = layout.limits.vocab_size, np.random.default_rng(seed)
        self._low, self._count = vocab_size // 8, max(vocab_size * 3 // 8, 2)
        draws = (rng.integers(self._count, size=each + layout.span + 2) for each in layout.prompts)
        self._tokens: list[list[int]] = [(self._low + each).tolist() for each in draws]

    def prefill(self, slot: int, last: Place, sampling: Sampling = Sampling.GREEDY) -> Prefill:
        tokens, length = self._tokens[last.request], last.position + 1
        return Prefill(slot, tokens[:length], tokens[length], sampling)

    def decode(self, slot: int, root: Place, move: Move) -> Decode:
        """A wrong row chooses its child's token, so that accepting past a rejection shows."""
        text, path, depths = self._tokens[root.request][root.position :], move.path(), [0]
        for parent in move.parents[1:]:
            depths.append(depths[parent] + 1)
        tokens = [
            text[depth] if row in path else self._other(text[depth], row)
            for row, depth in enumerate(depths)
        ]
        targets = [text[depth + 1] for depth in depths]
        for row, parent in enumerate(move.parents[1:], 1):
            if parent not in path:
                targets[parent] = tokens[row]
        return Decode(slot, root.position, tokens, targets, [*move.parents])

    def _other(self, token: int, row: int) -> int:
        return self._low + (token - self._low + 1 + row % (self._count - 1)) % self._count


class Player:
    """Its logits are those of the rows that were accepted. A rank that has none gets none.

    Attributes:
        steps: The forward passes so far.
    """

    def __init__(self, driver: Driver, layout: Layout) -> None:
        self._driver, self._layout, self.steps = driver, layout, 0

    def play(self, script: Round, text: Text, until: Sequence[Place] = ()) -> Logits:
        """With `until`, the round ends once those places have their logits."""
        prompts, logits = self._layout.prompts, Logits()
        ends = [Place(request, length - 1) for request, length in enumerate(prompts)]
        next_positions = [*prompts[: script.requests]]
        try:
            joining = ends[: script.requests]
            self._step(PLAIN, text, {}, dict(enumerate(joining)), logits, script.sampling)
            for kind, moves in script.steps:
                running = len(next_positions)
                if until and all(r < running and p < next_positions[r] for r, p in until):
                    break
                roots = [Place(*each) for each in enumerate(next_positions)]
                decodes = dict(enumerate(zip(roots, moves, strict=True)))
                joins = {running: ends[running]} if kind.beside_prefill else {}
                self._step(kind, text, decodes, joins, logits, script.sampling)
                next_positions = [root.position + len(m.path()) for root, m in decodes.values()]
                next_positions += [prompts[request] for request in joins]
        finally:
            self._driver.finish()
        return logits

    def plainly(self, places: Sequence[Place], text: Text, decodes: int) -> Logits:
        """The logits of `places`, each from a prefill and then `decodes` plain steps."""
        logits, [move] = Logits(), plain_step(1).moves
        for group in self.groups(places):
            lead = min(decodes, *(place.position for place in group))
            try:
                ends = [Place(request, position - lead) for request, position in group]
                self._step(PLAIN, text, {}, dict(enumerate(ends)), found := Logits())
                for step in range(1, lead + 1):
                    roots = [(Place(request, position + step), move) for request, position in ends]
                    self._step(PLAIN, text, dict(enumerate(roots)), {}, found)
            finally:
                self._driver.finish()
            logits |= {place: found[place] for place in group if place in found}
        return logits

    def groups(self, places: Sequence[Place]) -> Iterator[list[Place]]:
        """`places` in batches that can be prefilled together. One that is too far is left out."""
        limits, group = self._layout.limits, list[Place]()
        room = min(limits.step_tokens, limits.cache_tokens)
        for place in (each for each in places if each.position < room):
            tokens = sum(each.position + 1 for each in (*group, place))
            if len(group) == limits.requests or tokens > room:
                yield group
                group = []
            group.append(place)
        if group:
            yield group

    def _step(
        self,
        kind: Kind,
        text: Text,
        decodes: dict[int, tuple[Place, Move]],
        prefills: dict[int, Place],
        logits: Logits,
        sampling: Sampling = Sampling.GREEDY,
    ) -> None:
        """The keys are the driver's numbers for the requests. It adds to `logits`."""
        rows = [text.decode(slot, *each) for slot, each in decodes.items()]
        prompts = [text.prefill(slot, last, sampling) for slot, last in prefills.items()]
        answers = self._run(kind, rows, prompts)
        paths = [(root, move.path()) for root, move in decodes.values()]
        paths += [(last, [0]) for last in prefills.values()]
        targets = [each.targets for each in rows] + [[each.target] for each in prompts]
        is_right = True
        for index, answer in enumerate(answers or ()):
            (request, position), path = paths[index]
            is_right &= answer.tokens == [targets[index][row] for row in path]
            for depth, row in enumerate(path):
                logits[Place(request, position + depth)] = answer.logits[row]
        if not all(self._driver.gather(is_right)):
            raise WrongTokensError

    def _run(self, kind: Kind, rows: list[Decode], prompts: list[Prefill]) -> list[Answer] | None:
        self.steps += 1
        try:
            return self._driver.step(kind, rows, prompts)
        except StartupError:
            raise
        except Exception as error:  # the device, or the other ranks, may be in any state
            raise StartupError(
                f"echodraft: the self-check's {kind if rows else 'prefills'} failed with "
                f"{type(error).__name__}: {error}. Start the server without speculation, or with "
                f"another attention backend. {WAY_OUT}."
            ) from error
