"""How well estimates agree with what running them gave."""

import numpy as np

from ember.plan.values import Doubles


class Estimates:
    """The base of a dataclass that has these two fields."""

    estimated: Doubles
    exact: Doubles

    @property
    def same_sign(self) -> float:
        """The share of the estimates that have the right sign."""
        return float(np.mean(np.sign(self.estimated) == np.sign(self.exact)))

    @property
    def correlation(self) -> float:
        """Pearson's correlation. It is NaN unless both sides vary."""
        return correlation_of(self.estimated, self.exact)


def correlation_of(first: Doubles, second: Doubles) -> float:
    if len(first) < 2:
        return float("nan")
    a, b = first - first.mean(), second - second.mean()
    spread = float(np.sqrt((a * a).sum() * (b * b).sum()))
    return float(np.clip((a * b).sum() / spread, -1, 1)) if spread else float("nan")
