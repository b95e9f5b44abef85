"""The ends of an edge: what a head writes to the stream, and what a receiver makes of it."""

from typing import Any

import numpy as np

from ember import Model
from ember.research.arrays import Floats
from ember.research.circuits.graph import Receiver

_KEPT_VALUES = 1 << 25  # Of output matrices, which are slow to unpack: 128 MB.


class Parts:
    """Keeps what is slow to make, for the length of one job."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._branches: dict[Receiver, Any] = {}
        self._matrices: dict[int, Floats] = {}

    def branch(self, receiver: Receiver) -> Any:
        """The piece of the model from the stream to the receiver's end."""
        if receiver not in self._branches:
            self._branches[receiver] = self.model.piece(receiver.start, receiver.end, receiver.head)
        return self._branches[receiver]

    def _output_matrix(self, layer: int) -> Floats:
        """[heads, hidden, head_dim]."""
        if layer in self._matrices:
            return self._matrices[layer]
        matrix = self.model.weights[f"blk.{layer}.attn_output.weight"]
        by_head = matrix.reshape(len(matrix), self.model.info.n_heads, -1).swapaxes(0, 1)
        by_head = np.ascontiguousarray(by_head)
        if (len(self._matrices) + 1) * matrix.size <= _KEPT_VALUES:
            self._matrices[layer] = by_head
        return by_head

    def written(self, layer: int, heads: Floats, chosen: list[int]) -> list[Floats]:
        """The [rows, hidden] that each chosen head of [rows, heads, head_dim] adds to the stream.

        The matrix's bias is left out. It belongs to no head, and cancels in a difference.
        """
        matrix = self._output_matrix(layer)
        return [self.model.matmul(heads[:, head], matrix[head]) for head in chosen]
