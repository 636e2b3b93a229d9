"""How a draft head's chain is merged with ours: the sizes and tables that both backends share.

At each position of the head's chain, counts say how often the head's token and ours have been right
in that context. A coarse cell knows how the two tokens relate and how sure we were. A fine one also
knows the depth and how sure the head was, and falls back on the coarse one while it has few counts.
"""

from echodraft.drafting.model import PROBABILITY_ONE

# How the head's token relates to ours. One that was sampled must not be looked at: a choice that
# depends on it would change the distribution that rejection sampling takes it to have.
AGREES, RUNNER_UP, DISAGREES, SAMPLED = range(4)
NUM_RELATIONS = 4
RUNNER_UP_PROBABILITY = PROBABILITY_ONE // 16

# Our probability is in eighths, and finer towards 1.
LEVEL_EDGES = tuple(PROBABILITY_ONE * n // 64 for n in (8, 16, 24, 32, 40, 48, 56, 60, 62, 63))
NUM_LEVELS = len(LEVEL_EDGES) + 1
NUM_DEPTHS = 3
# The head's confidence is in eighths from 1 up. 0 stands for none given.
CONFIDENCE_STEPS = 8
NUM_CONFIDENCES = 1 + CONFIDENCE_STEPS

NUM_COARSE = NUM_RELATIONS * NUM_LEVELS
FINE_PER_COARSE = NUM_DEPTHS * NUM_CONFIDENCES
NUM_CELLS = NUM_COARSE * (1 + FINE_PER_COARSE)  # the coarse ones, then each one's fine ones

POSITIONS, HEAD_RIGHT, OURS_RIGHT = range(3)  # the fields of a cell
CELL_FIELDS = 4
COUNT_BITS = 9  # counts are halved to stay within these, so that they follow a change

CELL, HEAD_TOKEN, OUR_TOKEN = range(3)  # the fields of a position that awaits its true token
POSITION_FIELDS = 3
NO_TOKEN = -1

# A sampled token that is not verified matches the target's draw with probability a = sum(p * q).
# It would have been accepted with sum(min(p, q)), which is at most a / o + 1 - o if ours has
# probability o. So ours replaces a sampled token only where o * (2 * o - 1) > a.

# Until there are counts, a head is taken to be right this often, as if seen at so many positions.
HEAD_PRIOR = PROBABILITY_ONE * 2 // 3
COARSE_PRIOR_WEIGHT, FINE_PRIOR_WEIGHT = 4, 8
