"""Attention to chosen blocks of positions only. The choice is a constant in a backward pass."""

from typing import Any

import numpy as np

from ember.plan.ops.attention import Attention, Scores
from ember.plan.ops.key_blocks import Blocks
from ember.plan.ops.op import Kernel, Op, Recorder, Shares
from ember.plan.values import Doubles, Rows, Value, like

MOST_INDEX_HEADS = 24  # MAX_QUERIES of _attention.pyx


class ChooseBlocks(Attention):
    """The numbers of a row's best blocks, in rising order. Of equal ones, the earlier are taken.

    A block's key is the cached one of its last position, and its score is the sum over the heads
    of relu(query . key). A row with too few blocks gets 0, 1, 2 and so on. If it must choose and a
    score is NaN, it gets NaN.
    """

    names = "choose_blocks", "attention_index"
    parts = ("scores",)
    cpu_only = True

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        assert self.blocks is not None
        (queries, contents), (n_chosen, size, _) = inputs, self.blocks
        chosen = np.tile(np.arange(n_chosen, dtype=np.float64), (len(queries), 1))
        for row, query in enumerate(queries):
            keys = contents[int(rows.sequences[row])][0, self._seen(rows, row), 0][size - 1 :: size]
            if len(keys) > n_chosen:
                scores = np.einsum("hd,kd->hk", query.reshape(self.n_heads, -1), keys)
                scores = np.maximum(scores, 0).sum(axis=0)
                best = np.argsort(-scores, kind="stable")[:n_chosen]
                chosen[row] = np.nan if np.isnan(scores).any() else np.sort(best)
        return chosen


class ScoresOfBlocks(Scores):
    """Scores with minus infinity for the whole blocks that the second input did not choose."""

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        assert self.blocks is not None
        return self.blocks.drop(super().reference(rows, *inputs), -np.inf, inputs[1], rows)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        assert self.blocks is not None
        kept = DropGradient((gradient, self.inputs[1]), like(self.out), self.blocks)
        return super().backward(recorder, recorder.record(kept))


class DropGradient(Op):
    """The scores' gradient, with 0 for a dropped key, whose score is a constant."""

    blocks: Blocks

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        return self.blocks.drop(inputs[0], 0, inputs[1], rows)

    def kernel(self) -> Kernel:
        return Kernel("drop_gradient", bias=self.blocks.sizes)
