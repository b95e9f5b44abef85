"""Taking a part of each row, and joining rows."""

from collections.abc import Container

import numpy as np

from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Indices, Rows, Value, like


class Columns(Op):
    """A copy of each row from column `start` on, as wide as `out`."""

    start: int

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return inputs[0][:, self.start : self.start + self.out.width].copy()

    def kernel(self) -> Kernel:
        return Kernel("columns", offset=self.start, group=self.inputs[0].width)


class Join(Op):
    """Each row of the first input, and then that of the second."""

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return np.hstack(inputs)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        for x, start in zip(self.inputs, (0, self.inputs[0].width), strict=True):
            yield x, recorder.record(Columns((gradient,), like(x), start))

    def kernel(self) -> Kernel:
        return Kernel("join")


class PickHeads(Op):
    """Head i is the input's head `heads[i]`, or zeros if that is -1. No head is picked twice."""

    heads: Indices

    cpu_only = True
    trace_label = "pick_heads", "Other"

    @property
    def head_dim(self) -> int:
        return self.out.width // len(self.heads)

    def _picked(self, x: Doubles) -> Doubles:
        by_head = x.reshape(len(x), self.inputs[0].width // self.head_dim, self.head_dim)
        picked = np.where(self.heads[:, None] < 0, 0.0, by_head[:, self.heads])
        return picked.reshape(len(x), self.out.width)

    def _undone(self, x: Value) -> "PickHeads":
        places = np.full(self.inputs[0].width // self.head_dim, -1, np.int32)
        places[self.heads] = np.arange(len(self.heads))
        return PickHeads((x,), like(self.inputs[0]), places)

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return self._picked(inputs[0])

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        return [(self.inputs[0], recorder.record(self._undone(gradient)))]

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        return self._undone(self.out)._picked(direction)

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] in zeros

    def kernel(self) -> Kernel:
        return Kernel("pick_heads", weight=self.heads, group=self.head_dim)
