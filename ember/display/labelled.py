"""An array whose axes have names and labels, from which come a table, a ranking and a figure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.display.labels import Axis
from ember.display.tables import ROWS_AT_ONCE, Table, column_of, largest
from ember.display.views import Bars, Bounds, CellValues, Line, Maps, Texts, View
from ember.intervals import SHOWN_LEVEL, Interval, Moments, Sample

_MOST_BARS = 20
_MOST_BOUNDED_CELLS = 10_000  # In a larger map, a cell is too small for a mark.


@dataclass(frozen=True)
class Labelled:
    """NaN is a cell that does not exist. A first axis named "prompt" can be averaged away.

    Attributes:
        values: The cells.
        axes: An `Axis` for each of their axes.
        name: The name of their column in a table, such as "change".
        legend: What they are, such as "change in logit difference".
        shares: Whether they lie between 0 and 1 by nature.
        signed: False if they have one sign by nature.
        joint: What stands between the axes in the name of a cell.
        sample: If the cells are means over prompts, what their intervals come from.
    """

    values: CellValues
    axes: Sequence[Axis]
    name: str = "value"
    legend: str = "value"
    shares: bool = False
    signed: bool = True
    joint: str = ", "
    sample: Sample | Moments | None = None

    def named(
        self, name: str, legend: str, *, shares: bool = False, signed: bool = True
    ) -> Labelled:
        return replace(self, name=name, legend=legend, shares=shares, signed=signed and not shares)

    def __sub__(self, other: Labelled) -> Labelled:
        return replace(self, values=self.values - other.spread_over(self.axes))

    def spread_over(self, axes: Sequence[Axis]) -> CellValues:
        """The values, with a length of 1 on each of `axes` that they lack."""
        own = {axis.name for axis in self.axes}
        return self.values.reshape([len(axis) if axis.name in own else 1 for axis in axes])

    @property
    def is_by_prompt(self) -> bool:
        return self.axes[0].name == "prompt"

    def mean(self) -> Labelled:
        """The mean over the prompts, if there is such an axis."""
        if not self.is_by_prompt:
            return self
        sample = Sample(self.values)
        return replace(self, values=self.values.mean(axis=0), axes=self.axes[1:], sample=sample)

    def bounds(self, cells: NDArray[np.intp] | slice = slice(None)) -> Bounds | None:
        """The intervals at these flat indices. None unless the cells are of several prompts."""
        if self.sample is None or len(self.sample) < 2:
            return None
        return Interval(*self.sample.ends(SHOWN_LEVEL, cells))

    def place(self, cell: Sequence[int]) -> str:
        """A cell's name, such as "layer 4, head 2"."""
        return self.joint.join(axis.place(at) for axis, at in zip(self.axes, cell, strict=True))

    def rows(self, cells: NDArray[np.intp], more: Mapping[str, ArrayLike] = {}) -> Table:
        """The rows of the cells at these flat indices.

        The columns of `more`, which are broadcast to the values' shape, come before the values.
        Any interval comes after them.
        """
        shape = self.values.shape
        at = np.unravel_index(cells, shape)
        columns = {
            name: column_of(labels)[indices]
            for axis, indices in zip(self.axes, at, strict=True)
            for name, labels in axis.columns().items()
        }
        arrays = {**more, self.name: self.values}
        columns |= {name: np.broadcast_to(x, shape)[at] for name, x in arrays.items()}
        return Table(columns).bounded(self.bounds(cells))

    def tables(
        self, more: Mapping[str, ArrayLike] = {}, exists: ArrayLike | None = None
    ) -> Iterator[Table]:
        """A row for each cell that exists, a part at a time."""
        wanted = ~np.isnan(self.values) if exists is None else exists
        flat = np.broadcast_to(wanted, self.values.shape).ravel()
        step = max(ROWS_AT_ONCE, *map(len, self.axes))  # Each part reads every axis's labels.
        for first in range(0, max(1, len(flat)), step):
            yield self.rows(first + np.flatnonzero(flat[first : first + step]), more)

    def top(self, k: int, more: Mapping[str, ArrayLike] = {}) -> Table:
        return self.rows(largest(self.values, k), more)

    def view(self, title: str, note: str = "") -> View:
        """Bars or coloured text for one axis, a heat map for two, and several maps for three."""
        *outer, last = self.axes
        if not outer and last.positions is not None:
            return Texts(title, self.legend, [Line("", last, self.values)], note)
        if not outer or len(outer) > 2:
            return self.bars(title, note)
        names = [""]
        if len(outer) == 2:
            names = [label.replace("_", " ").capitalize() for label in outer[0].labels]
        shape, bounds = (len(names), len(outer[-1]), len(last)), {}
        panels = dict(zip(names, self.values.reshape(shape), strict=True))
        if self.values.size <= _MOST_BOUNDED_CELLS and (ends := self.bounds()):
            by_panel = map(Interval, ends.low.reshape(shape), ends.high.reshape(shape))
            bounds = dict(zip(names, by_panel, strict=True))
        shown = title, self.legend, panels, outer[-1], last, self.shares
        return Maps(*shown, note=note, bounds=bounds)

    def bars(self, title: str, note: str = "") -> Bars:
        """The largest cells, with names such as "9.6" under "layer.head".

        A short list keeps its own order.
        """
        kept = largest(self.values, _MOST_BARS)
        if len(kept) < self.values.size:
            note = f"{note} The {len(kept)} largest of {self.values.size:,} are shown.".lstrip()
        elif self.values.ndim == 1:
            kept.sort()
        labels = [
            ".".join(axis.labels[at] for axis, at in zip(self.axes, cell, strict=True))
            for cell in np.transpose(np.unravel_index(kept, self.values.shape))
        ]
        names = Axis(".".join(axis.name for axis in self.axes), labels)
        return Bars(title, self.legend, names, self.values.ravel()[kept], note, self.bounds(kept))
