"""The self-check's requests and steps. They have no tokens, so any text can replay them."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from echodraft.plugin.self_check.driver import PLAIN, Form, Kind, Limits, Sampling

_REQUESTS = 5, 6, 7, 8, 9, 4, 3  # the batch has the first of these sizes that a graph must pad
_MAX_DEPTH = 72
_WIDE = 32  # from this width, to end a draft at every place would take thousands of rows
_MIN_STEPS = 3  # of each kind, so that a rejection follows an acceptance, and the reverse
_BEFORE_BOUNDARY = 1  # so that even a draft of one token crosses it


class Layout(NamedTuple):
    """The room that the requests take.

    Attributes:
        prompts: The length of each request's prompt.
        depth: The positions after a prompt for which plain decoding's logits are recorded.
        span: The positions after a prompt that a request may use.
    """

    limits: Limits
    prompts: tuple[int, ...]
    depth: int
    span: int

    def batch_size(self, width: int, trees: bool = False) -> int:
        """How many requests fit a step of this width. With 0, the server could not run it."""
        rows = min(
            (trees and self.limits.tree_rows) or self.limits.draft_rows, self.limits.step_tokens
        )
        return min(len(self.prompts), rows // width) if width < self.span else 0


class Move(NamedTuple):
    """One request's rows in a step. The draft is right from the root to the row `end`."""

    parents: tuple[int, ...]
    end: int

    def path(self) -> list[int]:
        rows = [self.end]
        while rows[-1]:
            rows.append(self.parents[rows[-1]])
        return rows[::-1]


class Step(NamedTuple):
    """Request i makes `moves[i]`. If the kind has a prefill, the next request joins."""

    kind: Kind
    moves: tuple[Move, ...]


class Round(NamedTuple):
    """The first `requests` requests are prefilled together, take the steps, and end."""

    requests: int
    steps: Sequence[Step]
    sampling: Sampling = Sampling.GREEDY

    @property
    def passes(self) -> int:
        """The forward passes that it takes."""
        return 1 + len(self.steps)


