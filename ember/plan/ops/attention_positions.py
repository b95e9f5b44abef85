"""What tells positions apart in attention without RoPE: a bias by distance, and a growing scale."""

from typing import NamedTuple, Self

import numpy as np

from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Doubles, Floats, Rows

MOST_DISTANCES = 1 << 24  # `sizes` holds them exactly.


class Distances(NamedTuple):
    """What makes attention relative. Scores and Softmax then read a second input.

    Its row has a sink for each head, and then each head's terms. A score gains the dot product of
    its head's terms with the column for the key's distance, if there is one.
    """

    #: [terms, distances], with distance 0 last, so that the columns run as the keys do.
    table: Floats
    #: The table's shape, for the kernels.
    sizes: Floats

    @classmethod
    def of(cls, by_distance: Floats) -> Self:
        table = np.ascontiguousarray(by_distance[::-1].T)
        return cls(table, np.array(table.shape, np.float32))

    def columns(self, n_keys: int) -> Doubles:
        """The table's columns for a row's last `n_keys` keys, as [terms, keys]."""
        near = self.table[:, -n_keys:].astype(np.float64)
        return np.pad(near, ((0, 0), (n_keys - near.shape[1], 0)))


class LogScale(Op):
    """Each value of a row is 1 + alpha * ln max(1, (position + 1) / floor)."""

    alpha: float
    floor: int

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        scale = 1 + self.alpha * np.log(np.maximum(1, (rows.positions + 1.0) / self.floor))
        return np.repeat(scale[:, None], self.out.width, axis=1)

    def kernel(self) -> Kernel:
        return Kernel("log_scale", offset=self.floor, constant=self.alpha)
