"""Bounds on the length of a head, and on the two factors of a neuron."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ember.plan.ops.elementwise import Formula, sigmoid, times_slope
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Rows, Value, like


class Shorten(Op):
    """Each `group` values times min(1, limit / (their length + eps))."""

    group: int
    limit: float
    eps: float

    in_place = True
    cpu_only = True
    flops_per_value = 3

    def measured(self, x: Doubles) -> tuple[Doubles, Doubles, Doubles]:
        """The groups, their lengths and their factors."""
        groups = x.reshape(-1, self.group)
        length = np.linalg.norm(groups, axis=1, keepdims=True)
        return groups, length, np.minimum(1, self.limit / (length + self.eps))

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        groups, _, factor = self.measured(inputs[0])
        return (groups * factor).reshape(inputs[0].shape)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The factor is held wherever a norm's scale is."""
        [x] = self.inputs
        op = ShortenGradient((x, gradient), like(x), self, recorder.holds_norms)
        return [(x, recorder.record(op))]

    def kernel(self) -> Kernel:
        return Kernel("shorten", group=self.group, constant=self.limit, cap=self.eps)


class ShortenGradient(Op):
    """Reads the input and the output's gradient. With `frozen`, the factor is a constant."""

    forward: Shorten
    frozen: bool

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        groups, length, factor = self.forward.measured(inputs[0])
        out = inputs[1].reshape(groups.shape)
        if not self.frozen:
            along = (out * groups).sum(axis=1, keepdims=True) / length / (length + self.forward.eps)
            out = out - groups * np.where(factor < 1, along, 0)
        return (out * factor).reshape(inputs[0].shape)

    def kernel(self) -> Kernel:
        return self.forward.kernel()._replace(name="shorten_gradient", offset=self.frozen)


def _with_cap(
    name: str, cap: float, slope: Callable[[Doubles], Any], ratio: Callable[[Doubles], Any]
) -> Formula:
    """The function x * ratio(x), whose kernels get `cap`."""
    slopes = times_slope(f"{name}_slope", slope), times_slope(f"{name}_ratio", ratio)
    exact, relp = (each._replace(constant=cap) for each in slopes)
    return Formula(name, lambda x, _: x * ratio(x), 6, slopes=(exact, relp), constant=cap)


def _cap_ratio(x: Doubles, cap: float) -> Any:
    return np.divide(np.tanh(x / cap), x / cap, out=np.ones_like(x), where=x != 0)


def capped(cap: float) -> Formula:
    """cap * tanh(x / cap), as an activation: under relp its slope is f(x) / x."""
    return _with_cap(
        "softcap", cap, lambda x: 1 - np.tanh(x / cap) ** 2, lambda x: _cap_ratio(x, cap)
    )


def capped_silu(cap: float) -> Formula:
    """cap * tanh(x / cap) * sigmoid(x)."""

    def slope(x: Doubles) -> Any:
        tanh = np.tanh(x / cap)
        return sigmoid(x) * (1 - tanh**2 + cap * tanh * sigmoid(-x))

    return _with_cap("capped_silu", cap, slope, lambda x: _cap_ratio(x, cap) * sigmoid(x))