def lay_out(limits: Limits, widest: int) -> Layout:
    """Most contexts are short, because there one wrong token of KV moves the logits the most."""
    room = max(min(limits.context, limits.cache_tokens) - 1, 0)
    depth = min(2 * widest + 8, _MAX_DEPTH)
    span = min(depth + widest, max(room // 2, widest + 2), room)
    crossing = [each - _BEFORE_BOUNDARY for each in limits.boundaries if each > _BEFORE_BOUNDARY]
    padded = (n for n in _REQUESTS if n <= limits.requests and n not in limits.graph_sizes)
    requests = next(padded, min(_REQUESTS[0], limits.requests))
    prompts: list[int] = []
    # An engine may take a prompt of one token, or of a draft's width, for a decode.
    for length in dict.fromkeys(
        [3, *crossing[:1], 1, *crossing[1:], widest, 6, 11, 20, 2, 4, 5, 8, 9]
    ):
        tokens, count = sum(prompts) + length, len(prompts) + 1
        if (
            count <= requests
            and tokens <= limits.step_tokens
            and tokens + count * span <= limits.cache_tokens
            and length + span <= limits.context
        ):
            prompts.append(length)
    return Layout(limits, tuple(prompts), min(depth, span), span)


def plain_step(requests: int) -> Step:
    return Step(PLAIN, (Move((-1,), 0),) * requests)


class Writer:
    """Writes rounds. It is seeded, so every rank and every start writes the same."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._rng = layout, np.random.default_rng(0)

    def fits(self, kind: Kind) -> bool:
        """Whether the server has room for such a step at all."""
        return self._width(kind) > 1 and self._batch_size(kind) > kind.beside_prefill

    def for_kind(self, kind: Kind, max_steps: int) -> list[Round]:
        """Drafts that are right up to each of their rows in turn, as far as `max_steps` allows."""
        width, requests = self._width(kind), self._batch_size(kind)
        # The whole draft and none of it come first, in case the steps do not suffice for all.
        ends = deque([width - 1, 0, *self._rng.permutation(range(1, width - 1)).tolist()])
        is_wide = width >= _WIDE
        if is_wide:  # short right drafts, so that a round has room for several steps
            ends = deque([0, 5, 1, 0, 12, 2])
        first, rounds = 1 if kind.beside_prefill else requests, list[Round]()
        moves = steps = 0
        while moves < len(ends) or steps < _MIN_STEPS:
            left = max_steps - sum(each.passes for each in rounds) - 2
            if rounds and left < 1:
                break
            wanted = max(-(-(len(ends) - moves) // first), _MIN_STEPS - steps)
            kinds = [kind] * max(min(wanted, left), 1)
            if not (taken := self._steps(kinds, ends, first, requests)):
                break
            rounds.append(self._round(first, taken))
            moves, steps = moves + sum(len(step.moves) for step in taken), steps + len(taken)
        # A batch of one request has its own graph, and often its own kernel.
        is_alone = (first > 1 and not kind.eager) or is_wide
        if is_alone and kind.form is not Form.CUT_SHORT and not kind.beside_prefill:
            rounds.append(self._round(1, self._steps([kind], deque([width - 1]), 1, 1)))
        return rounds

    def in_turn(self, kinds: Sequence[Kind], max_steps: int) -> Iterator[Round]:
        """The kinds one after another, as in service, at several batch sizes and with sampling."""
        kinds = [*(kind for kind in kinds if not kind.beside_prefill), PLAIN]
        most = min(map(self._batch_size, kinds))
        for sampling, requests in zip(Sampling, (1, most, min(most, 2)), strict=True):
            order = [kinds[index] for index in self._rng.permutation(len(kinds))]
            pending = order[: max(max_steps // len(Sampling) - 2, 1)]
            ends = deque([1, 0, 2, 0, 3])  # short, so that one round holds them all
            yield self._round(requests, self._steps(pending, ends, requests, requests), sampling)

    def _steps(
        self, kinds: Sequence[Kind], ends: deque[int], running: int, most: int
    ) -> list[Step]:
        """As many steps of `kinds` as one round has room for. Drafts take `ends` in turn."""
        layout, steps, advanced = self._layout, list[Step](), [0] * running
        for kind in kinds:
            width, running = self._width(kind), len(advanced)
            # The request that has advanced least gets the longest right draft.
            wanted = sorted(islice(cycle(ends), running), reverse=True)
            order = advanced
            if kind.beside_prefill and kind.form is Form.RAGGED and steps:
                # An engine may take a request with no draft for one more prefill. That reads the
                # wrong recurrent state only if the step before accepted a part of its draft.
                wanted[-1], order = 0, [*(move.end for move in steps[-1].moves), 0]
            ranks = np.argsort(np.argsort(order, kind="stable"))
            chosen = [min(wanted[rank], width - 1) for rank in ranks]
            # The plain step that ends the round must have logits to be compared with too.
            is_too_deep = steps and max(np.add(advanced, chosen)) + 2 > layout.depth
            if is_too_deep or max(advanced) + width + 1 > layout.span:
                break
            if kind.beside_prefill and (
                running == most
                or running * width + layout.prompts[running] > layout.limits.step_tokens
            ):
                break
            ends.rotate(-running)
            steps.append(Step(kind, self._moves(kind, chosen)))
            moves = zip(advanced, steps[-1].moves, strict=True)
            advanced = [each + len(move.path()) for each, move in moves] + [0] * kind.beside_prefill
        return steps

    def _round(self, first: int, steps: list[Step], sampling: Sampling = Sampling.GREEDY) -> Round:
        """It ends with a plain step, in which stale KV or a wrong state of the last step shows."""
        running = first + sum(step.kind.beside_prefill for step in steps)
        return Round(first, [*steps, plain_step(running)], sampling)

    def _moves(self, kind: Kind, ends: Sequence[int]) -> tuple[Move, ...]:
        width = self._width(kind)
        widths = [width] * len(ends)
        if kind.form is Form.RAGGED or (kind.form is Form.TREE and self._layout.limits.tree_rows):
            # One request's draft is right to its end, and so may be empty.
            widths = [int(self._rng.integers(end + 1, width + 1)) for end in ends]
            widths[int(np.argmin(ends))] = min(ends) + 1
        if kind.form is Form.CUT_SHORT:
            # The first had most of its last draft accepted, and the second had less of it.
            for request in np.argsort(ends)[: 1 + (len(ends) > 2)]:
                widths[request] = min(max(ends[request] + 1, 2), width - 1)
        parents = self._tree if kind.form is Form.TREE else lambda rows: tuple(range(-1, rows - 1))
        return tuple(Move(parents(w), min(end, w - 1)) for w, end in zip(widths, ends, strict=True))

    def _tree(self, rows: int) -> tuple[int, ...]:
        """It branches at the root, so most right paths leave the first branch."""
        later = (int(self._rng.integers(max(row - 3, 0), row)) for row in range(3, rows))
        return (-1, 0, 0, *later)[:rows]

    def _width(self, kind: Kind) -> int:
        if kind.form is not Form.RAGGED:
            return kind.width
        limits = self._layout.limits
        widest = limits.ragged_width or kind.width
        return min(kind.width, widest, self._layout.span - 1, limits.draft_rows, limits.step_tokens)

    def _batch_size(self, kind: Kind) -> int:
        return self._layout.batch_size(self._width(kind), kind.form is Form.TREE)
