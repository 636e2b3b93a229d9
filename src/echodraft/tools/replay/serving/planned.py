"""echodraft in the loop: the drafter and the planner that the plugins run."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.config import DraftConfig
from echodraft.drafting.draft import Draft, DraftBatch
from echodraft.drafting.host.backend import HostBackend
from echodraft.drafting.prediction import with_prediction
from echodraft.drafting.preload import Preload
from echodraft.plugin.sglang.graphs.sizes import draft_form
from echodraft.policy.contexts import Load, load_of
from echodraft.policy.forecast import share_out
from echodraft.policy.loop import Outcome, PlanLoop
from echodraft.policy.planner import Planner
from echodraft.policy.profile import Profile
from echodraft.policy.shape import Server, Step
from echodraft.tools.replay.serving.best_paths import best_paths
from echodraft.tools.replay.serving.charges import Charges
from echodraft.tools.replay.serving.loop import Request, Verified
from echodraft.tools.replay.simulate import accepted_path

_NO_DRAFTS = [Draft([], [], [])]


class Logits(Protocol):
    """A target model whose rows the drafter recycles. A log alone has none."""

    def warm_up(self, backend: HostBackend, /) -> None: ...

    def start(self, request: Request, /) -> None: ...

    def verify(self, request: Request, draft: Draft, path: list[int], /) -> NDArray[np.int32]:
        """Each row's top-k. The request then goes on from the end of `path`."""


