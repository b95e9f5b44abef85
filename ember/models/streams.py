"""What a family with several residual streams computes with them. They lie side by side in a row.

`Builder.streams` declares their sites, `Builder.join` appends one, and `Builder.pick_heads` picks
some, or pads one with zeros.
"""

import numpy as np
from numpy.typing import ArrayLike

from ember.plan.builder import Builder
from ember.plan.ops.norm import Norm
from ember.plan.ops.routing import Choose
from ember.plan.ops.streams import Constant, Outer, StreamDots, WeightedSum
from ember.plan.values import Value, flat, like


def constant(b: Builder, values: ArrayLike) -> Value:
    row = np.array(values, np.float32).ravel()
    return b.record(Constant((), flat(len(row)), row))


def norm(b: Builder, name: str, streams: Value, eps: float) -> Value:
    """An RMS norm of each stream, whose weight has a part for each."""
    op = Norm((streams,), like(streams), b.info.hidden_size, eps, False, weight=None, bias=None)
    return b.gain(name, b.record(op, name))


def outer(b: Builder, x: Value, weights: Value) -> Value:
    """A stream for each weight, which is x times that weight."""
    return b.record(Outer((x, weights), flat(weights.width * x.width)))


def weighted_sum(b: Builder, streams: Value, weights: Value) -> Value:
    return b.record(WeightedSum((streams, weights), flat(streams.width // weights.width)))


def dots(b: Builder, streams: Value, x: Value) -> Value:
    """One number for each stream: its dot product with x."""
    return b.record(StreamDots((streams, x), flat(streams.width // x.width)))


def softmax(b: Builder, x: Value) -> Value:
    """The softmax of a whole row, written as a choice of all its values."""
    return b.record(Choose((x,), like(x), x.width, True))
