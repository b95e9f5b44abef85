"""The ends of an edge: what a head writes to the stream, and what a receiver makes of it."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ember import Model
from ember.api.model import parts_of
from ember.api.piece import PieceRunner
from ember.plan.values import Floats, Indices
from ember.research.circuits.graph import Receiver


class Parts:
    """Keeps the model's pieces for the length of one job. Each result lasts until the next call."""

    def __init__(self, model: Model) -> None:
        self._piece, self._runner = cache(model.piece), PieceRunner(parts_of(model).backend)

    def read(self, receiver: Receiver, stream: Floats, positions: Indices) -> Floats:
        """The value at the receiver's end."""
        piece = self._piece(receiver.start, receiver.end, receiver.head)
        return self._runner.forward(piece, stream, positions)

    def gradient(
        self, receiver: Receiver, stream: Floats, positions: Indices, at_end: Floats
    ) -> Floats:
        """The gradient at the stream, of one at the receiver's end."""
        piece = self._piece(receiver.start, receiver.end, receiver.head)
        return self._runner.backward(piece, stream, positions, at_end)

    def written(self, layer: int, heads: Floats, chosen: Sequence[int]) -> tuple[Floats, Floats]:
        """What each chosen head adds to the stream, as [chosen, rows, hidden], and a part of that.

        `heads` is [rows, heads, head_dim]. The part is the output matrix's bias, which belongs to
        no head and must be taken off. A last row of zeros finds it.
        """
        n_rows = len(heads)
        alone = np.zeros((len(chosen) * n_rows + 1, *heads.shape[1:]), np.float32)
        for i, head in enumerate(chosen):
            alone[i * n_rows : (i + 1) * n_rows, head] = heads[:, head]
        piece = self._piece(f"{layer}:heads", f"{layer}:after_attention")
        sums = self._runner.forward(piece, alone, np.zeros(len(alone), np.int32))
        return sums[:-1].reshape(len(chosen), n_rows, -1), sums[-1]
