"""Fit the drafter's prior to recorded conversations.

    python benchmarks/fit_prior.py TRACE... [--out FILE]

Each trace is replayed in the states that a server goes through: an empty memory, a memory full of
other traffic, a scope for each conversation, no memory, and prompts that end in the middle of a
text. Every ballot that the drafter learns from is recorded, and the network is fitted to them in
floating point and then rounded. No feature holds a token id, so the prior serves any tokenizer.
"""

import argparse
from pathlib import Path

import numba
import numpy as np
from traces import parse_traces

from echodraft import DraftConfig
from echodraft.drafting import model as m
from echodraft.drafting.host.backend import HostBackend
from echodraft.drafting.host.simd import load_token
from echodraft.drafting.host.votes import gather_votes, lanes_for
from echodraft.drafting.prior import PRIOR_PATH
from echodraft.logs.turns import Turn
from echodraft.replay.simulate import replay

DRAFT_TOKENS = 16
EPOCHS = 6
BATCH = 512
PEAK_RATE = 0.006
WEIGHT_DECAY = 0.02
# A ballot is recorded as int16: candidates, votes, the right candidate or -1, the position's
# features, then a candidate and a feature for each vote.
HEADER = 3 + m.NUM_POSITION_FEATURES


@numba.njit
def record_ballots(state, slot, address, count, out):
    """Record the ballots of the `count` tokens committed since the scan. Returns their sizes."""
    request, ballot = state.requests[slot], state.ballot[0]
    lanes, end, sizes = request.lanes, 0, []
    for depth in range(min(count, DRAFT_TOKENS)):
        position = address + 4 * (request.scanned + depth)
        token = load_token(position)
        gather_votes(state, slot, depth, lanes, position)
        lanes &= lanes_for(state, slot, depth, token)
        candidates, votes = ballot.num_candidates, ballot.num_votes
        right = np.flatnonzero(ballot.tokens[:candidates] == token)
        row = out[end : end + HEADER + 2 * votes]
        row[0], row[1], row[2] = candidates, votes, right[0] if len(right) else -1
        row[3:HEADER] = ballot.position_features
        row[HEADER::2] = ballot.vote_candidates[:votes]
        row[HEADER + 1 :: 2] = ballot.vote_features[:votes]
        sizes.append(len(row))
        end += len(row)
    return np.array(sizes)


class Recorder:
    """A drafter for `replay` that keeps the ballots that it sees."""

    def __init__(self, prior, memory_mb=64, token_cost=0.02, private=False, resumes=False):
        config = DraftConfig(max_draft_tokens=DRAFT_TOKENS, shape="tree", memory_mb=memory_mb)
        self.backend = HostBackend(config, prior=prior)
        self.token_cost, self.private, self.resumes = token_cost, private, resumes
        self.scope, self.opening = 0, []
        self.buffer = np.empty(DRAFT_TOKENS * (HEADER + 2 * m.MAX_VOTES), np.int16)
        self.ballots, self.sizes = [], []

    def start(self, request_id, prompt_ids, _scope):
        prompt = prompt_ids.tolist()
        self.scope += self.private and prompt[: len(self.opening)] != self.opening
        self.opening, self.proposed = prompt, False
        self.backend.start(request_id, prompt, str(self.scope))

    def extend(self, request_id, token_ids):
        if self.resumes and not self.proposed:  # then the first draft comes before any output
            self.backend.finish(request_id)
            self.backend.start(request_id, self.opening + token_ids, str(self.scope))
            return
        self.backend.extend(request_id, token_ids)
        if self.proposed:
            slot = self.backend._slot(request_id)
            address, _ = self.backend._locate(slot)
            sizes = record_ballots(self.backend.state, slot, address, len(token_ids), self.buffer)
            self.ballots.append(self.buffer[: sizes.sum()].copy())
            self.sizes.append(sizes)

    def propose(self, request_ids):
        self.proposed = True
        return self.backend.propose(request_ids, self.token_cost, DRAFT_TOKENS).split()

    def finish(self, request_id):
        self.backend.finish(request_id)


def resumed(turns, seed=0):
    """Short requests that take up an answer at a random token, as a retracted request does."""
    random = np.random.default_rng(seed)
    for prompt, output, *_ in turns:
        cut = random.integers(len(output))
        yield Turn(np.append(prompt, np.int32(output[:cut])), output[cut : cut + 32])


