"""What an experiment changed at a site, and adding that to another value."""

from collections.abc import Container

import numpy as np

from ember.plan.ops.elementwise import SCALE, Elementwise
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Rows, Value, like


class Change(Op):
    """The first input less the second. It is 0 wherever they agree, even if they are not finite."""

    #: Whether a hold may stop the gradient at the site, and leave the second input's share.
    may_be_held: bool = False

    in_place = True
    flops_per_value = 1

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        new, old = inputs
        return np.where((new == old) | (np.isnan(new) & np.isnan(old)), 0, new - old)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """Unless the site is shown, edited or held, the shares cancel, so no weight is read."""
        new, old = self.inputs
        if new not in recorder.shown and not self.may_be_held:
            return []
        negated = recorder.record(Elementwise((gradient,), like(old), SCALE, -1))
        return [(new, gradient), (old, negated)]

    def is_zero(self, zeros: Container[Value]) -> bool:
        return self.inputs[0] is self.inputs[1]

    def kernel(self) -> Kernel:
        return Kernel("change")


class AddChange(Op):
    """The sum of the inputs. Where the second is 0 it has the bits of the first, even of -0.0."""

    in_place = True
    flops_per_value = 1

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, change = inputs
        return np.where(change == 0, x, x + change)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        return [(x, gradient) for x in self.inputs]

    def is_its_first_input(self, zeros: Container[Value]) -> bool:
        return self.inputs[1] in zeros

    def kernel(self) -> Kernel:
        return Kernel("add_change")
