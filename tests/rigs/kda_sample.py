"""Which KDA cases `make test` runs. Each takes seconds, so `make test-all` runs the others."""

from dataclasses import replace

import pytest

from tests.rigs import kda

_SHAPES = (32, 16), (64, 8), (128, 3), (128, 16), (64, 3)  # a tile, and a number of positions


def each_mode(shift):
    """One case of the grid for each gate mode. Together they have every tile and width."""
    shapes = _SHAPES[shift:] + _SHAPES[:shift]
    return [
        replace(mode, tile=tile, steps=steps)
        for mode, (tile, steps) in zip(kda.MODES, shapes, strict=True)
    ]


def all_cases(quick):
    """Every case as a test's parameter, marked as slow unless it is in `quick`."""
    cases = kda.GRID + kda.EDGES
    assert set(quick) <= set(cases)
    return [
        pytest.param(case, marks=() if case in quick else pytest.mark.slow, id=str(case))
        for case in cases
    ]
