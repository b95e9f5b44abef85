"""The ends of an edge: what a head writes to the stream, and what a receiver makes of it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ember import Model
from ember.plan.values import Floats
from ember.research.circuits.graph import Receiver


class Parts:
    """Keeps the model's pieces for the length of one job."""

    def __init__(self, model: Model) -> None:
        self._piece = cache(model.piece)

    def branch(self, receiver: Receiver) -> Any:
        """The piece of the model from the stream to the receiver's end."""
        return self._piece(receiver.start, receiver.end, receiver.head)

    def written(self, layer: int, heads: Floats, chosen: Sequence[int]) -> Floats:
        """What each chosen head adds to the stream, as [chosen, rows, hidden].

        `heads` is [rows, heads, head_dim].
        The output matrix's bias belongs to no head. A last row of zeros finds it, to take it off.
        """
        n_rows = len(heads)
        alone = np.zeros((len(chosen) * n_rows + 1, *heads.shape[1:]), np.float32)
        for i, head in enumerate(chosen):
            alone[i * n_rows : (i + 1) * n_rows, head] = heads[:, head]
        piece = self._piece(f"{layer}:heads", f"{layer}:after_attention")
        sums = piece(alone, np.zeros(len(alone), np.int32))
        sums[:-1] -= sums[-1]
        return sums[:-1].reshape(len(chosen), n_rows, -1)
