"""The base of the edits that compute the chosen values anew, in one way for every prompt."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.experiments.edits import Edit
from ember.experiments.protocol import Event
from ember.plan.values import Floats


class Matched(NamedTuple):
    """The rows of an event that an edit applies to."""

    event: Event
    rows: NDArray[np.intp]
    positions: NDArray[np.int32]
    #: The same positions as the edit lists them, which may be from the prompt's end.
    as_listed: NDArray[np.int32]


class UniformEdit(Edit):
    """An edit that is the same for every prompt. A subclass computes the new values."""

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        index = self._index(rows := self._rows(event), values.shape[1:])
        if len(rows):
            at = self._matched(event, rows)
            with np.errstate(over="ignore", invalid="ignore"):
                values[index] = self._changed(values[index], at, values.shape[1:])
        return rows

    def _matched(self, event: Event, rows: NDArray[np.intp]) -> Matched:
        return Matched(event, rows, event.positions[rows], self._as_listed(event)[rows])

    @abstractmethod
    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        """What the chosen values become."""
