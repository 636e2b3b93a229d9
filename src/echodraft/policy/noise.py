"""Tell the noise and the stalls in step times from what the steps cost.

Times are logarithms here. Steps of one kind are those that should take about as long.
"""

from collections.abc import Hashable

_INITIAL, _LEAST, _STEPS = 0.5, 0.01, 64
_MEAN_DIFFERENCE = 1.13  # of two normal draws, in standard deviations
OUTLIER = 3  # standard deviations
_STALL, _STALL_MEMORY = 0.7, 500  # twice the time; timed steps


class Noise:
    """A server has one for steps with a prefill, and one for the rest.

    Attributes:
        deviation: The standard deviation of a step's time.
    """

    def __init__(self) -> None:
        self.deviation = _INITIAL
        self._last: dict[Hashable, float] = {}
        self._pairs = 0
        self._count = 0
        self._slow_in_a_row = 0
        # Of each kind whose last steps were slow: how many, and by how much the last was.
        self._slow: dict[Hashable, tuple[int, float]] = {}
        self._stalled_at = -_STALL_MEMORY
        self._is_in_doubt = False

    def measure(self, kind: Hashable, time: float) -> None:
        """Steps are compared with the last like them, so that no model's error counts as noise."""
        last, self._last[kind] = self._last.get(kind), time
        if last is not None:
            self._pairs += 1
            ratio = min(abs(time - last) / (_MEAN_DIFFERENCE * self.deviation), OUTLIER)
            rate = 1 / min(self._pairs / 2 + 3, _STEPS)
            self.deviation = max(self.deviation * (1 + rate * (ratio - 1)), _LEAST)

    def may_be_a_stall(self, kind: Hashable, error: float) -> bool:
        """A slow step is believed once the next step, or the next of its kind, is slow too.

        It takes one more on a machine that is known to stall, and if the step took twice its time:
        two kernels may well compile in a row.
        """
        self._count += 1
        alike, last_error = self._slow.pop(kind, (0, 0.0))
        if error <= OUTLIER * self.deviation:
            if alike <= 2 and last_error > _STALL:
                self._stalled_at = self._count
            self._slow_in_a_row = 0
            return False
        self._slow[kind] = alike + 1, error
        self._slow_in_a_row += 1
        slow_steps = max(alike + 1, self._slow_in_a_row)
        is_suspect = error > _STALL or self._count - self._stalled_at < _STALL_MEMORY
        self._is_in_doubt = is_suspect and slow_steps == 2
        return slow_steps <= 1 + is_suspect

    def take_doubt(self) -> bool:
        """True once after a second slow step that was not believed. The step in flight will likely
        settle the matter, so the next one need not risk being as slow."""
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        return is_in_doubt
