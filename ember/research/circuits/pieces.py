"""The ends of an edge: what a head writes to the stream, and what a receiver makes of it."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ember import Model
from ember.api.access import parts_of
from ember.api.piece import PieceRunner, before_last_norm
from ember.plan.ops.norm import Norm
from ember.plan.values import Floats, Indices
from ember.research.circuits.graph import Receiver


class Pieces:
    """Keeps the model's pieces for the length of one job. Each result lasts until the next call."""

    def __init__(self, model: Model) -> None:
        model = model.unspliced() if model.saes else model  # Unedited, SAEs change no bit.
        self._piece, self._runner = cache(model.piece), PieceRunner(parts_of(model).backend)
        self._outputs = [
            before_last_norm(model.piece(f"{layer}:heads", f"{layer}:after_attention"))
            for layer in range(model.info.n_layers)
        ]
        #: In Gemma and OLMo 2, each layer's norm of the sum of its heads. Otherwise empty.
        self.norms: list[Norm] = [norm for _, norm in self._outputs if norm]

    def read(self, receiver: Receiver, stream: Floats, positions: Indices) -> Floats:
        """The value at the receiver's end."""
        piece = self._piece(receiver.start, receiver.end, receiver.head)
        return self._runner.forward(piece, stream, positions)

    def gradient(
        self, receiver: Receiver, stream: Floats, positions: Indices, at_end: Floats
    ) -> Floats:
        """Carry the gradient `at_end` from the receiver's end back to the stream."""
        if receiver.start == receiver.end:
            return at_end
        piece = self._piece(receiver.start, receiver.end, receiver.head)
        return self._runner.backward(piece, stream, positions, at_end)

    def summed(self, layer: int, heads: Floats) -> Floats:
        """What `heads`, [rows, heads, head_dim], write together, before any norm of their sum."""
        piece, _ = self._outputs[layer]
        return self._runner.forward(piece, heads, np.zeros(len(heads), np.int32))

    def written(self, layer: int, heads: Floats, chosen: Sequence[int]) -> tuple[Floats, Floats]:
        """What each chosen head adds to that sum, as [chosen, rows, hidden], and a part of that.

        `heads` is [rows, heads, head_dim]. The part is the output matrix's bias, which belongs to
        no head and must be taken off. A last row of zeros finds it.
        """
        n_rows = len(heads)
        alone = np.zeros((len(chosen) * n_rows + 1, *heads.shape[1:]), np.float32)
        for i, head in enumerate(chosen):
            alone[i * n_rows : (i + 1) * n_rows, head] = heads[:, head]
        sums = self.summed(layer, alone)
        return sums[:-1].reshape(len(chosen), n_rows, -1), sums[-1]


def _scale(norm: Norm, x: Floats) -> Floats:
    scale: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(norm.eps))
    return scale


def normed(norm: Norm, x: Floats) -> Floats:
    """The RMS norm of `x`, less any bias, which no change depends on."""
    return x / _scale(norm, x) * (np.float32(1) if norm.weight is None else norm.weight)


def carried(norm: Norm, x: Floats, changes: Floats) -> Floats:
    """The norm's derivative at `x`, [rows, hidden], times `changes`, [heads, rows, hidden]."""
    unit = x / (scale := _scale(norm, x))
    out: Floats = changes - unit * (changes * unit).mean(axis=-1, keepdims=True)
    out *= (np.float32(1) if norm.weight is None else norm.weight) / scale
    return out
