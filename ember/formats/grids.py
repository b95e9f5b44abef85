"""The grids of the IQ types, from the `gguf` package, as simd/coded.h reads them."""

from functools import cache

import numpy as np
from numpy.typing import NDArray


@cache
def grid_of(type_name: str) -> NDArray[np.uint16]:
    """A type's grid, in 16 bits for each entry. One more is padding: a kernel may read two.

    A weight is given by its rank among the grid's values. The low byte has an entry's even weights,
    and the high byte its odd ones.
    """
    import gguf

    kind = getattr(gguf.quants, type_name)
    kind.init_grid()
    grid = kind.grid.reshape(kind.grid_shape)
    ranks, weights = np.searchsorted(np.unique(grid), grid), np.arange(grid.shape[1])
    shifts = 8 * (weights % 2) + 16 // len(weights) * (weights // 2)
    return np.append((ranks << shifts).sum(axis=1), 0).astype(np.uint16)
