"""Now and then run a step that looks worse than the best: one that is never timed would stay ruled
out for good. Prices are what a probe is expected to lose, in plain steps."""

import numpy as np

from echodraft.jit.compile import entry_point
from echodraft.policy.ranking import Floats

_BUDGET = 0.004  # of the running time
_MAX_CREDIT = 2.0  # which also pays for any dearer probe, and leaves a debt of at most as much
_MIN_PRICE = 0.1
_WIDER_PRICE = 0.3  # up to which a wider step is preferred, since it tells more
_MIN_GAIN = 0.02
_MAX_GAMBLE = 1.0
_KINDS = 3


@entry_point
def optimistic_choice(worth: Floats, costs: Floats, hoped_for: Floats, best: int) -> int:
    """The best step if each were as cheap as `hoped_for`. Timing it settles that."""
    gain = worth[best] - costs[best]
    choice, most = best, gain + _MIN_GAIN
    for index in range(len(worth)):
        # No step is cheaper than a plain one, so one with nothing to gain is not worth timing.
        hope = worth[index] - max(hoped_for[index], -costs[best])
        if hope > most and worth[index] - costs[index] > gain - _MAX_GAMBLE:
            choice, most = index, hope
    return choice


class Probes:
    """For costs that have changed unseen: in turn a plain step, a wider one and a narrower one."""

    def __init__(self) -> None:
        self._credit = 0.0
        self._turn = 0
        self._free = _KINDS
        self._price = _MIN_PRICE  # of the probe that is being saved for

    @property
    def due(self) -> bool:
        return self._free > 0 or self._credit >= self._price

    def advance(self) -> None:
        """A step has passed."""
        self._credit = min(self._credit + _BUDGET, _MAX_CREDIT)

    def hurry(self) -> None:
        """Costs have just changed, and it is not yet known which."""
        self._turn, self._free = 0, _KINDS

    def choose(self, gains: Floats, worth: Floats, lengths: Floats, best: int) -> int:
        """A probe, or `best` while the next one cannot be paid for.

        Args:
            gains: Each step's `worth` less its cost.
            lengths: Its draft tokens a request.
        """
        prices = np.maximum(gains[best] - gains, _MIN_PRICE)
        for turn in range(self._turn, self._turn + _KINDS):
            probe = 0
            if turn % _KINDS == 1:
                hopeful = worth > worth[best] + _MIN_GAIN
                price = max(prices.min(where=hopeful, initial=np.inf), _WIDER_PRICE)
                probe = int((lengths * (hopeful & (prices <= price))).argmax()) or best
            elif turn % _KINDS == 2:
                probe = int(np.abs(lengths - lengths[best] / 2).argmin()) or best
            if probe != best:
                break
        else:
            self._credit, self._free = 0.0, 0
            return best
        if self._free:
            self._free -= 1
        elif min(prices[probe], _MAX_CREDIT) <= self._credit:
            self._credit = max(self._credit - prices.item(probe), -_MAX_CREDIT)
        else:
            # A price follows the drafts, so it is looked at again before long.
            self._price = min(self._credit + 8 * _BUDGET, _MAX_CREDIT)
            return best
        self._turn, self._price = turn + 1, _MIN_PRICE
        return probe
