"""Products of a row of streams, [streams, width], with a vector or with a weight for each stream.

The three are each other's gradients. Under relp neither factor's gradient is halved: the weights
are gates, as attention's are.
"""

from typing import Any, ClassVar

import numpy as np

from ember.plan.ops.op import Kernel, Op, Recorder, Shares, Stages
from ember.plan.values import Doubles, Floats, Indices, Rows, Value, like


class Constant(Op):
    """The same values in every row."""

    values: Floats

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return np.tile(self.values.astype(np.float64), (len(rows.tokens), 1))

    def kernel(self) -> Kernel:
        return Kernel("constant", weight=self.values)


class _Product(Op):
    #: What the two inputs and `out` are: "sw" is the streams, "s" their weights and "w" a vector.
    forms: ClassVar[tuple[str, str, str]]
    kernel_name: ClassVar[str]

    cpu_only = True

    @property
    def _sizes(self) -> tuple[int, int]:
        widths = dict(zip(self.forms, (x.width for x in (*self.inputs, self.out)), strict=True))
        return widths["s"], widths["w"]

    def reference(self, rows: Rows, *inputs: Doubles) -> Any:
        n_rows = len(inputs[0])
        shaped = (
            x.reshape(n_rows, *self._sizes) if form == "sw" else x
            for x, form in zip(inputs, self.forms, strict=False)
        )
        return np.einsum("r{},r{}->r{}".format(*self.forms), *shaped).reshape(-1, self.out.width)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """A constant is made again, so that no tape keeps it."""
        makers = [recorder.makers[x] for x in self.inputs]
        known = {self.forms[2]: gradient}
        for form, op in zip(self.forms, makers, strict=False):
            is_constant = isinstance(op, Constant)
            known[form] = recorder.record(op.but(out=like(op.out))) if is_constant else op.out
        for form, op in zip(self.forms, makers, strict=False):
            if not isinstance(op, Constant):
                kind = {"sw": Outer, "w": WeightedSum, "s": StreamDots}[form]
                operands = known[kind.forms[0]], known[kind.forms[1]]
                yield op.out, recorder.record(kind(operands, like(op.out)))

    def kernel(self) -> Kernel:
        n_streams, width = self._sizes
        return Kernel(self.kernel_name, group=width, offset=n_streams)

    def flops(self, positions: Indices) -> int:
        n_streams, width = self._sizes
        return 2 * n_streams * width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return self.kernel_name, "Other"


class Outer(_Product):
    """Stream s is the vector times weight s."""

    forms, kernel_name = ("w", "s", "sw"), "outer"


class WeightedSum(_Product):
    """The sum of the streams, in their order, each times its weight."""

    forms, kernel_name = ("sw", "s", "w"), "weighted_sum"


class StreamDots(_Product):
    """Each stream's dot product with the vector."""

    forms, kernel_name = ("sw", "w", "s"), "stream_dots"
