"""Looking up the embeddings of hashed n-grams, and the root that gates them."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ember.formats.tensors import Tensor
from ember.plan.ops.elementwise import Elementwise, Formula
from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Doubles, Floats, Rows

_FLOOR = 1e-6  # as in _recurrent.pyx
_ROOT_SLOPE = Formula(
    "signed_root_slope",
    lambda x, g, _: np.where(abs(x) < _FLOOR, 0, g / (2 * np.sqrt(abs(x)))),
    4,
    n_inputs=2,
)
SIGNED_ROOT = Formula(
    "signed_root",
    lambda x, _: np.sign(x) * np.sqrt(np.maximum(abs(x), _FLOOR)),
    3,
    slopes=(_ROOT_SLOPE,) * 2,
)


class Root(Elementwise):
    """The op that applies SIGNED_ROOT, which has no kernel on a device."""

    cpu_only = True


class EmbedNgrams(Op):
    """A row of `table` for each head. The heads are shared evenly among the orders from 2 to N.

    A head of order g has the row `first + hash % size`, where the hash is the XOR over j < g of
    id[t - j] * multiplier[j]. An id before the start, or at or before an earlier EOS, reads as EOS.
    The state holds the N - 1 ids before a row, each plus 1.
    """

    table: Tensor
    #: The EOS id, the N multipliers, each head's size, and each head's first row.
    hashing: NDArray[np.int64]

    access = "tile"
    cpu_only = True
    trace_label = "ngram_embedding", "Embedding"

    @property
    def _order(self) -> int:
        assert self.carries
        return self.carries.n_columns + 1

    def tokens_read(self, ids: Sequence[int]) -> NDArray[np.bool_]:
        """Whether an order's heads depend on the token so far back, as [positions, orders, N]."""
        order, eos = self._order, self.hashing[0]
        back = np.arange(len(ids))[:, None] - np.arange(order)
        is_read = back >= 0
        is_eos = np.asarray(ids)[np.maximum(back, 0)] == eos
        is_read[:, 2:] &= ~np.logical_or.accumulate(is_eos[:, 1:-1], axis=1)
        within: NDArray[np.bool_] = np.tri(order, dtype=bool)[1:]
        return is_read[:, None] & within

    def reference(self, rows: Rows, *inputs: Any) -> Doubles:
        [states], order = inputs, self._order
        eos, multipliers = self.hashing[0], self.hashing[1 : order + 1]
        sizes, firsts = self.hashing[order + 1 :].reshape(2, order - 1, -1)
        found = []
        for token, sequence in zip(rows.tokens, rows.sequences.tolist(), strict=True):
            seen = np.append(states[sequence], token + 1)
            states[sequence] = seen[None, None, 1:]
            ids = seen[::-1].astype(np.int64) - 1
            ids[1:][np.logical_or.accumulate(np.isin(ids[1:], (-1, eos)))] = eos
            found.append(firsts + np.bitwise_xor.accumulate(ids * multipliers)[1:, None] % sizes)
        picked = self.table.dequantize(np.ravel(found).astype(np.int32))
        return picked.reshape(-1, self.out.width).astype(np.float64)

    def kernel(self) -> Kernel:
        hashing, size = cast(Floats, self.hashing), self.table.shape[1]
        return Kernel("embed_ngrams", self.table, bias=hashing, group=size, window=self._order)
