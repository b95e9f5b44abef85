"""Choosing experts from a router's logits."""

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.elementwise import sigmoid
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Floats, Rows, Value, like


class Choose(Op):
    """The softmax of the logits for the `count` largest of them, and 0 for the others.

    Of equal logits, the expert with the lower number goes first. If `normalized`, the softmax is
    over the chosen logits alone, so that the weights sum to 1.
    """

    count: int
    normalized: bool

    flops_per_value = 4
    trace_label = "choose_experts", "Other"

    def best(self, scores: Doubles, logits: Doubles) -> NDArray[np.bool_]:
        order = np.lexsort((-logits, np.where(np.isnan(scores), -np.inf, -scores)))
        return np.argsort(order, axis=1) < self.count

    def log_slope(self, logits: Doubles) -> Doubles:
        """The slope of the logarithm of a share, before it is divided by the sum."""
        return np.ones_like(logits)

    def shares(self, logits: Doubles) -> tuple[Doubles, NDArray[np.bool_]]:
        """Each expert's share of the sum, and which experts are chosen."""
        chosen = self.best(logits, logits)
        shares = np.exp(logits - logits.max(axis=1, keepdims=True))
        shares = np.where(chosen, shares, 0) if self.normalized else shares
        return shares / shares.sum(axis=1, keepdims=True), chosen

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        shares, chosen = self.shares(inputs[0])
        return np.where(chosen, shares, 0)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The choice itself is held fixed."""
        [logits] = self.inputs
        return [(logits, recorder.record(ChooseGradient((logits, gradient), like(logits), self)))]

    def kernel(self) -> Kernel:
        return Kernel("choose", group=self.count, offset=self.normalized)


class ChooseBySigmoid(Choose):
    """Sigmoids in place of the softmax, each divided by their sum plus `eps`.

    The choice is by sigmoid plus `bias`, which has no part in a weight. Large logits have sigmoids
    that round alike, so of equal scores the larger logit goes first. A logit of -inf goes last
    whatever its bias, so that it bans an expert here too.
    """

    bias: Floats
    eps: float

    def log_slope(self, logits: Doubles) -> Doubles:
        slope: Doubles = sigmoid(-logits)
        return slope

    def shares(self, logits: Doubles) -> tuple[Doubles, NDArray[np.bool_]]:
        shares = sigmoid(logits)
        chosen = self.best(np.where(logits == -np.inf, logits, shares + self.bias), logits)
        shares = np.where(chosen, shares, 0) if self.normalized else shares
        return shares / (shares.sum(axis=1, keepdims=True) + self.eps), chosen

    def kernel(self) -> Kernel:
        return super().kernel()._replace(bias=self.bias, constant=self.eps)


class ChooseGradient(Op):
    """The gradient of a router's logits, from those logits and the weights' gradient."""

    forward: Choose

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        shares, chosen = self.forward.shares(inputs[0])
        gradient = np.where(chosen, inputs[1], 0)
        out: Doubles = shares * (gradient - (shares * gradient).sum(axis=1, keepdims=True))
        return out * self.forward.log_slope(inputs[0])

    def kernel(self) -> Kernel:
        return self.forward.kernel()._replace(name="choose_gradient")
