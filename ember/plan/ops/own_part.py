"""A matmul in which each row uses only a part of the matrix, such as one head's."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ember.plan.ops.expert_steps import Gather, table_for
from ember.plan.ops.linear import Linear, Transposed
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Indices, Rows, Value, flat


class ByOwnPart(Op):
    """The matmul `whole`, with either its input or its output cut into `n_parts` equal parts.

    A row has only the part that its token numbers, and the input's other parts count as zeros. Each
    sum has the bits that `whole` gives it. The tokens must not decrease from row to row.
    """

    whole: Linear | Transposed
    n_parts: int

    access = "tile"

    @property
    def _cuts_output(self) -> bool:
        return self.out.width < self.whole.out.width

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        [x], own = inputs, (np.arange(len(rows.tokens)), rows.tokens)
        if self._cuts_output:
            out: Doubles = self.whole.reference(rows, x).reshape(len(x), self.n_parts, -1)[own]
            return out
        padded = np.zeros((len(x), self.n_parts, x.shape[1]))
        padded[own] = x
        return self.whole.reference(rows, padded.reshape(len(x), -1))

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        [x], whole = self.inputs, self.whole
        assert isinstance(whole, Linear) and self._cuts_output
        back = Transposed((whole.out,), flat(x.width), whole.weight)
        return [(x, recorder.record(ByOwnPart((gradient,), flat(x.width), back, self.n_parts)))]

    def steps(self) -> list[Op]:
        """The parts are experts, and each row is a pair."""
        [x], table = self.inputs, table_for(self.n_parts)
        steps: list[Op] = [_BatchTokens((), table, self.n_parts)]
        if self.whole.wants_blocks():
            steps.append(Gather((x, table), Value(x.axes, "blocks")))
            x = steps[-1].out
        return [*steps, self.but(inputs=(x, table))]

    def kernel(self) -> Kernel:
        return self._kernel

    @cached_property
    def _kernel(self) -> Kernel:
        """The op keeps this, since a compiled plan has only the addresses of its arrays."""
        whole, count = self.whole, self.n_parts
        factors, n_rows = whole.weight.factors, len(whole.weight.data)
        scaled_by = None if factors is None else (factors[:1].repeat(count), n_rows)
        # As a new tensor, it has no packed copy.
        matrix = replace(whole.weight, first_row=0, scaled_by=scaled_by)
        apart = matrix.data.nbytes // count
        if isinstance(whole, Transposed):
            return Kernel("expert_transposed", matrix, group=count, offset=apart)
        bias, form = whole.bias, "blocks" if whole.wants_blocks() else "floats"
        if not self._cuts_output:
            apart, bias = apart // n_rows, None if bias is None else np.tile(bias, count)
        return Kernel(f"expert_matmul_{form}", matrix, bias=bias, group=count, offset=apart)

    def flops(self, positions: Indices) -> int:
        return self.whole.flops(positions) // self.n_parts


class _BatchTokens(Op):
    """Makes the table in which the rows with one token are one expert's pairs."""

    n_parts: int

    access = "tile"

    def kernel(self) -> Kernel:
        return Kernel("batch_tokens", group=self.n_parts)
