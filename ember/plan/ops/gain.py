"""Multiplying each value of a row by a weight of its own."""

from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Floats, Rows, Value, like


class Gain(Op):
    """What is left of an RMS norm once its input has been divided by its size."""

    weight: Floats

    in_place = True
    flops_per_value = 1

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return inputs[0] * self.weight

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        [x] = self.inputs
        return [(x, recorder.record(self.but(inputs=(gradient,), out=like(x))))]

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        return direction * self.weight

    def kernel(self) -> Kernel:
        return Kernel("gain", weight=self.weight)
