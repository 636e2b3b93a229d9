"""What the planner reports. A front end imports this, and has no need of numba."""

from typing import NamedTuple


class Gauges(NamedTuple):
    """The planner's estimates at the latest batch size."""

    token_cost: float | None = None
    speedup: float | None = None
