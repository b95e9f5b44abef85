"""The tokens still in the running for a draw, with the operations that samplers need."""

from __future__ import annotations

import math
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.formats.tensors import Floats
from ember.levels import choose_level

_BLOCK = 256


@cache
def _kernels() -> ModuleType:
    return import_module(f"ember._rows_{choose_level()}")


def _passing(weights: Floats, target: float, side: Literal["left", "right"]) -> int:
    """The index at which the running total of `weights` passes the share `target` of their sum.

    The search goes by blocks first, since a running total of every token would cost more than all
    the rest of a draw.
    """
    totals = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=float)
    block = int(np.searchsorted(totals, target * totals[-1], side))
    within = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=float)
    before = totals[block - 1] if block else 0.0
    share = min((target * totals[-1] - before) / (totals[block] - before), 1 - 2**-52)
    return block * _BLOCK + int(np.searchsorted(within, share * within[-1], side))


class Candidates(NamedTuple):
    """Tokens with their logits, by rising id, so that the lowest id wins every tie.

    `ids` is None while the whole vocabulary is left.
    """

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
            # Find the `count` best of the blocks' maxima. At least `count` tokens reach the lowest
            # of those, so all below it can go without partitioning a whole vocabulary.
            tops = np.maximum.reduceat(self.logits, np.arange(0, len(self.logits), _BLOCK))
            few = self.at_least(np.partition(tops, -count)[-count])
        return few._best_down_to(np.partition(few.logits, -count)[-count], count)

    def _best_down_to(self, threshold: float, count: int) -> Candidates:
        """The `count` best, given the logit of the worst of them. The lowest ids win a tie."""
        keep = self.logits > threshold
        keep[np.flatnonzero(self.logits == threshold)[: count - np.count_nonzero(keep)]] = True
        return self._only(np.flatnonzero(keep))

    def nucleus(self, p: float) -> Candidates:
        """The fewest best tokens whose probabilities reach p."""
        weights = self.weights(top := float(self.logits.max()))
        total = float(weights.sum())
        # The tokens below this floor hold less than 1 - p between them, so need no sorting.
        floor = top + math.log(total * (1 - p) / len(weights) / 2)
        likely = self.at_least(floor)
        ranked = Candidates(None, np.sort(likely.logits)[::-1])
        weights = ranked.weights(top)
        last = _passing(weights, min(p * total / float(weights.sum()), 1), "left")
        return likely._best_down_to(ranked.logits[last], last + 1)

    def weights(self, top: float | None = None) -> Floats:
        """exp(logit - `top`), where `top` is by default the best logit.

        This uses ember's own exp. NumPy's differs from one CPU to the next, and a seed must draw
        the same token on all of them.
        """
        logits = np.ascontiguousarray(self.logits, np.float32)
        weights = np.empty_like(logits)
        _kernels().exp_below(
            logits.ctypes.data,
            weights.ctypes.data,
            len(logits),
            logits.max() if top is None else top,
        )
        return weights

    def draw(self, uniform: float) -> int:
        """The token at which the running total of probability passes `uniform`."""
        return self.id_at(_passing(self.weights(), uniform, "right"))