def collect(traces, prior):
    """All ballots in one array, and where each starts."""
    everything = [turn for turns in traces for turn in turns]
    runs = [(Recorder(prior), turns) for turns in traces]
    runs.append((Recorder(prior, token_cost=0.2), everything))
    runs.append((Recorder(prior, private=True), [t for turns in traces for t in turns[:120]]))
    runs.append((Recorder(prior, memory_mb=0), everything[::6]))
    runs.append((Recorder(prior, private=True), resumed(everything)))
    runs.append((Recorder(prior, private=True, resumes=True), resumed(everything, seed=1)))
    for recorder, turns in runs:
        replay(recorder, turns)
    sizes = np.concatenate([size for recorder, _ in runs for size in recorder.sizes])
    ballots = np.concatenate([ballot for recorder, _ in runs for ballot in recorder.ballots])
    return ballots, np.cumsum(sizes) - sizes


@numba.njit(fastmath=True)
def backpropagate(network, ballots, starts, gradient):
    """Add the gradient of the log loss of some ballots to `gradient`. Returns that loss."""
    hidden = np.empty((m.MAX_CANDIDATES, m.HIDDEN), np.float32)
    shared = np.empty(m.HIDDEN, np.float32)
    odds = np.empty(m.MAX_CANDIDATES, np.float32)
    output, zero, loss = m.NUM_FEATURES, np.float32(0), 0.0
    for start in starts:
        candidates, votes, right = ballots[start], ballots[start + 1], ballots[start + 2]
        first, end = start + HEADER, start + HEADER + 2 * votes
        shared[:] = 0
        for at in range(start + 3, first):
            for unit in range(m.HIDDEN):
                shared[unit] += network[ballots[at], unit]
        for candidate in range(candidates):
            for unit in range(m.HIDDEN):
                hidden[candidate, unit] = shared[unit]
        for at in range(first, end, 2):
            candidate, feature = ballots[at], ballots[at + 1]
            for unit in range(m.HIDDEN):
                hidden[candidate, unit] += network[feature, unit]
        for candidate in range(candidates):
            logit = zero
            for unit in range(m.HIDDEN):
                logit += max(hidden[candidate, unit], zero) * network[output, unit]
            odds[candidate] = np.exp(min(max(logit, -30), 30))
        total = 1 + odds[:candidates].sum()
        loss -= np.log((odds[right] if right >= 0 else 1) / total)

        shared[:] = 0
        for candidate in range(candidates):
            error = np.float32(odds[candidate] / total - (candidate == right))
            for unit in range(m.HIDDEN):
                active = max(hidden[candidate, unit], zero)
                gradient[output, unit] += error * active
                hidden[candidate, unit] = error * network[output, unit] if active > 0 else zero
                shared[unit] += hidden[candidate, unit]
        for at in range(start + 3, first):
            for unit in range(m.HIDDEN):
                gradient[ballots[at], unit] += shared[unit]
        for at in range(first, end, 2):
            candidate, feature = ballots[at], ballots[at + 1]
            for unit in range(m.HIDDEN):
                gradient[feature, unit] += hidden[candidate, unit]
    return loss


def train(ballots, starts, epochs):
    """AdamW, with a rate that falls to zero. Returns the network in Q8."""
    random = np.random.default_rng(0)
    network = np.zeros((m.NUM_FEATURES + 1, m.HIDDEN), np.float32)
    # Other features start at zero and stay there if no trace has them, as with a corpus's.
    for first, size in (m.F_DEPTH, m.NUM_BUCKETS), (m.F_SEEN, m.NUM_DISTANCES):
        network[first : first + size] = random.normal(0.1, 0.1, m.HIDDEN)
    network[-1] = random.normal(-0.1, 0.4, m.HIDDEN)
    mean, variance = np.zeros_like(network), np.zeros_like(network)
    per_epoch, step = len(starts) // BATCH, 0
    for epoch in range(epochs):
        loss = 0.0
        for batch in np.array_split(random.permutation(starts), per_epoch):
            gradient = np.zeros_like(network)
            loss += backpropagate(network, ballots, batch, gradient)
            step += 1
            mean += 0.1 * (gradient - mean)
            variance += 0.001 * (gradient * gradient - variance)
            rate = PEAK_RATE * min(step / 100, 1 - step / (epochs * per_epoch))
            scale = np.sqrt(variance / (1 - 0.999**step)) + 0.02
            network -= rate * (mean / scale + WEIGHT_DECAY * network)
        print(f"epoch {epoch + 1}: log loss {loss / len(starts):.4f}", flush=True)
    return np.round(network * m.NETWORK_ONE).astype(np.int16)


def fit(traces):
    """Which positions are learned from depends on the drafts, so a rough prior is fitted first."""
    blank = np.zeros((m.NUM_FEATURES + 1, m.HIDDEN), np.int16)
    rough = train(*collect([turns[: len(turns) // 6] for turns in traces], blank), epochs=2)
    return train(*collect(traces, rough), EPOCHS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=PRIOR_PATH)
    args, traces = parse_traces(parser)
    np.save(args.out, fit([*traces.values()]))


if __name__ == "__main__":
    main()
