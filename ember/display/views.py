"""What a result shows, as plain data. A figure and a page are two drawings of the same view."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.floating[Any]]
Limits = tuple[float, float]
#: For one cell of the lens: the likeliest tokens, each with its probability.
Guesses = Sequence[tuple[str, float]]

#: The figure of a lens with more positions has no room for a token in each cell.
MOST_WORD_COLUMNS = 24
NEGATIVE, POSITIVE = "#b2182b", "#2166ac"
CORRUPTED_NOTE = "* marks where the corrupt prompt differs from the clean one."
#: By the letter of an edge's receiver: what the legend calls it, and its colour.
EDGE_KINDS = {
    "q": ("to a query", "#d55e00"),
    "k": ("to a key", "#009e73"),
    "v": ("to a value", "#0072b2"),
    "": ("to an MLP or the logits", "#6b6b6b"),
}


def printable(text: str) -> str:
    """Line ends and other control characters are written as Python escapes them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def visible(token: str, longest: int | None = None) -> str:
    """A token with its spaces shown as dots, and cut to `longest` characters."""
    text = printable(token).replace(" ", "·")
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a view. With `positions`, the labels are tokens.

    `corrupted` has the positions at which a corrupt prompt differs from its clean one.
    """

    name: str
    labels: Sequence[str]
    positions: Sequence[int] | None = None
    corrupted: frozenset[int] = frozenset()

    @classmethod
    def numbered(cls, name: str, numbers: Iterable[int]) -> Axis:
        return cls(name, [str(number) for number in numbers])

    @classmethod
    def of_prompt(cls, tokens: Sequence[str], name: str = "token") -> Axis:
        return cls(name, tokens, range(len(tokens)))

    def __len__(self) -> int:
        return len(self.labels)

    def is_corrupted(self, index: int) -> bool:
        return self.positions is not None and self.positions[index] in self.corrupted

    def label(self, index: int, longest: int | None = None) -> str:
        """A token is in quotes and its position in brackets, since a token may be a number."""
        if self.positions is None:
            return self.labels[index]
        mark = "*" if self.is_corrupted(index) else ""
        return f"{mark}“{visible(self.labels[index], longest)}” [{self.positions[index]}]"

    def only(self, indices: Sequence[int]) -> Axis:
        positions = None if self.positions is None else [self.positions[i] for i in indices]
        return replace(self, labels=[self.labels[i] for i in indices], positions=positions)

    def after_first_position(self) -> list[int]:
        """The indices of all but position 0."""
        return [i for i in range(len(self)) if self.positions is None or self.positions[i] != 0]


@dataclass(frozen=True)
class Maps:
    """Heat maps, each [rows, columns], with one colour scale. NaN is a cell that does not exist.

    `panels` has each map by its name, which is empty if there is only one. `shares` lie between 0
    and 1, and other values have a sign. A `causal` map has no cell whose column comes after its
    row. `guesses[row][column]` are the tokens of a cell of the lens.
    """

    title: str
    legend: str
    panels: dict[str, Cells]
    rows: Axis
    columns: Axis
    shares: bool = False
    causal: bool = False
    guesses: Sequence[Sequence[Guesses]] | None = None

    def only(self, rows: Sequence[int], columns: Sequence[int]) -> Maps:
        panels = {name: cells[np.ix_(rows, columns)] for name, cells in self.panels.items()}
        guesses = self.guesses and [[self.guesses[r][c] for c in columns] for r in rows]
        axes = self.rows.only(rows), self.columns.only(columns)
        return replace(self, panels=panels, rows=axes[0], columns=axes[1], guesses=guesses)

    def hidden(self) -> NDArray[np.bool_]:
        """[rows, columns]: the keys that come after their query."""
        if not self.causal:
            return np.zeros((len(self.rows), len(self.columns)), bool)
        return np.asarray(self.rows.positions)[:, None] < np.asarray(self.columns.positions)


@dataclass(frozen=True)
class Bars:
    """A value for each label. A page shows the values of tokens as coloured text."""

    title: str
    legend: str
    axis: Axis
    values: Cells


@dataclass(frozen=True)
class Histogram:
    """Of `shares` between 0 and 1, on a logarithmic axis. `legend` says what is counted."""

    title: str
    legend: str
    axis_name: str
    shares: Cells

    def bins(self) -> tuple[NDArray[np.int64], Cells]:
        """The count in each bin, and the bins' edges."""
        return np.histogram(self.shares, np.geomspace(self.shares.min(initial=0.1), 1, 41))


class Edge(NamedTuple):
    name: str
    score: float
    sender: str
    receiver: str
    #: A key of `EDGE_KINDS`.
    letter: str
    #: The score's magnitude, over the largest one's.
    strength: float
    opposes: bool

    @property
    def width(self) -> float:
        return float(0.4 + 5 * self.strength**0.75)

    @property
    def opacity(self) -> float:
        return float(min(0.9, 0.25 + 1.3 * self.strength**0.75))


class Node(NamedTuple):
    text: str
    fill: str
    column: float
    row: float


@dataclass(frozen=True)
class Network:
    """A circuit that is laid out from left to right. The strongest edge comes first."""

    title: str
    legend: str
    nodes: dict[str, Node]
    edges: list[Edge]

    def ends(self, edge: Edge) -> tuple[float, float, float, float]:
        """The column and row at which an edge starts, and those at which it ends."""
        start, end = self.nodes[edge.sender], self.nodes[edge.receiver]
        # One sender's lines to a head's query, key and value must not hide each other.
        offset = {"q": 0.16, "v": -0.16}.get(edge.letter, 0)
        return start.column, start.row, end.column, end.row + offset

    def extent(self) -> tuple[float, float, float]:
        """The last column, the lowest row and the highest."""
        rows = [node.row for node in self.nodes.values()]
        return max(node.column for node in self.nodes.values()), min(rows), max(rows)


@dataclass(frozen=True)
class Table:
    """Rows of text and numbers, which only a page shows."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]


Drawable = Maps | Bars | Histogram | Network
View = Drawable | Table


@dataclass(frozen=True)
class About:
    """Where a result came from. Only a page asks for `facts`, since hashing a model takes time."""

    caption: str = ""
    #: Some of the prompts, each by its name.
    prompts: dict[str, Axis] = field(default_factory=dict)
    facts: Callable[[], dict[str, str]] = dict


def eased(share: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far an edge has risen, at this share of its way. It leaves and arrives level."""
    return share * share * (3 - 2 * share)


def largest_magnitude(values: Cells) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def limits_of(view: Maps | Bars) -> Limits:
    """The ends of a scale that holds all values. For signed ones, zero is in the middle."""
    if isinstance(view, Maps) and view.shares:
        return 0.0, 1.0
    arrays = view.panels.values() if isinstance(view, Maps) else [view.values]
    largest = max(map(largest_magnitude, arrays)) or 1.0
    return -largest, largest
