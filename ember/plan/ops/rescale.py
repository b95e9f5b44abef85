"""The shifts and scalings with which a sparse autoencoder prepares its input, and undoes that."""

from collections.abc import Container

import numpy as np

from ember.plan.ops.elementwise import MULTIPLY, Elementwise
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Floats, Rows, Value, like


class Affine(Op):
    """x * factors + offsets, with one of each for every column."""

    factors: Floats | None
    offsets: Floats | None

    in_place = True
    flops_per_value = 2

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        [x] = inputs
        scaled = x.copy() if self.factors is None else x * self.factors
        return scaled if self.offsets is None else scaled + self.offsets

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        if self.factors is not None:
            gradient = recorder.record(Affine((gradient,), like(self.out), self.factors, None))
        return [(self.inputs[0], gradient)]

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.offsets is None and self.inputs[0] in zeros

    def kernel(self) -> Kernel:
        return Kernel("affine", weight=self.factors, bias=self.offsets)


class Center(Op):
    """Each row less its own mean."""

    in_place = True
    flops_per_value = 2

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        centered: Doubles = inputs[0] - inputs[0].mean(axis=1, keepdims=True)
        return centered

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        return [(self.inputs[0], recorder.record(Center((gradient,), like(self.out))))]

    def kernel(self) -> Kernel:
        return Kernel("center")


class _BySpread(Op):
    """A row's spread is the root of its sum of squares over `count`."""

    count: int

    in_place = True
    flops_per_value = 3

    def spread(self, x: Doubles) -> Doubles:
        spread: Doubles = np.sqrt((x**2).sum(axis=1, keepdims=True) / self.count)
        return spread

    def slope(self, x: Doubles) -> Doubles:
        """The gradient of the spread. A row of zeros has none, which counts as 0."""
        return np.where(self.spread(x) == 0, 0, x / (self.count * self.spread(x)))


class OverSpread(_BySpread):
    """x / (the spread of x + eps). Unlike a norm's, this eps is outside the root."""

    eps: float

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        [x] = inputs
        divisor = self.spread(x) + self.eps
        return np.where(divisor == 0, 0, x / divisor)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        [x], frozen = self.inputs, recorder.holds_norms
        op = OverSpreadGradient((gradient, x), like(x), self.count, self.eps, frozen)
        return [(x, recorder.record(op))]

    def kernel(self) -> Kernel:
        return Kernel("over_spread", group=self.count, constant=self.eps)


class TimesSpread(_BySpread):
    """The first input times the spread of the second."""

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, y = inputs
        return np.where(x == 0, 0, x * self.spread(y))

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        x, y = self.inputs
        shares = [(x, recorder.record(TimesSpread((gradient, y), like(x), self.count)))]
        if not recorder.holds_norms:
            terms = recorder.record(Elementwise((gradient, x), like(x), MULTIPLY))
            shares.append((y, recorder.record(SpreadGradient((terms, y), like(y), self.count))))
        return shares

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] in zeros

    def kernel(self) -> Kernel:
        return Kernel("times_spread", group=self.count)


class OverSpreadGradient(_BySpread):
    """Reads the output's gradient and the input. With `frozen`, the spread is a constant."""

    eps: float
    frozen: bool

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        gradient, x = inputs
        divisor = self.spread(x) + self.eps
        if not self.frozen:
            along = (gradient * x).sum(axis=1, keepdims=True)
            gradient = gradient - along / divisor * self.slope(x)
        return np.where(divisor == 0, 0, gradient / divisor)

    def kernel(self) -> Kernel:
        name = "over_spread_gradient"
        return Kernel(name, group=self.count, constant=self.eps, offset=self.frozen)


class SpreadGradient(_BySpread):
    """The sum of the first input, times the slope of the second's spread."""

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        gradient: Doubles = inputs[0].sum(axis=1, keepdims=True) * self.slope(inputs[1])
        return gradient

    def kernel(self) -> Kernel:
        return Kernel("spread_gradient", group=self.count)