class Planned:
    """A `Method` that calls the planner as an engine's adapter does.

    Args:
        costs: As for `Planner`.
        config: Its `max_draft_tokens` must be the longest that a step verifies.
        lag: The steps by which drafts reach the host late: 0 for an engine that waits for them.
        max_draft: The scheduler's limit on a draft at each batch size, if it has one.
        cuts_drafts: Whether a draft ends at its request's `max_tokens`. By default, with no lag.
        trees: As for `Planner`.
        charges: With `logits`, they must be given.
    """

    def __init__(
        self,
        server: Server,
        costs: Profile | float,
        config: DraftConfig,
        lag: int,
        preload: Preload | None = None,
        max_draft: Callable[[int], int] | None = None,
        cuts_drafts: bool | None = None,
        *,
        trees: tuple[Server, Profile | float] | None = None,
        charges: Charges | None = None,
        logits: Logits | None = None,
    ) -> None:
        self.planner = Planner(server, costs, server.max_batch_size, lagged=lag > 0, trees=trees)
        if config.max_draft_tokens != self.planner.max_draft:
            raise ValueError(f"drafts of {config.max_draft_tokens} do not fit {server.widths}")
        self._has_tree_steps, self._longest_chain = trees is not None, server.widths[-1] - 1
        self._charges, self._logits = charges, logits
        self._loop = PlanLoop(self.planner, lag)
        self._backend = HostBackend(config, preload, drafts_first=lag > 0)  # as the kernels do
        self._length = config.max_draft_tokens
        self._max_draft = max_draft or (lambda _: self._length)
        self._cuts_drafts = not lag if cuts_drafts is None else cuts_drafts
        self._has_trees = config.shape == "tree"
        self._known: dict[int, int] = {}  # the output tokens that the drafter has been given
        self._last: tuple[Step | None, Load] = None, Load()
        self._outcome = Outcome()  # of the last step
        if logits is not None:
            logits.warm_up(self._backend)

    def start(self, request: Request) -> None:
        turn = request.turn
        self._backend.start(
            request.index, with_prediction(turn.prompt, turn.prediction), turn.scope
        )
        self._known[request.index] = 0
        if self._logits is not None:
            self._logits.start(request)
        self._loop.forget(request.index)

    def finish(self, request: Request) -> None:
        self._extend(request)
        self._backend.finish(request.index)
        self._loop.forget(request.index)

    def observe(self, seconds: float, drafting_seconds: float | None) -> None:
        self._outcome = Outcome(None, seconds, drafting_seconds)

    def step(self, requests: Sequence[Request], prefill_rows: int) -> Verified:
        indices = np.array([request.index for request in requests])
        size, limit = len(requests), self._max_draft(len(requests))
        if any(request.done == 1 for request in requests):
            self._loop.welcome()
        is_wanted = any(request.turn.max_draft for request in requests)
        cost, _, trees = self._loop.orders(indices, is_wanted)
        one_width, longest = False, self._length if trees else self._longest_chain
        if not self._has_tree_steps:  # as on SGLang
            trees, longest = draft_form(self.planner, size, self._has_trees, bool(self._logits))
            one_width = trees
        self._backend.trees, limit = trees, min(limit, longest)
        drafts = chains = None if cost is None else self._draft(requests, cost, limit, longest)
        probabilities = drafts and drafts.probabilities
        if drafts is not None and trees and self._has_tree_steps:
            chains = best_paths(drafts, self._longest_chain)
            probabilities = np.stack((chains.probabilities, drafts.probabilities), axis=1)
        # As in an engine that drafts on the device, the last step ends with this one's drafts.
        outcome = self._outcome._replace(probabilities=probabilities)
        last, load = self._last
        self._loop.launched(indices, last, lambda: outcome, drafts is not None, load)
        contexts = np.array([request.context for request in requests])
        step, total, lengths, is_tree_step = self._loop.plan(
            indices, prefill_rows, limit, one_width, None, contexts
        )
        planned = total if lengths is None else lengths
        load = load_of(self.planner.server, step, contexts, planned, prefill_rows)
        self._last = step, load._replace(tree_step=is_tree_step)

        verified = _NO_DRAFTS * size
        if (drafts := drafts if is_tree_step else chains) is not None and total:
            lengths = share_out(drafts.probabilities, total) if lengths is None else lengths
            verified = drafts.truncated(np.minimum(lengths, drafts.lengths).tolist()).split()
        paths = [*map(_accepted, requests, verified)]
        recycled = self._recycle(requests, verified, paths, wanted=cost is not None and total > 0)
        added = 0.0, 0.0
        if charges := self._charges:
            added = (
                is_tree_step * charges.tree_step(step, contexts.tolist()),
                trees * charges.tree_drafting(contexts.tolist())
                + recycled * charges.recycling(size + total),
            )
        draft_tokens = sum(len(each.tokens) for each in verified)
        return Verified(step, draft_tokens, [*map(len, paths)], cost is not None, added)

    def _recycle(
        self,
        requests: Sequence[Request],
        drafts: Sequence[Draft],
        paths: Sequence[list[int]],
        wanted: bool,
    ) -> bool:
        """Returns whether the step's rows were recycled. The model runs either way, for its KV."""
        if self._logits is None or self._charges is None:
            return False
        wanted = wanted and self.planner.recycles(len(requests), self._charges.row_seconds)
        for request, draft, path in zip(requests, drafts, paths, strict=True):
            if request.done < len(request.turn.output):
                top = self._logits.verify(request, draft, path)
                if wanted:
                    self._backend.recycle([request.index], DraftBatch.of(draft), top[None])
        return wanted

    def _draft(
        self, requests: Sequence[Request], cost: float, limit: int, longest: int
    ) -> DraftBatch:
        for request in requests:
            self._extend(request)
        drafts = self._backend.propose([each.index for each in requests], cost, longest)
        limits = [min(each.turn.max_draft, limit) for each in requests]
        if requests[0].ends_by_length and self._cuts_drafts:
            left = (len(each.turn.output) - each.done - 1 for each in requests)
            limits = [*map(min, limits, left)]
        return drafts.padded(self._length).truncated(limits)

    def _extend(self, request: Request) -> None:
        known, self._known[request.index] = self._known[request.index], request.done
        self._backend.extend(request.index, request.turn.output[known : request.done])


def _accepted(request: Request, draft: Draft) -> list[int]:
    """Never the output's last token, which a step always adds by itself."""
    if not draft.tokens:
        return []
    output, done = request.turn.output, request.done
    return accepted_path(draft, output[done : min(done + len(draft.tokens), len(output) - 1)])
