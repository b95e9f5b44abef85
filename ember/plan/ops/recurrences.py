"""Ops that carry a state from each row of a sequence to the next, and their gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Floats, Indices, Rows, Value, like

MOST_TAPS = 16  # as in _recurrent.pyx


def _sequences(rows: Rows) -> Iterator[tuple[int, NDArray[np.intp]]]:
    for sequence in np.unique(rows.sequences).tolist():
        yield sequence, np.flatnonzero(rows.sequences == sequence)


class Convolve(Op):
    """A causal convolution of each column by itself, with the weights `taps`, [taps, width].

    The last tap weighs the current row. The state holds the rows before it, [taps - 1, 1, width].
    """

    taps: Floats

    access = "tile"
    cpu_only = True
    trace_label = "causal_conv", "Other"

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        x, states = inputs
        out: Doubles = np.empty_like(x)
        for sequence, own in _sequences(rows):
            seen = np.concatenate([states[sequence][:, 0], x[own]])
            out[own] = sum(tap * seen[j : j + len(own)] for j, tap in enumerate(self.taps))
            states[sequence] = seen[len(own) :, None]
        return out

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        op = ConvolveGradient((gradient,), like(self.out), self.taps)
        return [(self.inputs[0], recorder.record(op))]

    def kernel(self) -> Kernel:
        return Kernel("convolve", weight=self.taps, window=len(self.taps))

    def flops(self, positions: Indices) -> int:
        return 2 * self.taps.size * len(positions)


class ConvolveGradient(Op):
    """Convolve's gradient: the convolution from the end of each sequence to its start."""

    taps: Floats

    access = "tile"
    reads = "all"
    walks = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        out = np.zeros_like(inputs[0])
        for _, own in _sequences(rows):
            for ahead, tap in enumerate(self.taps[::-1][: len(own)]):
                out[own[: len(own) - ahead]] += tap * inputs[0][own[ahead:]]
        return out

    def kernel(self) -> Kernel:
        return Kernel("convolve", weight=self.taps, window=-len(self.taps))


class DeltaRule(Op):
    """The gated delta rule. A row of the input holds the queries, keys, values, betas and decays.

    Value head h has the query and key of head h % `n_key_heads`, and a state S, [key, value]:

        S = decay * S
        S = S + outer(key, beta * (value - key S))
        out = query S
    """

    n_key_heads: int
    head_dim: int

    access = "tile"
    cpu_only = True
    trace_label = "delta_rule", "Other"

    @property
    def n_heads(self) -> int:
        return self.out.width // self.head_dim

    def parts(self, row: Doubles) -> list[Doubles]:
        """A row's q, k, v, beta and decay, each as [value heads, ...]."""
        keys = self.n_key_heads * self.head_dim
        q, k, v, *gates = np.split(row, np.cumsum([keys, keys, self.out.width, self.n_heads]))
        shared = (np.tile(each, self.n_heads // self.n_key_heads) for each in (q, k))
        return [each.reshape(self.n_heads, -1) for each in (*shared, v, *gates)]

    def advanced(self, state: Doubles, row: Doubles) -> Doubles:
        _, k, v, beta, decay = self.parts(row)
        decayed = decay[..., None] * state
        after: Doubles = decayed + _outer(k, beta * (v - _read(decayed, k)))
        return after

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        x, states = inputs
        out = np.empty((len(x), self.out.width))
        for row, sequence in enumerate(rows.sequences.tolist()):
            states[sequence] = self.advanced(states[sequence], x[row])
            out[row] = _read(states[sequence], self.parts(x[row])[0]).ravel()
        return out

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The gradient is exact under both rules, as attention's is."""
        [x] = self.inputs
        return [(x, recorder.record(DeltaRuleGradient((x, gradient), like(x), self)))]

    def kernel(self) -> Kernel:
        return Kernel("delta_rule", group=self.head_dim, n_kv_heads=self.n_key_heads)

    def flops(self, positions: Indices) -> int:
        return 7 * self.out.width * self.head_dim * len(positions)


def _read(states: Doubles, vectors: Doubles) -> Any:
    return np.einsum("hij,hi->hj", states, vectors)


def _outer(columns: Doubles, rows: Doubles) -> Any:
    return columns[:, :, None] * rows[:, None, :]


class DeltaRuleGradient(Op):
    """Reads the rule's input and its output's gradient. A sequence must lie whole in the pass."""

    forward: DeltaRule

    access = "tile"
    reads = "all"
    walks = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        (x, gradient), rule = inputs, self.forward
        out = np.empty_like(x)
        for _, own in _sequences(rows):
            carried = np.zeros((rule.n_heads, rule.head_dim, rule.head_dim))
            states = [carried]
            for row in own:
                states.append(rule.advanced(states[-1], x[row]))
            for row in own[::-1]:
                after = states.pop()
                out[row], carried = self._back(x[row], gradient[row], states[-1], after, carried)
        return out

    def _back(
        self, row: Doubles, gradient: Doubles, before: Doubles, after: Doubles, carried: Doubles
    ) -> tuple[Doubles, Doubles]:
        """Take `carried`, the gradient of `after`, to those of the row and of `before`."""
        q, k, v, beta, decay = self.forward.parts(row)
        of_output, decayed = gradient.reshape(v.shape), decay[..., None] * before
        carried = carried + _outer(q, of_output)
        error, of_change = v - _read(decayed, k), _read(carried, k)
        of_v = beta * of_change
        of_q = _read(after.mT, of_output)
        of_k = _read(carried.mT, beta * error) - _read(decayed.mT, of_v)
        carried = carried - _outer(k, of_v)
        keys = self.forward.n_key_heads * self.forward.head_dim
        shared = (each.reshape(-1, keys).sum(axis=0) for each in (of_q, of_k))
        gates = (of_change * error).sum(axis=1), (carried * before).sum(axis=(1, 2))
        return np.concatenate([*shared, of_v.ravel(), *gates]), decay[..., None] * carried

    def kernel(self) -> Kernel:
        return self.forward.kernel()._replace(name="delta_rule_gradient")


class Decay(Op):
    """exp(rate * softplus(x + bias)). With a gradient as second input, it is the backward op."""

    rate: Floats
    bias: Floats

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, *gradient = inputs
        out: Doubles = np.exp(self.rate * np.logaddexp(0, x + self.bias))
        if gradient:
            out = out * self.rate / (1 + np.exp(-x - self.bias)) * gradient[0]
        return out

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        [x] = self.inputs
        return [(x, recorder.record(self.but(inputs=(x, gradient), out=like(x))))]

    def kernel(self) -> Kernel:
        name = "decay" if len(self.inputs) == 1 else "decay_slope"
        return Kernel(name, weight=self.rate, bias=self.bias)
