"""The base of the edits that compute the chosen values anew, in one way for every prompt."""

from abc import abstractmethod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.experiments.edits import Edit
from ember.experiments.protocol import Event
from ember.experiments.where import Matched
from ember.plan.values import Floats


class UniformEdit(Edit):
    """An edit that is the same for every prompt. A subclass computes the new values."""

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        index = self._index(rows := self._rows(event), values.shape[1:])
        if len(rows):
            at = self._matched(event, rows)
            with np.errstate(over="ignore", invalid="ignore"):
                values[index] = self._changed(values[index], at, values.shape[1:])
        return rows

    @abstractmethod
    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        """What the chosen values become."""
