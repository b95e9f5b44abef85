"""The ops that lowering makes of a mixture of experts. Their values have a row for each pair.

A pair is a row and one of the experts that it uses. Pairs are sorted by expert, so that each
expert's matrix is read once. The last input of each op is the table that `SortPairs` makes.
"""

from typing import NamedTuple

from ember.formats.tensors import Tensor
from ember.plan.ops.op import Kernel, Op, Stages
from ember.plan.values import Floats, Indices, Value, flat


class Stack(NamedTuple):
    """A matrix of `n_rows` for each expert. In `rows`, each starts `stride` rows after the last."""

    name: str
    rows: Tensor
    n_rows: int
    stride: int
    #: [experts, n_rows]
    bias: Floats | None

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def matrix(self, expert: int) -> Tensor:
        return self.rows.rows(expert * self.stride, expert * self.stride + self.n_rows)


def table_for(n_experts: int) -> Value:
    """A new value for _experts.pyx's Table. Each row has room for a whole table of one row."""
    return Value(flat(4 + 7 * n_experts).axes, "table")


class SortPairs(Op):
    """Makes the table of the pairs whose expert's weight is not 0, or of all pairs."""

    slots: int
    all_pairs: bool

    access = "tile"
    trace_label = "sort_by_expert", "Other"

    def kernel(self) -> Kernel:
        return Kernel("sort_pairs", group=self.slots, offset=self.all_pairs)


class Gather(Op):
    """For each pair, its row of the input, which may be quantized on the way."""

    def kernel(self) -> Kernel:
        name = "gather_blocks" if self.out.dtype == "blocks" else "gather"
        return Kernel(name, offset=bool(self.inputs[0].slots))


class PairMatmul(Op):
    """Each pair's row times its expert's matrix, as in Linear or, `backwards`, Transposed."""

    stack: Stack
    n_experts: int
    backwards: bool

    access = "tile"

    def kernel(self) -> Kernel:
        stack, form = self.stack, "blocks" if self.inputs[0].dtype == "blocks" else "floats"
        name = "expert_transposed" if self.backwards else f"expert_matmul_{form}"
        bias = None if self.backwards else stack.bias
        apart = stack.stride * stack.rows.data.shape[1]
        return Kernel(name, stack.rows, bias=bias, group=self.n_experts, offset=apart)

    def flops(self, positions: Indices) -> int:
        return 2 * self.inputs[0].width * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        is_q8_0 = self.stack.rows.type.name == "Q8_0"
        return f"expert_{self.stack.name}_proj", "MatMulQ8_0" if is_q8_0 else "MatMul"


class Combine(Op):
    """For each row, the sum of its pairs' rows times their weights, in the order of the experts."""

    trace_label = "combine_experts", "Other"

    def kernel(self) -> Kernel:
        return Kernel("combine")

    def flops(self, positions: Indices) -> int:
        return 2 * self.inputs[0].slots * self.out.width * len(positions)


class PairTotals(Op):
    """The sum of each pair's row, as [rows, experts], and 0 where there is no pair."""

    def kernel(self) -> Kernel:
        return Kernel("pair_totals")


class Pairs:
    """Records the steps of one op, for the pairs that some weights give."""

    def __init__(self, weights: Value, slots: int, all_pairs: bool = False) -> None:
        self._n_experts, self._slots = weights.width, weights.width if all_pairs else slots
        self.table = table_for(weights.width)
        self.ops: list[Op] = [SortPairs((weights,), self.table, self._slots, all_pairs)]
        self._gathered: dict[tuple[Value, bool], Value] = {}

    def record(self, op: Op) -> Value:
        self.ops.append(op)
        return op.out

    def gathered(self, x: Value, quantized: bool = False) -> Value:
        if x.slots and not quantized:
            return x
        if (x, quantized) not in self._gathered:
            out = Value(x.axes, "blocks" if quantized else "float32", slots=self._slots)
            self._gathered[x, quantized] = self.record(Gather((x, self.table), out))
        return self._gathered[x, quantized]

    def times(self, x: Value, stack: Stack, backwards: bool = False) -> Value:
        x = self.gathered(x, stack.rows.type.quantized and not backwards)
        out = Value(flat(stack.width if backwards else stack.n_rows).axes, slots=self._slots)
        return self.record(PairMatmul((x, self.table), out, stack, self._n_experts, backwards))
