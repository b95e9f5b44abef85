"""The ops of attention's backward pass. Each sequence must lie whole in the pass."""

from dataclasses import field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.attention_positions import Distances
from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Cache, Doubles, Rows


class _OverSequence(Op):
    """`cache` gives only the shape of the keys and values, which are read as rows of the pass."""

    cache: Cache
    window: int
    scale: float = 1.0

    access = "tile"
    reads = "all"
    kernel_name: ClassVar[str]

    def kernel(self) -> Kernel:
        return Kernel(
            self.kernel_name,
            group=self.cache.head_dim,
            n_kv_heads=self.cache.n_kv_heads,
            window=self.window,
            constant=self.scale,
        )

    def _seen(self, rows: Rows, row: int) -> NDArray[np.intp]:
        """The rows that a row attends to."""
        behind = rows.positions[row] - rows.positions
        is_near = behind < self.window if self.window else True
        return np.flatnonzero((rows.sequences == rows.sequences[row]) & (behind >= 0) & is_near)

    def _for_each_head(self, vectors: Doubles, n_heads: int) -> Doubles:
        """Repeat shared keys or values, from [rows, KV heads * size] to [rows, heads, size]."""
        by_kv_head = vectors.reshape(len(vectors), self.cache.n_kv_heads, -1)
        return by_kv_head.repeat(n_heads // self.cache.n_kv_heads, axis=1)


class KeyDots(_OverSequence):
    """Each head of the first input, times the second input's row for each key that it sees."""

    kernel_name = "key_dots"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        heads = inputs[0].reshape(len(inputs[0]), self.out.width, -1)
        vectors = self._for_each_head(inputs[1], self.out.width)
        out = np.zeros((len(heads), self.out.width, rows.positions.max() + 1))
        for row, own in enumerate(heads):
            seen = self._seen(rows, row)
            out[row][:, rows.positions[seen]] = np.einsum("hd,khd->hk", own, vectors[seen])
        return out


class SoftmaxGradient(_OverSequence):
    """The gradient of the scores, from a pattern and its gradient."""

    kernel_name = "softmax_gradient"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        pattern, gradient = inputs
        out: Doubles = pattern * (gradient - (pattern * gradient).sum(axis=-1, keepdims=True))
        return out


class CapGradient(_OverSequence):
    """The gradient before the soft cap, from the scores before it and the gradient after it."""

    cap: float = field(kw_only=True)

    kernel_name = "cap_gradient"

    def kernel(self) -> Kernel:
        return super().kernel()._replace(cap=self.cap)

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        scores, gradient = inputs
        out: Doubles = gradient * (1 - np.tanh(scores / self.cap) ** 2)
        return out


class RelativeGradient(_OverSequence):
    """The gradient of the terms, or without `distances` of the sinks, from that of the scores.

    To raise a sink is to lower every score by as much. The other part of the row is 0.
    """

    distances: Distances | None = field(kw_only=True)

    kernel_name = "relative_gradient"

    def kernel(self) -> Kernel:
        table = self.distances.table if self.distances else None
        return super().kernel()._replace(weight=table, offset=0 if table is None else len(table.T))

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        [gradient] = inputs
        out, n_heads = np.zeros((len(gradient), self.out.width)), gradient.shape[1]
        for row, own in enumerate(gradient):
            seen = own[:, rows.positions[self._seen(rows, row)]]
            if self.distances:
                out[row, n_heads:] = (seen @ self.distances.columns(seen.shape[1]).T).ravel()
            else:
                out[row, :n_heads] = -seen.sum(axis=1)
        return out


class OverKeys(_OverSequence):
    """For each query: `scale` times the sum of the second input's rows, weighted by the first."""

    kernel_name = "over_keys"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        weights, vectors = inputs[0], self._for_each_head(inputs[1], inputs[0].shape[1])
        out = np.empty((len(weights), self.out.width))
        for row, own in enumerate(weights):
            seen = self._seen(rows, row)
            out[row] = np.einsum("hk,khd->hd", own[:, rows.positions[seen]], vectors[seen]).ravel()
        return self.scale * out


class OverQueries(_OverSequence):
    """For each key: `scale` times the sum of the second input's heads, over all that see it."""

    kernel_name = "over_queries"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        weights, size = inputs[0], self.cache.head_dim
        vectors = inputs[1].reshape(len(weights), -1, size)
        out = np.zeros_like(vectors)
        for row, own in enumerate(weights):
            seen = self._seen(rows, row)
            out[seen] += np.einsum("hk,hd->khd", own[:, rows.positions[seen]], vectors[row])
        by_kv_head: Doubles = out.reshape(len(out), self.cache.n_kv_heads, -1, size).sum(axis=2)
        return self.scale * by_kv_head.reshape(len(out), -1)


class KeyedSum(Op):
    """The sum of two values with an axis of keys, such as a pattern's gradient and its seed."""

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return inputs[0] + inputs[1]

    def kernel(self) -> Kernel:
        return Kernel("keyed_sum")
