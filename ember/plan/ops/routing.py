"""Choosing experts from a router's logits."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.op import Kernel, Op, Recorder, Shares, Stages
from ember.plan.values import Doubles, Indices, Rows, Value, like


@dataclass(frozen=True, eq=False)
class Choose(Op):
    """The softmax of the logits for the `count` largest of them, and 0 for the others.

    Of equal logits, the expert with the lower number goes first. If `normalized`, the softmax is
    over the chosen logits alone, so that the weights sum to 1.
    """

    count: int
    normalized: bool

    def softmax(self, logits: Doubles) -> tuple[Doubles, NDArray[np.bool_]]:
        """The softmax of the logits, and which experts are chosen."""
        order = np.argsort(np.where(np.isnan(logits), -np.inf, -logits), axis=1, kind="stable")
        chosen = np.argsort(order, axis=1) < self.count
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        shares = np.where(chosen, shares, 0) if self.normalized else shares
        return shares / shares.sum(axis=1, keepdims=True), chosen

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        shares, chosen = self.softmax(inputs[0])
        return np.where(chosen, shares, 0)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The choice itself is held fixed."""
        [logits] = self.inputs
        return [(logits, recorder.record(ChooseGradient((logits, gradient), like(logits), self)))]

    def kernel(self) -> Kernel:
        return Kernel("choose", group=self.count, offset=self.normalized)

    def flops(self, positions: Indices) -> int:
        return 4 * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return "choose_experts", "Other"


@dataclass(frozen=True, eq=False)
class ChooseGradient(Op):
    """The gradient of a router's logits, from those logits and the weights' gradient."""

    forward: Choose

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        shares, chosen = self.forward.softmax(inputs[0])
        gradient = np.where(chosen, inputs[1], 0)
        out: Doubles = shares * (gradient - (shares * gradient).sum(axis=1, keepdims=True))
        return out

    def kernel(self) -> Kernel:
        return self.forward.kernel()._replace(name="choose_gradient")
