"""Multiplying by a matrix of weights."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import field
from typing import ClassVar, Literal

import numpy as np

from ember.formats.tensors import Tensor
from ember.plan.ops.op import TRACE_NAMES, Kernel, Op, Recorder, Shares, Stages
from ember.plan.products import repeatable_product
from ember.plan.values import Doubles, Floats, Indices, Rows, Value, flat

_VALUES_AT_ONCE = 1 << 22  # of a matrix: 32 MB as float64


class Linear(Op):
    """x times the transpose of `weight`, plus `bias`."""

    weight: Tensor
    bias: Floats | None
    #: For some rows of a fused matrix: the GGUF name that they have in a file without fusion.
    part: str = field(default="", kw_only=True)

    access = "tile"

    def _dequantized(self) -> Iterator[tuple[slice, Doubles]]:
        """The matrix, a few rows at a time."""
        n_rows, width = self.weight.shape
        step = max(1, _VALUES_AT_ONCE // width)
        for start in range(0, n_rows, step):
            part = slice(start, start + step)
            yield part, self.weight.dequantize(part).astype(np.float64)

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return self.applied(inputs[0], np.matmul)

    def push_forward(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return self.applied(inputs[0], repeatable_product)

    def applied(self, x: Doubles, product: Callable[[Doubles, Doubles], Doubles]) -> Doubles:
        out = np.empty((len(x), self.out.width))
        for part, weights in self._dequantized() if len(x) else ():
            out[:, part] = product(x, weights.T)
        return out if self.bias is None else out + self.bias

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The rounding of the input to blocks counts as no change."""
        [x] = self.inputs
        return [(x, recorder.record(Transposed((gradient,), flat(x.width), self.weight)))]

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        before = np.zeros((len(direction), self.weight.shape[1]))
        for part, weights in self._dequantized():
            before += repeatable_product(direction[:, part], weights)
        return before

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.bias is None and self.inputs[0] in zeros

    def kernel(self) -> Kernel:
        name = "matmul" if self.wants_blocks() else "float_matmul"
        return Kernel(name, matrix=self.weight, bias=self.bias)

    def wants_blocks(self) -> bool:
        return self.weight.type.quantized

    def flops(self, positions: Indices) -> int:
        return 2 * self.inputs[0].width * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        name = TRACE_NAMES.get(self.part, self.weight_label)
        return name, "MatMulQ8_0" if self.weight.type.name == "Q8_0" else "MatMul"


class Transposed(Op):
    """x times `weight` as it is stored. This op and Linear are each other's backward pass."""

    weight: Tensor

    access: ClassVar[Literal["row", "tile"]] = "tile"

    def _linear(self, y: Value) -> Linear:
        return Linear((y,), flat(self.inputs[0].width), self.weight, None)

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return self._linear(self.out).pull_back(inputs[0], None)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        return [(self.inputs[0], recorder.record(self._linear(gradient)))]

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] in zeros

    def kernel(self) -> Kernel:
        return Kernel("transposed_matmul", matrix=self.weight)

    def flops(self, positions: Indices) -> int:
        return 2 * self.inputs[0].width * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return self.name, "MatMul"


class Quantize(Op):
    """Floats to the blocks that a quantized matmul reads. Only lowering makes this op."""

    def kernel(self) -> Kernel:
        return Kernel("quantize", group=32)


def linear_weights(ops: Iterable[Op]) -> list[Tensor]:
    """The matrices of the `Linear` ops, each once, in the order of their use."""
    return list(dict.fromkeys(op.weight for op in ops if isinstance(op, Linear)))
