"""Copies of arrays that a model's threads make together."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ember._copies import copy_arrays
from ember.levels import Team

_Floats = NDArray[np.float32]


def copies_of(arrays: Sequence[_Floats], team: Team | None) -> list[_Floats]:
    pairs = [(np.empty(each.shape, np.float32), np.ascontiguousarray(each)) for each in arrays]
    copy_arrays(pairs, team)
    return [copy for copy, _ in pairs]


def joined(arrays: Sequence[_Floats], team: Team | None) -> _Floats:
    """As `np.concatenate`."""
    ends = list(accumulate(map(len, arrays), initial=0))
    whole = np.empty((ends[-1], *arrays[0].shape[1:]), np.float32)
    parts = (whole[start:end] for start, end in pairwise(ends))
    copy_arrays(list(zip(parts, map(np.ascontiguousarray, arrays), strict=True)), team)
    return whole
