"""Taking a part of each row."""

from dataclasses import dataclass

from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Doubles, Rows


@dataclass(frozen=True, eq=False)
class Columns(Op):
    """A copy of each row from column `start` on, as wide as `out`."""

    start: int

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return inputs[0][:, self.start : self.start + self.out.width].copy()

    def kernel(self) -> Kernel:
        return Kernel("columns", offset=self.start, group=self.inputs[0].width)
