"""From the chosen rows to all rows."""

import numpy as np

from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Doubles, Rows


class Spread(Op):
    """The input has only the chosen rows. The others become zero."""

    reads = "chosen"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        out = np.zeros((len(rows.chosen), self.out.width))
        out[rows.chosen] = inputs[0]
        return out

    def kernel(self) -> Kernel:
        return Kernel("spread")
