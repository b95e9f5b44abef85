"""Choosing a sparse autoencoder's active features, and decoding them."""

import numpy as np

from ember.plan.ops.linear import Transposed
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Floats, Indices, Rows, Value, like


class WhereActive(Op):
    """The first input where the second is not 0, and else 0."""

    in_place = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return np.where(inputs[1] == 0, 0, inputs[0])

    def kernel(self) -> Kernel:
        return Kernel("where_active")


class _Choice(Op):
    """Keeps some values of its first input, and sets the others to 0."""

    in_place = True

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """Which features are active is held fixed."""
        return [
            (self.inputs[0], recorder.record(WhereActive((gradient, self.out), like(self.out))))
        ]


class Threshold(_Choice):
    """The first input where it is positive and the second is above its threshold, and else 0."""

    thresholds: Floats

    flops_per_value = 2

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, tested = inputs
        return np.where((x <= 0) | (tested <= self.thresholds), 0, x)

    def kernel(self) -> Kernel:
        return Kernel("threshold", weight=self.thresholds)


class TopK(_Choice):
    """Keeps the `k` largest positive values of each `group`, or the `k` largest `by_magnitude`.

    Of equal values, those with the lowest indices are kept. A NaN counts as the largest.
    """

    k: int
    group: int
    by_magnitude: bool

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x = inputs[0].reshape(-1, self.group)
        x = x if self.by_magnitude else np.maximum(x, 0)
        return _largest(x, np.abs(x), self.k).reshape(inputs[0].shape)

    def kernel(self) -> Kernel:
        name = "abs_top_k" if self.by_magnitude else "top_k"
        return Kernel(name, group=self.group, window=self.k)


class SignedThreshold(_Choice):
    """The input where it is above its threshold, even if it is negative, and else 0."""

    thresholds: Floats

    flops_per_value = 1

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return np.where(inputs[0] <= self.thresholds, 0, inputs[0])

    def kernel(self) -> Kernel:
        return Kernel("signed_threshold", weight=self.thresholds)


class SignedTopK(_Choice):
    """Keeps the `k` largest values of a row, even negative ones. Ties and NaN are as in TopK."""

    k: int

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return _largest(inputs[0], inputs[0], self.k)

    def kernel(self) -> Kernel:
        return Kernel("signed_top_k", group=self.out.width, window=self.k)


class Decode(Transposed):
    """Transposed for an x that is mostly 0. It reads only the rows of `weight` that x uses."""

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


def _largest(x: Doubles, ranks: Doubles, k: int) -> Doubles:
    kept, out = np.lexsort((-ranks, ~np.isnan(x)))[:, :k], np.zeros_like(x)
    np.put_along_axis(out, kept, np.take_along_axis(x, kept, axis=1), axis=1)
    return out
