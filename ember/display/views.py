"""What a result shows, as plain data. A figure and a page are two drawings of the same view.

Every view has a `title`, and a `note` with what its reader must be told.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.display.labels import Axis
from ember.display.network import Network
from ember.display.tables import Table, largest
from ember.intervals import Interval

Cells = NDArray[np.floating[Any]]
Limits = tuple[float, float]
#: The 95% interval of each of some values. Its ends may be infinite, or NaN where it has none.
Bounds = Interval[Cells]
#: For one cell of the lens: the likeliest tokens, each with its probability.
Guesses = Sequence[tuple[str, float]]

_MOST_BARS = 20
_NAME_HEIGHT = 0.035  # of a scatter plot's height


@dataclass(frozen=True)
class Maps:
    """Heat maps, each [rows, columns], with one colour scale. NaN is a cell that does not exist.

    `panels` has each map by its name, which is empty if there is only one. `shares` lie between 0
    and 1, and other values have a sign. A `causal` map has no cell whose column comes after its
    row. `guesses[row][column]` are the tokens of a cell of the lens. `bounds` has each panel's
    intervals, if the cells are means over several prompts.
    """

    title: str
    legend: str
    panels: dict[str, Cells]
    rows: Axis
    columns: Axis
    shares: bool = False
    causal: bool = False
    guesses: Sequence[Sequence[Guesses]] | None = None
    note: str = ""
    bounds: dict[str, Bounds] = field(default_factory=dict)

    def only(self, rows: Sequence[int], columns: Sequence[int]) -> Maps:
        at = np.ix_(rows, columns)
        return replace(
            self,
            panels={name: cells[at] for name, cells in self.panels.items()},
            bounds={name: Interval(low[at], high[at]) for name, (low, high) in self.bounds.items()},
            rows=self.rows.only(rows),
            columns=self.columns.only(columns),
            guesses=self.guesses and [[self.guesses[r][c] for c in columns] for r in rows],
        )

    def hidden(self) -> NDArray[np.bool_]:
        """[rows, columns]: the keys that come after their query."""
        if not self.causal:
            return np.zeros((len(self.rows), len(self.columns)), bool)
        return np.asarray(self.rows.positions)[:, None] < np.asarray(self.columns.positions)


@dataclass(frozen=True)
class Bars:
    """A value for each label."""

    title: str
    legend: str
    axis: Axis
    values: Cells
    note: str = ""
    bounds: Bounds | None = None

    @classmethod
    def of_largest(
        cls,
        title: str,
        legend: str,
        noun: str,
        label: Callable[[int], str],
        values: Cells,
        notes: Sequence[str] = (),
        bounds: Callable[[NDArray[np.intp]], Bounds | None] = lambda _: None,
    ) -> Bars:
        """The few values that are furthest from zero. A short list keeps its own order.

        `label` names a value by its flat index, and `bounds` takes the indices of those shown.
        """
        kept = largest(values, _MOST_BARS).tolist()
        if len(kept) < values.size:
            notes = [*notes, f"The {len(kept)} largest of {values.size:,} are shown."]
        elif values.ndim == 1:
            kept.sort()
        axis = Axis(noun, [label(index) for index in kept])
        own = bounds(np.array(kept, np.intp))
        return cls(title, legend, axis, values.ravel()[kept], " ".join(notes), own)


class Curve(NamedTuple):
    """`band` says what the `bounds` are, such as "95% interval". A control is drawn in grey."""

    name: str
    values: Cells
    bounds: Bounds | None = None
    band: str = ""
    is_control: bool = False


@dataclass(frozen=True)
class Curves:
    """Values along one axis, such as a circuit's sizes or a model's sites.

    The labels of `axis` stand at equal steps, or with `sizes` at those places on a logarithmic
    axis. Sizes ascend, and may include 0. `guides` are values that get a line across, each with
    its name, such as {"chance": 0.5}.
    """

    title: str
    legend: str
    axis: Axis
    curves: Sequence[Curve]
    sizes: Sequence[int] | None = None
    guides: dict[str, float] = field(default_factory=dict)
    note: str = ""


class Line(NamedTuple):
    """A text with a value for each token, which is NaN where it has none."""

    name: str
    tokens: Axis
    values: Cells

    def only(self, indices: Sequence[int]) -> Line:
        return Line(self.name, self.tokens.only(indices), self.values[list(indices)])


@dataclass(frozen=True)
class Texts:
    """A page colours these texts, all on one scale. A figure has a bar for each token."""

    title: str
    legend: str
    lines: Sequence[Line]
    note: str = ""


@dataclass(frozen=True)
class Histogram:
    """Of `shares` between 0 and 1, on a logarithmic axis. `legend` says what is counted."""

    title: str
    legend: str
    axis_name: str
    shares: Cells
    note: str = ""

    def bins(self) -> tuple[NDArray[np.int64], Cells]:
        """The count in each bin, and the bins' edges."""
        return np.histogram(self.shares, np.geomspace(self.shares.min(initial=0.1), 1, 41))


@dataclass(frozen=True)
class Scatter:
    """Two measurements of the same things, on equal axes. `label` names one by its index.

    The points in `marked` have their names written beside them.
    """

    title: str
    x_name: str
    y_name: str
    x: Cells
    y: Cells
    label: Callable[[int], str]
    marked: Sequence[int] = ()
    note: str = ""

    def changed_sign(self) -> NDArray[np.bool_]:
        return np.sign(self.x) * np.sign(self.y) < 0

    def named(self) -> list[int]:
        """Those of `marked` whose names would not be written over an earlier one's."""
        low, high = self.span()
        named: list[int] = []
        for index in self.marked:
            if (np.abs(self.y[named] - self.y[index]) > _NAME_HEIGHT * (high - low)).all():
                named.append(index)
        return named

    def span(self) -> Limits:
        """The ends of both axes, with a margin."""
        low, high = _range_of([self.x, self.y])
        margin = 0.08 * (high - low) or 1.0
        return low - margin, high + margin


#: The views whose values are on one scale, which `limits` can set.
Scaled = Maps | Bars | Texts
Drawable = Scaled | Curves | Histogram | Network | Scatter
View = Drawable | Table


@dataclass(frozen=True)
class About:
    """Where a result came from. Only a page asks for `facts`, since hashing a model takes time."""

    caption: str = ""
    #: Some of the prompts, each by its name.
    prompts: dict[str, Axis] = field(default_factory=dict)
    facts: Callable[[], dict[str, str]] = dict


def _range_of(arrays: Sequence[Cells]) -> Limits:
    """The lowest and the highest of the finite values and zero."""
    finite = [each[np.isfinite(each)] for each in arrays]
    low = min((float(each.min(initial=0)) for each in finite), default=0.0)
    return low, max((float(each.max(initial=0)) for each in finite), default=0.0)


def range_of(view: Scaled) -> Limits:
    """The lowest and the highest of a view's finite values and zero."""
    if isinstance(view, Maps):
        return _range_of(list(view.panels.values()))
    if isinstance(view, Texts):
        return _range_of([line.values for line in view.lines])
    return _range_of([view.values])


def limits_of(*views: Scaled) -> Limits:
    """The ends of a scale for all these views. Zero is in its middle if both signs occur."""
    if all(isinstance(view, Maps) and view.shares for view in views):
        return 0.0, 1.0
    lows, highs = zip(*map(range_of, views), strict=True)
    low, high = min(lows), max(highs)
    if low < 0 < high:
        return min(low, -high), max(high, -low)
    return (low, high) if low < high else (-1.0, 1.0)
