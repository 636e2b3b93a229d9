"""Skip drafting while it costs more than it gains. Amounts are in plain steps."""

from collections import defaultdict

_IDLE_BUDGET = 0.003  # of the running time, to notice when drafting would pay again
_MAX_CREDIT = 2.0
_MAX_SKIPPED = 64


class BackOff:
    """Drafting spends a credit that its gains pay into, and is skipped while that is used up.

    A new request may repeat itself where no earlier one did, so it is drafted for at once. Those
    tries have an allowance of their own, or a busy server would never skip a step.

    Args:
        tries: The steps that draft for a new request, after which the planner knows its drafts.

    Attributes:
        skipped: The steps in a row that did not draft.
    """

    def __init__(self, tries: int) -> None:
        self.skipped = 0
        self._credits: defaultdict[int, float] = defaultdict(lambda: _MAX_CREDIT)  # by bucket
        self._allowance = _MAX_CREDIT
        self._tries, self._tries_left = tries, 0

    def welcome(self) -> None:
        """A request has begun to decode."""
        if self._allowance > 0:
            self._tries_left = self._tries

    def pause(self) -> None:
        """This step does not draft, and the next one that may draft does."""
        self.skipped = _MAX_SKIPPED

    def resume(self) -> None:
        """This step drafts, whatever that costs."""
        self.skipped = 0

    def is_due(self, bucket: int) -> bool:
        """Whether this step drafts. If it does, `pay` for that."""
        self._credits[bucket] += _IDLE_BUDGET
        self._allowance = min(self._allowance + _IDLE_BUDGET, _MAX_CREDIT)
        is_due = self._credits[bucket] >= 0 or self.skipped >= _MAX_SKIPPED or self._tries_left > 0
        self.skipped = 0 if is_due else self.skipped + 1
        return is_due

    def pay(self, bucket: int, cost: float) -> None:
        if self._tries_left and self._credits[bucket] < 0:
            self._allowance -= min(cost, _MAX_CREDIT)
        self._tries_left = max(self._tries_left - 1, 0) if self._allowance > 0 else 0
        self._credits[bucket] = max(self._credits[bucket] - cost, -_MAX_SKIPPED * _IDLE_BUDGET)

    def earn(self, bucket: int, gain: float) -> None:
        self._credits[bucket] = min(self._credits[bucket] + gain, _MAX_CREDIT)
