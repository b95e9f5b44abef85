"""Multiplying by a matrix of floats that is stored [in, out], as an SAE's matrices are."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from ember.formats.tensors import Tensor
from ember.plan.ops.columns import PickHeads
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Kernel, Op, Recorder, Shares, Stages
from ember.plan.values import Doubles, Indices, Rows, Value, flat


@dataclass(frozen=True, eq=False)
class Product(Op):
    """x times `weight`."""

    weight: Tensor

    access: ClassVar[Literal["row", "tile"]] = "tile"

    def _transpose(self, y: Value) -> Linear:
        return Linear((y,), flat(self.inputs[0].width), self.weight, None)

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return self._transpose(self.out).pull_back(inputs[0], None)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        return [(self.inputs[0], recorder.record(self._transpose(gradient)))]

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] in zeros

    def kernel(self) -> Kernel:
        return Kernel("transposed_matmul", matrix=self.weight)

    def flops(self, positions: Indices) -> int:
        return 2 * self.inputs[0].width * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return self.name, "MatMul"


class Decode(Product):
    """For an x that is mostly 0. Only the rows of `weight` for its other values are read."""

    access = "row"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        out = np.zeros((len(inputs[0]), self.out.width))
        for row, amounts in zip(out, inputs[0], strict=True):
            if len(active := np.flatnonzero(amounts).astype(np.int32)):
                row[:] = amounts[active] @ self.weight.dequantize(active).astype(np.float64)
        return out

    def kernel(self) -> Kernel:
        return Kernel("decode", matrix=self.weight)

    def flops(self, positions: Indices) -> int:
        """The real cost depends on the values."""
        return 0


class DenseDecode(Linear):
    """For a decoder with a column for each feature. All of it is read, so it can stay mapped."""

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] in zeros


class Slice(PickHeads):
    """One layer's part of what a cross-layer decoder gives."""

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] in zeros
