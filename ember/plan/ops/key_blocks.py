"""How attention's keys are parted into blocks, of which a row sees only some."""

from typing import NamedTuple, Self

import numpy as np

from ember.plan.values import Doubles, Floats, Rows

MOST_BLOCKS = 1 << 24  # A float holds their numbers exactly.


class Blocks(NamedTuple):
    """A row sees `n_chosen` of the whole blocks of `size` positions, and the unfinished one."""

    n_chosen: int
    size: int
    #: `n_chosen` and `size` as an array, for the kernels.
    sizes: Floats

    @classmethod
    def of(cls, n_chosen: int, size: int) -> Self:
        return cls(n_chosen, size, np.array([n_chosen, size], np.float32))

    def drop(self, by_key: Doubles, value: float, chosen: Doubles, rows: Rows) -> Doubles:
        """A copy with `value` for the keys of the whole blocks that were not chosen."""
        out = by_key.copy()
        for row, own, position in zip(out, chosen, rows.positions, strict=True):
            keys = np.arange((position + 1) // self.size * self.size)
            row[:, keys[~np.isin(keys // self.size, own)]] = np.nan if np.isnan(own[0]) else value
        return out
