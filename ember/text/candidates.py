"""The tokens still in the running for a draw, with the operations that samplers need."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_BLOCK = 256
# 2^f for |f| <= 1/2, highest power first: short by 1e-7 at most.
_SERIES = [np.float32(math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1)]


class Candidates(NamedTuple):
    """By rising id, so that the lowest id wins every tie. `ids` is None while all are in."""

    ids: NDArray[np.intp] | None
    logits: Floats

    def id_at(self, index: int) -> int:
        return index if self.ids is None else int(self.ids[index])

    def index_of(self, token: int) -> int | None:
        at = token if self.ids is None else int(np.searchsorted(self.ids, token))
        return at if at < len(self.logits) and self.id_at(at) == token else None

    def at_least(self, floor: float) -> Candidates:
        return self._only(np.flatnonzero(self.logits >= floor))

    def _only(self, indices: NDArray[np.intp]) -> Candidates:
        return Candidates(indices if self.ids is None else self.ids[indices], self.logits[indices])

    def best(self, count: int) -> Candidates:
        if count >= len(self.logits):
            return self
        few = self
        if 2 * count * _BLOCK < len(self.logits):
            # `count` blocks reach this floor, so that many tokens do. Ten times quicker than
            # partitioning a whole vocabulary.
            tops = np.maximum.reduceat(self.logits, np.arange(0, len(self.logits), _BLOCK))
            few = self.at_least(np.partition(tops, -count)[-count])
        threshold = np.partition(few.logits, -count)[-count]
        keep = few.logits > threshold
        keep[np.flatnonzero(few.logits == threshold)[: count - np.count_nonzero(keep)]] = True
        return few._only(np.flatnonzero(keep))

    def weights(self) -> Floats:
        """exp(logit - best logit), or 0 below 2^-126.

        Built from additions and multiplications, because NumPy's float32 exp differs from one CPU
        to the next, and a seed must draw the same token on all of them.
        """
        with np.errstate(over="ignore"):
            exponent: Floats = self.logits - self.logits.max()
            exponent *= np.float32(math.log2(math.e))
        np.maximum(exponent, np.float32(-127), out=exponent)
        whole = np.rint(exponent)
        exponent -= whole
        weights = exponent * _SERIES[0]
        for coefficient in _SERIES[1:-1]:
            weights += coefficient
            weights *= exponent
        weights += _SERIES[-1]
        power = exponent.view(np.int32)
        np.add(whole, 127, out=power, casting="unsafe")
        power <<= 23
        weights *= exponent
        return weights

    def draw(self, uniform: float) -> int:
        """The token at which the running total of probability passes `uniform`."""
        weights = self.weights()
        totals = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=float)
        target = uniform * totals[-1]
        block = int(np.searchsorted(totals, target, "right"))
        within = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=float)
        before = totals[block - 1] if block else 0.0
        share = min((target - before) / (totals[block] - before), 1 - 2**-52)
        return self.id_at(
            block * _BLOCK + int(np.searchsorted(within, share * within[-1], "right"))
        )
