"""Arithmetic on each value by itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ember.plan.ops.op import Kernel, Op, Recorder, Rule, Shares, Stages
from ember.plan.values import Doubles, Indices, Rows, Value, like


class Formula(NamedTuple):
    """`name` is that of its kernel. `compute` gets the inputs, and then the op's constant."""

    name: str
    compute: Callable[..., Any]
    flops: int
    n_inputs: int = 1
    traced_as: tuple[str, str] | None = None
    #: For a function of one input: the formulas that multiply a gradient by its slope at that
    #: input, under the exact rule and under relp.
    slopes: tuple[Formula, Formula] | None = None
    #: A constant that `compute` has built in, and that the kernel gets in place of the op's.
    constant: float = 0.0

    def slope(self, rule: Rule) -> Formula:
        assert self.slopes is not None, "this formula has no gradient"
        exact, relp = self.slopes
        return relp if rule == "relp" else exact


def sigmoid(x: Doubles) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu_ratio(x: Doubles) -> Any:
    return (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def _gelu_slope(x: Doubles) -> Any:
    ratio = _gelu_ratio(x)
    return ratio + 2 * x * ratio * (1 - ratio) * np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2)


def times_slope(name: str, slope: Callable[[Doubles], Any]) -> Formula:
    return Formula(name, lambda x, gradient, _: gradient * slope(x), 8, n_inputs=2)


def _exact_gelu_ratio(x: Doubles) -> Any:
    return np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2


def _exact_gelu_slope(x: Doubles) -> Any:
    return _exact_gelu_ratio(x) + x * np.exp(-(x**2) / 2) / math.sqrt(math.tau)


ADD = Formula("add", lambda x, y, _: x + y, 1, n_inputs=2)
MULTIPLY = Formula("multiply", lambda x, y, _: x * y, 1, n_inputs=2, traced_as=("elemul", "Elemul"))
SCALE = Formula("scale", lambda x, factor: x * factor, 1)
_SILU_SLOPES = (
    times_slope("silu_slope", lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    times_slope("silu_ratio", sigmoid),
)
SILU = Formula(
    "silu", lambda x, _: x * sigmoid(x), 4, traced_as=("silu", "Silu"), slopes=_SILU_SLOPES
)
_SIGMOID_SLOPE = times_slope("sigmoid_slope", lambda x: sigmoid(x) * sigmoid(-x))
SIGMOID = Formula("sigmoid", lambda x, _: sigmoid(x), 3, slopes=(_SIGMOID_SLOPE,) * 2)
_GELU_SLOPES = times_slope("gelu_slope", _gelu_slope), times_slope("gelu_ratio", _gelu_ratio)
GELU = Formula("gelu", lambda x, _: x * _gelu_ratio(x), 8, slopes=_GELU_SLOPES)
_EXACT_SLOPES = (
    times_slope("exact_gelu_slope", _exact_gelu_slope),
    times_slope("exact_gelu_ratio", _exact_gelu_ratio),
)
EXACT_GELU = Formula("exact_gelu", lambda x, _: x * _exact_gelu_ratio(x), 8, slopes=_EXACT_SLOPES)
_CAP_SLOPE = Formula(
    "softcap_slope", lambda x, g, cap: g * (1 - np.tanh(x / cap) ** 2), 5, n_inputs=2
)
SOFTCAP = Formula("softcap", lambda x, cap: cap * np.tanh(x / cap), 3, slopes=(_CAP_SLOPE,) * 2)

FORMULAS = {each.name: each for each in (ADD, MULTIPLY, SCALE, SILU, GELU, EXACT_GELU, SOFTCAP)}

_RESIDUAL_ADDS = {"after_attention": "attn_residual_add", "after_mlp": "mlp_residual_add"}


class Elementwise(Op):
    formula: Formula
    constant: float = 0.0

    in_place = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Any:
        return self.formula.compute(*inputs, self.constant)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        def apply(formula: Formula, *inputs: Value, constant: float = self.constant) -> Value:
            return recorder.record(Elementwise(inputs, like(self.out), formula, constant))

        x, y = self.inputs[0], self.inputs[-1]
        if self.formula is ADD:
            return [(x, gradient), (y, gradient)]
        if self.formula is SCALE:
            return [(x, apply(SCALE, gradient))]
        if self.formula is MULTIPLY:
            share = apply(SCALE, gradient, constant=0.5) if recorder.rule == "relp" else gradient
            return [(x, apply(MULTIPLY, y, share)), (y, apply(MULTIPLY, x, share))]
        if self.formula.slopes is None:
            return super().backward(recorder, gradient)
        return [(x, apply(self.formula.slope(recorder.rule), x, gradient))]

    def is_linear(self) -> bool:
        return self.formula in (ADD, SCALE)

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        return direction * self.constant if self.formula is SCALE else direction

    def kernel(self) -> Kernel:
        return Kernel(self.formula.name, constant=self.formula.constant or self.constant)

    def flops(self, positions: Indices) -> int:
        return self.formula.flops * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        if self.formula is ADD and stages.get(self.inputs[1]) in _RESIDUAL_ADDS:
            return _RESIDUAL_ADDS[stages[self.inputs[1]]], "ResidualAdd"
        return self.formula.traced_as or (self.formula.name, "Other")


class Gated(Elementwise):
    """A MULTIPLY by a gate. Under relp, neither factor's gradient is halved, as in attention."""

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        for x, other in zip(self.inputs, self.inputs[::-1], strict=True):
            yield x, recorder.record(Elementwise((other, gradient), like(x), MULTIPLY))
