"""Attention: a write to the cache, and then scores, their softmax and the mix of values.

When no site stands between them, the last three fuse into one op, which stores nothing.
"""

from __future__ import annotations

from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ember.plan.ops.op import Kernel, Op, Recorder, Shares, Stages
from ember.plan.values import Cache, Doubles, Floats, Indices, Rows, Value, like

if TYPE_CHECKING:
    from ember.plan.ops.attention_positions import Distances
    from ember.plan.ops.key_blocks import Blocks

#: A cache's contents in the reference: for each sequence, [keys or values, position, head, size].
Contents = dict[int, Doubles]


def _cache_of(op: Op) -> Cache:
    state = op.inputs[-1].state
    assert state is not None, "the last input of attention's ops is the cache"
    return state


class Store(Op):
    """Writes each row's keys and values at its position in the cache, which is the last input."""

    trace_label = "kv_cache_store", "Other"

    def reference(self, rows: Rows, *inputs: Any) -> Contents:
        keys, values, before = inputs
        cache, after = _cache_of(self), dict(before)
        new = np.stack([keys, values]).reshape(2, -1, cache.n_kv_heads, cache.head_dim)
        for sequence in set(rows.sequences.tolist()):
            own = rows.sequences == sequence
            earlier = before.get(sequence, new)[:, : rows.positions[own][0]]
            after[sequence] = np.concatenate([earlier, new[:, own]], axis=1)
        return after

    def kernel(self) -> Kernel:
        cache = _cache_of(self)
        return Kernel("store", cache=cache, group=cache.head_dim)


class Attention(Op):
    """A row sees its sequence's last `window` positions, its own included; with 0, all so far.

    Unless it is `causal`, it sees the whole pass, which must be one whole sequence.
    """

    window: int
    scale: float = 1.0
    causal: bool = field(default=True, kw_only=True)
    #: Unless it is 0, a score s becomes cap * tanh(s / cap).
    cap: float = field(default=0.0, kw_only=True)
    #: For each head, a score that takes part in the softmax but belongs to no key.
    sinks: Floats | None = field(default=None, kw_only=True)
    #: A bias by distance. It needs causal attention without a cap or `sinks`.
    distances: Distances | None = field(default=None, kw_only=True)
    #: The blocks that a row sees. They need causal attention with no window, cap, sinks or bias.
    blocks: Blocks | None = field(default=None, kw_only=True)

    access = "tile"
    #: The kernel's name, and the name in a trace.
    names: ClassVar[tuple[str, str]]
    #: Which of attention's three parts the op does.
    parts: ClassVar[tuple[str, ...]]

    @property
    def cache(self) -> Cache:
        return _cache_of(self)

    @property
    def n_heads(self) -> int:
        x = self.inputs[0]
        return x.width if x.by_key else x.width // self.cache.head_dim

    @property
    def has_sinks(self) -> bool:
        return self.sinks is not None or self.distances is not None

    def _seen(self, rows: Rows, row: int) -> slice:
        end = int(rows.positions[row if self.causal else -1]) + 1
        return slice(max(0, end - self.window) if self.window else 0, end)

    def kernel(self) -> Kernel:
        window, cache = self.window if self.causal else -1, self.cache
        weight, bias = self.distances or (self.sinks, self.blocks.sizes if self.blocks else None)
        return Kernel(
            self.names[0],
            weight=weight,
            bias=bias,
            group=cache.head_dim,
            constant=self.scale,
            cache=cache,
            window=window,
            cap=self.cap,
        )

    def flops(self, positions: Indices) -> int:
        n_keys = np.minimum(positions + 1, self.window) if self.window else positions + 1
        n_products = len({"scores", "mix"}.intersection(self.parts))
        return 2 * n_products * self.n_heads * self.cache.head_dim * int(n_keys.sum())

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return self.names[1], "AttentionScore"


def _relative_share(
    op: Attention, recorder: Recorder, of_scores: Value, distances: Distances | None
) -> tuple[Value, Value]:
    from ember.plan.ops.attention_gradients import RelativeGradient

    x = op.inputs[1]
    back = RelativeGradient((of_scores,), like(x), op.cache, op.window, distances=distances)
    return x, recorder.record(back)


