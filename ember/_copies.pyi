from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.levels import Team

def copy_arrays(pairs: list[tuple[NDArray[Any], NDArray[Any]]], team: Team | None) -> None: ...
def copy_ranges(
    target: NDArray[Any], source: NDArray[Any], ranges: NDArray[np.int64], team: Team | None
) -> None: ...
def address(array: NDArray[Any] | None) -> int: ...
