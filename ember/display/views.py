"""What a result shows, as plain data. A figure and a page are two drawings of the same view.

Every view has a `title`, and a `note` with what its reader must be told.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.display.labels import Axis
from ember.display.network import Network
from ember.display.node_graph import NodeGraph
from ember.display.tables import Table
from ember.intervals import Interval

CellValues = NDArray[np.floating[Any]]
Limits = tuple[float, float]
#: The 95% interval of each of some values. Its ends may be infinite, or NaN where it has none.
Bounds = Interval[CellValues]
#: The likeliest tokens in one cell of the lens, each with its probability.
Guesses = Sequence[tuple[str, float]]

#: How many edges of a circuit or a graph are drawn, unless the caller says.
DRAWN_EDGES = 100
_MOST_DOTS = 30  # More dots than this would hide a curve's line.
_LEAST_GAP = 0.3  # A size of 0 stands at least this many decades before the next.
_MARGIN = 0.04  # Each side of a plot of curves has this share of its width free.
_NAME_HEIGHT = 0.035  # A point's name takes this share of a scatter plot's height.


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
    panels: dict[str, CellValues]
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

    @property
    def has_marks(self) -> bool:
        """Whether cells get dots. Shares get none, since they are above zero by nature."""
        return bool(self.bounds) and not self.shares

    def marked(self, name: str) -> NDArray[np.bool_]:
        """Which cells of a panel have intervals that exclude zero, [rows, columns]."""
        if not self.has_marks or name not in self.bounds:
            return np.zeros(self.panels[name].shape, bool)
        low, high = self.bounds[name]
        return ((low > 0) | (high < 0)) & ~np.isnan(low) & ~np.isnan(high)

    def hidden(self) -> NDArray[np.bool_]:
        """Which cells have a key that comes after its query, [rows, columns]."""
        if not self.causal:
            return np.zeros((len(self.rows), len(self.columns)), bool)
        return np.asarray(self.rows.positions)[:, None] < np.asarray(self.columns.positions)


@dataclass(frozen=True)
class Bars:
    """A value for each label."""

    title: str
    legend: str
    axis: Axis
    values: CellValues
    note: str = ""
    bounds: Bounds | None = None

    def span(self) -> Limits:
        """The ends of an axis that holds zero, the bars and their intervals, with a margin."""
        low, high = range_of(self)
        margin = 0.04 * (high - low) or 1.0
        return low - margin, high + margin


class Curve(NamedTuple):
    """`band` says what the `bounds` are, such as "95% interval". A control is drawn in grey."""

    name: str
    values: CellValues
    bounds: Bounds | None = None
    band: str = ""
    is_control: bool = False

    @property
    def key(self) -> str:
        """What the legend calls the curve."""
        band = self.band if self.bounds else ""
        return f"{self.name} ({band})" if self.name and band else self.name or band

    def dotted(self) -> NDArray[np.bool_]:
        """The points that get a dot: all of a few, or else those that no line reaches."""
        exists = np.isfinite(self.values)
        return exists if len(exists) <= _MOST_DOTS else alone(exists)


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

    @property
    def axis_name(self) -> str:
        return self.axis.name if self.sizes is None else f"{self.axis.name} (logarithmic)"

    @property
    def has_gap(self) -> bool:
        """Whether there is a size of 0, which a logarithmic axis can show only past a break."""
        return self.sizes is not None and len(self.sizes) > 1 and self.sizes[0] == 0

    def logarithmic(self) -> tuple[int, float]:
        """The least size above 0, and how many decades before it a size of 0 stands."""
        sizes = [] if self.sizes is None else self.sizes
        above = [int(size) for size in sizes if size > 0] or [1]
        return above[0], max(_LEAST_GAP, float(np.log10(above[-1] / above[0])) / 6)

    def places(self) -> NDArray[np.float64]:
        """Where each label stands, from 0 at the plot's left edge to 1 at its right."""
        steps = np.arange(len(self.axis), dtype=np.float64)
        if self.sizes is not None:
            sizes, (least, gap) = np.asarray(self.sizes), self.logarithmic()
            steps = np.where(sizes > 0, np.log10(np.maximum(sizes, least) / least), -gap)
        if len(steps) < 2 or steps[0] == steps[-1]:
            return np.full(len(steps), 0.5)
        return np.interp(steps, steps[[0, -1]], [_MARGIN, 1 - _MARGIN])

    def numbers(self) -> list[CellValues]:
        """All that is drawn against the upright axis."""
        ends = (end for curve in self.curves for end in curve.bounds or ())
        return [*(curve.values for curve in self.curves), *ends, np.array([*self.guides.values()])]

    def span(self) -> Limits:
        """The ends of the upright axis, with a margin. It need not hold zero."""
        numbers = np.concatenate(self.numbers())
        finite = numbers[np.isfinite(numbers)].tolist()
        low, high = min(finite, default=0.0), max(finite, default=0.0)
        margin = 0.08 * (high - low) or 0.1 * abs(high) or 1.0
        return low - margin, high + margin

    def guides_within(self, limits: Limits) -> dict[str, float]:
        return {name: y for name, y in self.guides.items() if limits[0] <= y <= limits[1]}


