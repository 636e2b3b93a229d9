"""Replay requests through the host drafter and record the examples that it learns from.

This is the only module of `training` that knows the drafter's internals.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import NDArray

from echodraft import Draft, DraftConfig
from echodraft.drafting import features as f
from echodraft.drafting import model as m
from echodraft.drafting.host.backend import HostBackend
from echodraft.drafting.host.corpus import Corpus
from echodraft.drafting.host.simd import load_token
from echodraft.drafting.host.state import TOKEN_BYTES, State
from echodraft.drafting.host.votes import gather_votes, matches_for
from echodraft.drafting.prior import Prior
from echodraft.drafting.tokens import TokenIds
from echodraft.tools.logs.turns import Turn
from echodraft.tools.replay.simulate import Tally, replay
from training.examples import HEADER, NUM_CANDIDATES, NUM_OWN, NUM_SHARED, TARGET, Examples

# A feature's constant is its index in LAYOUTS, and the features are the module's first integers.
_NAMES = [name for name, value in vars(f).items() if isinstance(value, int)][: len(f.LAYOUTS)]
# The prior's rows for each feature. The row after the last is the output layer.
FEATURE_ROWS = {name.lower(): f.LAYOUTS[getattr(f, name)].rows for name in _NAMES}
PRIOR_SHAPE = (f.NUM_FEATURES + 1, m.HIDDEN)
PRIOR_SCALE = m.NETWORK_ONE

_MAX_RECORD = HEADER + f.NUM_POSITION_FEATURES + f.MAX_CANDIDATES + f.MAX_VOTES


@dataclass(frozen=True)
class Scenario:
    """Requests, and the fresh server that they are replayed on."""

    turns: Sequence[Turn]
    config: DraftConfig
    corpus: Sequence[int] = ()  # an external corpus, in which -1 ends a document
    resumes: bool = False  # whether a request's first draft comes before any output


@numba.njit
def _write_examples(
    state: State, req_index: int, address: int, records: NDArray[np.int16], sizes: NDArray[np.int64]
) -> int:
    """Write one example for each of the `len(sizes)` tokens after the last draft's start.

    `address` is that of the request's first token. Returns how much of `records` was filled.
    """
    request, candidates = state.requests[req_index], state.candidates[0]
    matches, end = request.matches, 0
    for depth in range(len(sizes)):
        position = address + (request.scan_length + depth) * TOKEN_BYTES
        token = load_token(position)
        gather_votes(state, req_index, depth, matches, position)
        matches &= matches_for(state, req_index, depth, token)

        record = records[end:]
        record[TARGET], record[NUM_SHARED] = 0, f.NUM_POSITION_FEATURES
        record[NUM_CANDIDATES], record[NUM_OWN] = candidates.num_candidates, candidates.num_votes
        for index in range(f.NUM_POSITION_FEATURES):
            record[HEADER + index] = candidates.position_features[index]
        counts = HEADER + f.NUM_POSITION_FEATURES
        size = counts + candidates.num_candidates
        for candidate in range(candidates.num_candidates):
            if candidates.tokens[candidate] == token:
                record[TARGET] = 1 + candidate
            first = size
            for vote in range(candidates.num_votes):
                if candidates.vote_candidates[vote] == candidate:
                    record[size] = candidates.vote_features[vote]
                    size += 1
            record[counts + candidate] = size - first
        sizes[depth] = size
        end += size
    return end


class _Recorder:
    """A drafter for `replay`, which runs one request at a time."""

    def __init__(self, scenario: Scenario, prior: Prior) -> None:
        self._config, self._resumes = scenario.config, scenario.resumes
        self._backend = HostBackend(scenario.config, prior=prior)
        if scenario.corpus:
            self._backend.set_corpora([Corpus(scenario.corpus)])
        self._buffer = np.empty(self._config.max_draft_tokens * _MAX_RECORD, np.int16)
        self.records, self.sizes = array("h"), array("q")

    def start(self, request_id: Hashable, prompt_ids: TokenIds, scope: str = "") -> None:
        self._prompt, self._scope, self._drafted = prompt_ids, scope, False
        self._backend.start(request_id, prompt_ids, scope)

    def extend(self, request_id: Hashable, token_ids: TokenIds) -> None:
        if self._resumes and not self._drafted:
            self._backend.finish(request_id)
            self._backend.start(request_id, np.append(self._prompt, token_ids), self._scope)
            return
        self._backend.extend(request_id, token_ids)
        if self._drafted:
            req_index = self._backend._req_index(request_id)
            address, _ = self._backend._locate(req_index)
            sizes = np.empty(min(len(token_ids), self._config.max_draft_tokens), np.int64)
            end = _write_examples(self._backend.state, req_index, address, self._buffer, sizes)
            self.records.frombytes(self._buffer[:end].tobytes())
            self.sizes.frombytes(sizes.tobytes())

    def propose(self, request_ids: Iterable[Hashable]) -> list[Draft]:
        self._drafted = True
        cost, limit = self._config.token_cost, self._config.max_draft_tokens
        return self._backend.propose(request_ids, cost, limit).split()

    def finish(self, request_id: Hashable) -> None:
        self._backend.finish(request_id)


def record(scenario: Scenario, prior: Prior) -> tuple[Examples, Tally]:
    """The examples of a replay with `prior`, and its counts."""
    recorder = _Recorder(scenario, prior)
    tally = replay(recorder, scenario.turns)
    return Examples(np.asarray(recorder.records), np.asarray(recorder.sizes)), tally
