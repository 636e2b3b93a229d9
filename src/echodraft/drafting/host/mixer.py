"""Turn a ballot into probabilities, and learn from the token that came.

A candidate's logit is the fitted prior, a network with one hidden layer over the sum of its
features' embeddings, plus weights that are learned while serving: one for each feature, and some
for the token and the one before it. "None of them" has a logit of zero.
"""

from echodraft.drafting import model as m
from echodraft.drafting.host.jit import helper
from echodraft.drafting.host.simd import add_activations, bit_length, rectified_dot
from echodraft.drafting.host.state import State

_ROW_BYTES = 2 * m.HIDDEN
_WEIGHT, _GRADIENT, _SQUARES, _TOUCHED = range(4)


@helper
def _exp(logit: int) -> int:
    """e to a power that is at most zero, from Q16 to Q24."""
    return m.EXP_TABLE[min((1 << m.EXP_SHIFT - 1) - logit >> m.EXP_SHIFT, len(m.EXP_TABLE) - 1)]


@helper
def score(state: State) -> None:
    """Fill in the probability of each candidate on the ballot."""
    ballot, learned = state.ballot[0], state.learned
    embeddings = state.embeddings.ctypes.data
    hidden = ballot.hidden.ctypes.data
    shared = hidden + m.MAX_CANDIDATES * _ROW_BYTES
    ballot.hidden[m.MAX_CANDIDATES] = 0
    bias = learned[ballot.position_weight, _WEIGHT]
    for index in range(m.NUM_POSITION_FEATURES):
        add_activations(shared, shared, embeddings + ballot.position_features[index] * _ROW_BYTES)
    for candidate in range(ballot.num_candidates):
        ballot.hidden[candidate] = 0
        ballot.logits[candidate] = (
            bias
            + learned[ballot.token_weights[candidate, 0], _WEIGHT]
            + learned[ballot.token_weights[candidate, 1], _WEIGHT]
        )
    for vote in range(ballot.num_votes):
        candidate, feature = ballot.vote_candidates[vote], ballot.vote_features[vote]
        row = hidden + candidate * _ROW_BYTES
        add_activations(row, row, embeddings + feature * _ROW_BYTES)
        ballot.logits[candidate] += learned[feature, _WEIGHT]

    top = 0
    for candidate in range(ballot.num_candidates):
        row = hidden + candidate * _ROW_BYTES
        add_activations(row, row, shared)
        ballot.logits[candidate] += rectified_dot(row, embeddings + m.NUM_FEATURES * _ROW_BYTES)
        top = max(top, ballot.logits[candidate])
    total = _exp(-top)
    for candidate in range(ballot.num_candidates):
        ballot.probabilities[candidate] = _exp(ballot.logits[candidate] - top)
        total += ballot.probabilities[candidate]
    scale = (1 << 32 + m.PROBABILITY_BITS) // total
    for candidate in range(ballot.num_candidates):
        ballot.probabilities[candidate] = ballot.probabilities[candidate] * scale >> 32


@helper
def _add_gradient(state: State, index: int, gradient: int) -> None:
    learned, clocks = state.learned, state.clocks[0]
    learned[index, _GRADIENT] += gradient
    state.touched[clocks.num_touched] = index
    clocks.num_touched += 1 - learned[index, _TOUCHED]
    learned[index, _TOUCHED] = 1


@helper
def add_gradients(state: State, token: int) -> None:
    """Add what `token` teaches about the scored ballot to the step's gradients."""
    ballot = state.ballot[0]
    total = 0
    for candidate in range(ballot.num_candidates):
        gradient = (ballot.tokens[candidate] == token) * m.PROBABILITY_ONE
        gradient -= ballot.probabilities[candidate]
        total += gradient
        ballot.logits[candidate] = gradient
        if abs(gradient) >= m.MIN_GRADIENT:
            _add_gradient(state, ballot.token_weights[candidate, 0], gradient)
            _add_gradient(state, ballot.token_weights[candidate, 1], gradient)
    _add_gradient(state, ballot.position_weight, total)
    for vote in range(ballot.num_votes):
        gradient = ballot.logits[ballot.vote_candidates[vote]]
        if abs(gradient) >= m.MIN_GRADIENT:
            _add_gradient(state, ballot.vote_features[vote], gradient)


@helper
def apply_gradients(state: State) -> None:
    """One Adagrad step with the summed gradients, so the order of the requests does not matter."""
    learned, clocks = state.learned, state.clocks[0]
    for entry in range(clocks.num_touched):
        index = state.touched[entry]
        gradient = learned[index, _GRADIENT]
        squares = learned[index, _SQUARES] + (gradient * gradient >> m.PROBABILITY_BITS)
        squares = min(squares, (1 << 31) - 1)
        step = gradient * m.RATE_TABLE[bit_length(squares)]
        if index >= m.NUM_FEATURES:
            step *= m.TOKEN_RATE
        weight = learned[index, _WEIGHT] + (step + m.PROBABILITY_ONE // 2 >> m.PROBABILITY_BITS)
        learned[index, _WEIGHT] = max(-m.MAX_WEIGHT, min(weight, m.MAX_WEIGHT))
        learned[index, _SQUARES] = squares
        learned[index, _GRADIENT] = learned[index, _TOUCHED] = 0
    clocks.num_touched = 0


@helper
def _decay_range(state: State, first: int, size: int, period: int, before: int, after: int) -> None:
    learned = state.learned
    start = before % period
    for step in range(start * size // period, (start + after - before) * size // period):
        index = first + step % size
        learned[index, _WEIGHT] -= (
            learned[index, _WEIGHT] + (1 << m.DECAY_SHIFT - 1) >> m.DECAY_SHIFT
        )
        learned[index, _SQUARES] -= learned[index, _SQUARES] >> m.DECAY_SHIFT


@helper
def decay(state: State, tokens_before: int, tokens_after: int) -> None:
    """Pull back to the prior the weights that a rolling sweep passes between two times."""
    _decay_range(state, 0, m.NUM_FEATURES, m.FEATURE_DECAY_TOKENS, tokens_before, tokens_after)
    size = 1 << m.TOKEN_WEIGHT_BITS
    _decay_range(state, m.NUM_FEATURES, size, m.TOKEN_DECAY_TOKENS, tokens_before, tokens_after)