def runs_of(exists: NDArray[np.bool_]) -> list[slice]:
    """The stretches in which `exists` is true."""
    changes = np.flatnonzero(np.diff(exists, prepend=False, append=False))
    return [slice(start, stop) for start, stop in changes.reshape(-1, 2).tolist()]


def alone(exists: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The places where `exists` is true, and false on both sides."""
    padded = np.pad(exists, 1)
    return exists & ~padded[:-2] & ~padded[2:]


class Line(NamedTuple):
    """A text with a value for each token, which is NaN where it has none."""

    name: str
    tokens: Axis
    values: CellValues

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
    """Counts `shares` between 0 and 1, on a logarithmic axis. `legend` says what is counted."""

    title: str
    legend: str
    axis_name: str
    shares: CellValues
    note: str = ""

    def bins(self) -> tuple[NDArray[np.int64], CellValues]:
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
    x: CellValues
    y: CellValues
    label: Callable[[int], str]
    marked: Sequence[int] = ()
    note: str = ""

    def changed_sign(self) -> NDArray[np.bool_]:
        return np.sign(self.x) * np.sign(self.y) < 0

    def named(self) -> list[int]:
        """The points in `marked` whose names would not be written over an earlier one's."""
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
Scaled = Maps | Bars | Curves | Texts
Drawable = Scaled | Histogram | Network | NodeGraph | Scatter
View = Drawable | Table


class Case(NamedTuple):
    """A prompt, or a pair of them, such as {"clean": ..., "corrupt": ...}, with its answers."""

    name: str
    texts: dict[str, Axis]
    answers: str = ""


@dataclass(frozen=True)
class About:
    """Where a result came from. A figure needs only the caption, so the rest is made on demand.

    Attributes:
        caption: The model, and how much it read.
        prompts: Those that stand at the head of a page, each by its name.
        facts: The model and the replay. Only a page asks, since hashing a model takes time.
        choices: The metric, the settings and the edits.
        cases: All the prompts, of which there are `n_cases`.
    """

    caption: str = ""
    prompts: dict[str, Axis] = field(default_factory=dict)
    facts: Callable[[], dict[str, str]] = dict
    choices: Callable[[], dict[str, str]] = dict
    cases: Callable[[], Iterable[Case]] = tuple
    n_cases: int = 0


def note_on_intervals(view: View) -> str:
    """What a figure's caption and a page both say of the intervals that they draw."""
    if isinstance(view, Maps) and view.has_marks:
        return (
            "A dot marks a cell whose 95% interval excludes zero. About 1 in 20 cells without an "
            "effect gets one by chance."
        )
    if isinstance(view, Bars) and view.bounds:
        return "A line across a bar is its 95% interval."
    if isinstance(view, Curves) and any(np.isinf(each).any() for each in view.numbers()):
        return "An infinite end of a band is drawn at the edge, and an infinite value not at all."
    return ""


def _range_of(arrays: Sequence[CellValues]) -> Limits:
    """The lowest and the highest of the finite values and zero."""
    finite = [each[np.isfinite(each)] for each in arrays]
    low = min((float(each.min(initial=0)) for each in finite), default=0.0)
    return low, max((float(each.max(initial=0)) for each in finite), default=0.0)


def range_of(view: Scaled) -> Limits:
    """The lowest and the highest of a view's finite values, its error bars and bands, and zero."""
    if isinstance(view, Maps):
        return _range_of(list(view.panels.values()))
    if isinstance(view, Texts):
        return _range_of([line.values for line in view.lines])
    if isinstance(view, Curves):
        return _range_of(view.numbers())
    return _range_of([view.values, *(view.bounds or ())])


def limits_of(*views: Scaled) -> Limits:
    """The ends of a scale for all these views. Zero is in its middle if both signs occur."""
    if all(isinstance(view, Maps) and view.shares for view in views):
        return 0.0, 1.0
    lows, highs = zip(*map(range_of, views), strict=True)
    low, high = min(lows), max(highs)
    if low < 0 < high:
        return min(low, -high), max(high, -low)
    return (low, high) if low < high else (-1.0, 1.0)
