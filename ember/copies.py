"""Copies and sums of arrays, which a model's threads make together."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ember._copies import add_arrays as add_arrays
from ember._copies import are_finite as are_finite
from ember._copies import copy_arrays as copy_arrays
from ember._copies import copy_ranges as copy_ranges
from ember.levels import Team

_Floats = NDArray[np.float32]


def copies_of(arrays: Sequence[_Floats], team: Team | None) -> list[_Floats]:
    pairs = [(np.empty(each.shape, np.float32), np.ascontiguousarray(each)) for each in arrays]
    copy_arrays(pairs, team)
    return [copy for copy, _ in pairs]


def join_in(whole: _Floats, arrays: Sequence[_Floats], team: Team | None) -> _Floats:
    """Fill a contiguous array with the rows of these, in turn, and return it."""
    bounds = pairwise(accumulate(map(len, arrays), initial=0))
    each = zip(bounds, arrays, strict=True)
    copy_arrays([(whole[a:b], np.ascontiguousarray(x, np.float32)) for (a, b), x in each], team)
    return whole


def joined(arrays: Sequence[_Floats], team: Team | None) -> _Floats:
    """As `np.concatenate`."""
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    return join_in(np.empty(shape, np.float32), arrays, team)
