"""Dot products with vectors that depend on a row's position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Doubles, Floats, Indices, Rows


@dataclass(frozen=True, eq=False)
class Vectors:
    """Position p has the vectors `rows[starts[p] : starts[p + 1]]`."""

    rows: Floats
    starts: Indices

    @property
    def most(self) -> int:
        return int(np.diff(self.starts).max())


class Along(Op):
    """A row's dot product with each vector of its position, and then zeros up to `most`."""

    vectors: Vectors

    access = "tile"
    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        [x], starts = inputs, self.vectors.starts
        out = np.zeros((len(x), self.out.width))
        for row, own, at in zip(out, x, rows.positions.tolist(), strict=True):
            products = self.vectors.rows[starts[at] : starts[at + 1]] @ own
            row[: len(products)] = products
        return out

    def kernel(self) -> Kernel:
        return Kernel("along", weight=self.vectors.rows, bias=cast(Floats, self.vectors.starts))
