"""Arithmetic on each value by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ember.plan.ops.op import Kernel, Op, Stages
from ember.plan.values import Doubles, Indices, Rows


class Formula(NamedTuple):
    """`name` is that of its kernel. `compute` gets the inputs, and then the op's constant."""

    name: str
    compute: Callable[..., Any]
    flops: int
    n_inputs: int = 1
    traced_as: tuple[str, str] | None = None


def _gelu(x: Doubles, _: float) -> Any:
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _exact_gelu(x: Doubles, _: float) -> Any:
    return x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2))


ADD = Formula("add", lambda x, y, _: x + y, 1, n_inputs=2)
MULTIPLY = Formula("multiply", lambda x, y, _: x * y, 1, 2, traced_as=("elemul", "Elemul"))
SCALE = Formula("scale", lambda x, factor: x * factor, 1)
SILU = Formula("silu", lambda x, _: x / (1 + np.exp(-x)), 4, traced_as=("silu", "Silu"))
GELU = Formula("gelu", _gelu, 8)
EXACT_GELU = Formula("exact_gelu", _exact_gelu, 8)
SOFTCAP = Formula("softcap", lambda x, cap: cap * np.tanh(x / cap), 3)

FORMULAS = {each.name: each for each in (ADD, MULTIPLY, SCALE, SILU, GELU, EXACT_GELU, SOFTCAP)}

_RESIDUAL_ADDS = {"after_attention": "attn_residual_add", "after_mlp": "mlp_residual_add"}


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    formula: Formula
    constant: float = 0.0

    in_place = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Any:
        return self.formula.compute(*inputs, self.constant)

    def is_linear(self) -> bool:
        return self.formula in (ADD, SCALE)

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        return direction * self.constant if self.formula is SCALE else direction

    def kernel(self) -> Kernel:
        return Kernel(self.formula.name, constant=self.constant)

    def flops(self, positions: Indices) -> int:
        return self.formula.flops * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        if self.formula is ADD and stages.get(self.inputs[1]) in _RESIDUAL_ADDS:
            return _RESIDUAL_ADDS[stages[self.inputs[1]]], "ResidualAdd"
        return self.formula.traced_as or (self.formula.name, "Other")
