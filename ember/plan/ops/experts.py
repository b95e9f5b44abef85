"""A mixture of experts, and its gradients. Lowering turns each into the ops of expert_steps.py."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ember.plan.ops.elementwise import ADD, MULTIPLY, SCALE, Elementwise, Formula
from ember.plan.ops.expert_steps import Combine, Pairs, PairTotals, Stack
from ember.plan.ops.op import Op, Recorder, Rule, Shares
from ember.plan.values import Doubles, Rows, Value, like


def _matrix(stack: Stack, expert: int) -> Doubles:
    return stack.matrix(expert).dequantize(slice(None)).astype(np.float64)


def _project(x: Doubles, stack: Stack, expert: int) -> Doubles:
    return x @ _matrix(stack, expert).T + (0 if stack.bias is None else stack.bias[expert])


def _users(weights: Doubles) -> Iterator[tuple[int, Any]]:
    """Each expert that runs, and its rows."""
    return ((expert, rows) for expert, rows in enumerate(weights.T != 0) if rows.any())


def _apply(pairs: Pairs, formula: Formula, *inputs: Value, constant: float = 0) -> Value:
    return pairs.record(Elementwise(inputs, like(inputs[0]), formula, constant))


class Experts(Op):
    """The sum over experts of weight * down(activation(gate(x)) * up(x)), of x and the weights.

    An expert runs for the rows in which its weight is not 0. Unless an experiment has changed the
    weights, a row has at most `n_used` such experts.
    """

    gate: Stack
    up: Stack
    down: Stack
    activation: Formula
    n_used: int
    #: A function that `up` passes through before the product.
    on_up: Formula | None = None

    def factor(self, up: Doubles) -> Any:
        return self.on_up.compute(up, 0) if self.on_up else up

    def result_of(self, expert: int, x: Doubles) -> Doubles:
        gate, up = _project(x, self.gate, expert), _project(x, self.up, expert)
        return _project(self.activation.compute(gate, 0) * self.factor(up), self.down, expert)

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, weights = inputs
        out = np.zeros_like(x)
        for expert, own in _users(weights):
            out[own] += weights[own, expert, None] * self.result_of(expert, x[own])
        return out

    def results(self, pairs: Pairs, x: Value) -> Value:
        """Records the steps that give each pair's result, before its weight."""
        gate, up = pairs.times(x, self.gate), pairs.times(x, self.up)
        up = _apply(pairs, self.on_up, up) if self.on_up else up
        neurons = _apply(pairs, MULTIPLY, _apply(pairs, self.activation, gate), up)
        return pairs.times(neurons, self.down)

    def steps(self) -> list[Op]:
        x, weights = self.inputs
        pairs = Pairs(weights, self.n_used)
        pairs.record(Combine((self.results(pairs, x), pairs.table), self.out))
        return pairs.ops

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """As in attention, relp leaves the product with the weights as it is."""
        x, weights = self.inputs
        inputs, is_shown = (x, weights, gradient), weights in recorder.shown
        yield x, recorder.record(InputGradient(inputs, like(x), self, recorder.rule))
        yield weights, recorder.record(WeightsGradient(inputs, like(weights), self, is_shown))


class InputGradient(Op):
    """The gradient of a mixture's input, from x, the weights and the result's gradient.

    The neurons' inputs are computed again, since the forward pass does not keep them.
    """

    forward: Experts
    rule: Rule

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        (x, weights, gradient), op = inputs, self.forward
        out = np.zeros_like(x)
        for expert, own in _users(weights):
            gate, up = _project(x[own], op.gate, expert), _project(x[own], op.up, expert)
            share = gradient[own] @ _matrix(op.down, expert) * (0.5 if self.rule == "relp" else 1)
            at_gate = op.activation.slope(self.rule).compute(gate, share * op.factor(up), 0)
            at_up = share * op.activation.compute(gate, 0)
            if op.on_up:
                at_up = op.on_up.slope(self.rule).compute(up, at_up, 0)
            at_x = at_gate @ _matrix(op.gate, expert) + at_up @ _matrix(op.up, expert)
            out[own] += weights[own, expert, None] * at_x
        return out

    def steps(self) -> list[Op]:
        (x, weights, gradient), op = self.inputs, self.forward
        pairs = Pairs(weights, op.n_used)
        gate, up = pairs.times(x, op.gate), pairs.times(x, op.up)
        share = pairs.times(gradient, op.down, backwards=True)
        if self.rule == "relp":
            share = _apply(pairs, SCALE, share, constant=0.5)
        at_up = _apply(pairs, MULTIPLY, _apply(pairs, op.activation, gate), share)
        if op.on_up:
            at_up = _apply(pairs, op.on_up.slope(self.rule), up, at_up)
            up = _apply(pairs, op.on_up, up)
        at_gate = _apply(pairs, MULTIPLY, up, share)
        at_gate = _apply(pairs, op.activation.slope(self.rule), gate, at_gate)
        through_gate = pairs.times(at_gate, op.gate, backwards=True)
        through_up = pairs.times(at_up, op.up, backwards=True)
        pairs.record(Combine((_apply(pairs, ADD, through_gate, through_up), pairs.table), self.out))
        return pairs.ops


class WeightsGradient(Op):
    """The gradient of the experts' weights: each expert's result, dotted with the gradient.

    An expert that did not run has a gradient too. The router has no use for it, so it is computed
    only with `of_all`, when the caller looks at the site.
    """

    forward: Experts
    of_all: bool

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, weights, gradient = inputs
        out = np.zeros_like(weights)
        for expert, own in _users(np.ones_like(weights) if self.of_all else weights):
            out[own, expert] = (self.forward.result_of(expert, x[own]) * gradient[own]).sum(axis=1)
        return out

    def steps(self) -> list[Op]:
        x, weights, gradient = self.inputs
        pairs = Pairs(weights, self.forward.n_used, self.of_all)
        results = self.forward.results(pairs, x)
        products = _apply(pairs, MULTIPLY, results, pairs.gathered(gradient))
        pairs.record(PairTotals((products, pairs.table), self.out))
        return pairs.ops