class Scores(Attention):
    """scale * query . key under any cap, and minus infinity for the keys that a row cannot see."""

    names = "scores", "attention_score"
    parts = ("scores",)

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        queries, *relative, contents = inputs
        scores = np.full((len(queries), self.n_heads, rows.positions.max() + 1), -np.inf)
        for row, query in enumerate(queries):
            seen = self._seen(rows, row)
            keys = contents[int(rows.sequences[row])][0, seen]
            by_kv_head = query.reshape(self.cache.n_kv_heads, -1, self.cache.head_dim)
            products = np.einsum("ghd,kgd->ghk", by_kv_head, keys)
            scaled = self.scale * products.reshape(self.n_heads, -1)
            if self.distances:
                terms = relative[0][row, self.n_heads :].reshape(self.n_heads, -1)
                scaled += terms @ self.distances.columns(len(keys))
            scores[row, :, seen] = self.cap * np.tanh(scaled / self.cap) if self.cap else scaled
        return scores

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        from ember.plan.ops.attention_gradients import CapGradient, OverKeys, OverQueries

        queries, keys = self.inputs[0], recorder.makers[self.inputs[-1]].inputs[0]
        if self.cap:
            inputs = recorder.record(self.but(out=like(self.out), cap=0.0)), gradient
            uncapping = CapGradient(inputs, like(self.out), self.cache, self.window, cap=self.cap)
            gradient = recorder.record(uncapping)
        settings = self.cache, self.window, self.scale
        yield queries, recorder.record(OverKeys((gradient, keys), like(queries), *settings))
        yield keys, recorder.record(OverQueries((gradient, queries), like(keys), *settings))
        if self.distances:
            yield _relative_share(self, recorder, gradient, self.distances)


class Softmax(Attention):
    """The softmax of a row's scores over the keys that it sees. The other keys get 0."""

    names = "softmax", "attention_softmax"
    parts = ("softmax",)

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        scores = inputs[0]
        sinks = np.full(self.n_heads, -np.inf) if self.sinks is None else self.sinks
        pattern: Doubles = np.zeros_like(scores)
        for row in range(len(scores)):
            seen = self._seen(rows, row)
            own = inputs[1][row, : self.n_heads] if self.distances else sinks
            every = np.column_stack([scores[row, :, seen], own])
            weights = np.exp(every - every.max(axis=1, keepdims=True))
            pattern[row, :, seen] = weights[:, :-1] / weights.sum(axis=1, keepdims=True)
        return pattern

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The pattern is computed again, since an edit at its site overwrites it."""
        from ember.plan.ops.attention_gradients import SoftmaxGradient

        inputs = recorder.record(self.but(out=like(self.out))), gradient
        op = SoftmaxGradient(inputs, like(self.out), self.cache, self.window)
        yield self.inputs[0], recorder.record(op)
        if self.distances:
            yield _relative_share(self, recorder, op.out, None)

    def after(self, previous: Op) -> Op | None:
        if not isinstance(previous, Scores):
            return None
        return _fused(Pattern, previous, out=self.out, sinks=self.sinks)


class Mix(Attention):
    """The cached values, weighted by a pattern."""

    names = "mix", "attention_mix"
    parts = ("mix",)

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        pattern, contents = inputs
        heads = np.empty((len(pattern), self.out.width))
        for row in range(len(pattern)):
            seen = self._seen(rows, row)
            values = contents[int(rows.sequences[row])][1, seen]
            weights = pattern[row, :, seen].reshape(self.cache.n_kv_heads, -1, len(values))
            heads[row] = np.einsum("ghk,kgd->ghd", weights, values).reshape(-1)
        return heads

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """The rounding of a float16 cache counts as no change."""
        from ember.plan.ops.attention_gradients import KeyDots, OverQueries

        pattern, values = self.inputs[0], recorder.makers[self.inputs[1]].inputs[1]
        settings = self.cache, self.window
        yield pattern, recorder.record(KeyDots((gradient, values), like(pattern), *settings))
        yield values, recorder.record(OverQueries((pattern, gradient), like(values), *settings))

    def after(self, previous: Op) -> Op | None:
        return _fused(Attend, previous, out=self.out) if type(previous) is Pattern else None


class Pattern(Attention):
    """Scores and their Softmax, fused."""

    names = "pattern", "attention_score"
    parts = ("scores", "softmax")


class Attend(Attention):
    """A Pattern and its Mix, fused."""

    names = "attend", "attention_score"
    parts = ("scores", "softmax", "mix")


def _fused(kind: type[Attention], first: Op, **changes: Any) -> Attention:
    """An op of this `kind` with the inputs and settings of its `first` part."""
    return kind(**vars(first) | changes)
