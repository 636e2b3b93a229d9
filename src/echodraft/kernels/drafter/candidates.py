"""What a vote source calls to set features in a feature table, which `state.py` lays out.

The host backend checks that values are in range, and the tests compare the two backends.
"""

import triton
import triton.language as tl

from echodraft.kernels.drafter import features as f
from echodraft.kernels.drafter import state as s


@triton.jit
def _store(features, feature: tl.constexpr, value, group, mask):
    column = f.LAYOUTS[feature].column + group * f.LAYOUTS[feature].column_stride
    row = f.LAYOUTS[feature].offset + group * f.LAYOUTS[feature].size + value
    tl.store(features + column, row, mask=mask)


@triton.jit
def vote(table, candidate, feature: tl.constexpr, value, group=0, mask=None):
    """Set a feature of the candidates at the indices `candidate`."""
    tl.static_assert(f.LAYOUTS[feature].per_candidate, "this is a feature of the position")
    _store(table + candidate * s.COLUMNS, feature, value, group, mask)


@triton.jit
def set_position_feature(table, feature: tl.constexpr, value, group=0, mask=None):
    """Set a feature of the position. Each must be set at every position."""
    tl.static_assert(not f.LAYOUTS[feature].per_candidate, "this is a feature of a candidate")
    _store(table + s.POSITION_FEATURES, feature, value, group, mask)
