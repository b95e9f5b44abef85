"""A probe's held-out score, with an interval that allows for how cross-validation works."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ember.intervals import Sample, student
from ember.plan.values import Doubles
from ember.research.probing.labels import Numbers

# Each of two rows is in the other's training set, so their errors go together. With labels that
# cannot be learned, that about doubles the score's variance.
_VARIANCE_FACTOR = 2


@dataclass(frozen=True)
class HeldOut(Sample):
    """What each group earns of the score, [groups, sites]. `unit` is the most that it could."""

    #: For an accuracy: as how many independent rows its unequally weighted rows count.
    n_rows: float | None = None

    @classmethod
    def of(cls, targets: Doubles, found: Doubles, groups: Numbers, are_classes: bool) -> "HeldOut":
        if are_classes:
            most = 1 / np.bincount(kinds := targets.astype(np.intp))[kinds]
            earned = most * (found == targets)
        else:
            most = np.square(targets - targets.mean())
            earned = most - np.square(found - targets)
        by_site = np.column_stack([np.bincount(groups, x) for x in earned]).astype(np.float64)
        unit = np.bincount(groups, most).astype(np.float64)
        return cls(by_site, unit, _effective(most) if are_classes else None)

    @property
    def scores(self) -> Doubles:
        assert self.unit is not None
        scores: Doubles = np.ascontiguousarray(self.values.T).sum(axis=1) / self.unit.sum()
        return scores

    def ends(self, level: float, cells: NDArray[np.intp] | slice = slice(None)) -> Doubles:
        """The intervals. An accuracy's is Wilson's: resampling gives a perfect score no width."""
        scores, unit, n = self.scores[cells], self.unit, len(self)
        assert unit is not None
        if self.n_rows is None:
            reach = math.sqrt(_VARIANCE_FACTOR) * (super().ends(level, cells) - scores)
            return np.minimum(scores + reach, 1)
        rest = self.values[:, cells] - unit[:, None] * scores
        variance = np.square(rest).sum(axis=0) / unit.sum() ** 2 * n / (n - 1)
        # Rows of one group may be right or wrong together, and so count as fewer.
        count = np.full(len(scores), self.n_rows)
        is_mixed, square = (scores > 0) & (scores < 1), student(level, n - 1) ** 2
        count[is_mixed] = (scores * (1 - scores))[is_mixed] / (variance[is_mixed] + 1e-300)
        pull = square * _VARIANCE_FACTOR / np.minimum(count, self.n_rows)
        reach = np.sqrt(pull * scores * (1 - scores) + pull**2 / 4)
        low, high = (scores + pull / 2 + np.stack([-reach, reach])) / (1 + pull)
        # Even if every group was right, a new one may be all wrong.
        surest = 1 / (1 + square / _effective(unit))
        return np.stack([low.clip(0, np.minimum(scores, surest)), high.clip(scores, 1)])


def _effective(weights: NDArray[np.floating]) -> float:
    """Kish's number: as many equal weights would give a mean the same variance."""
    return float(weights.sum() ** 2 / np.square(weights).sum())
