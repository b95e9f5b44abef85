"""The view of a circuit: its nodes and edges, each with its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: Each kind of edge's name in the legend and its colour, by the letter of its receiver.
EDGE_KINDS = {
    "q": ("to a query", "#d55e00"),
    "k": ("to a key", "#009e73"),
    "v": ("to a value", "#0072b2"),
    "": ("to an MLP or the end", "#6b6b6b"),
}


_BOW = 0.3  # A level edge that passes one column bows by this many rows.


class Edge(NamedTuple):
    """A line. An edge to a key or a value that heads share has one for each of those heads."""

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
    """A circuit that is laid out from left to right.

    `edges` are drawn, and `all_edges` are the whole circuit's. The strongest come first.
    """

    title: str
    nodes: dict[str, Node]
    edges: list[Edge]
    note: str = ""
    all_edges: Sequence[Edge] = ()

    def latent_edges(self, most: int) -> list[Edge]:
        """The strongest lines between drawn nodes that are not drawn themselves."""
        drawn = set(self.edges)
        lines = (line for line in self.all_edges if line not in drawn)
        between = (x for x in lines if x.sender in self.nodes and x.receiver in self.nodes)
        return list(islice(between, most))

    def curve(self, edge: Edge) -> list[tuple[float, float]]:
        """The column and row of each of the four points of an edge's Bézier curve."""
        start, end = self.nodes[edge.sender], self.nodes[edge.receiver]
        # One sender's lines to a head's query, key and value must not hide each other.
        offset = {"q": 0.16, "v": -0.16}.get(edge.letter, 0)
        # Nor may the lines along one row, so a longer one bows further.
        length = end.column - start.column
        bow = _BOW * (length - 1) ** 0.7 if start.row == end.row else 0
        _, bottom, top = self.extent
        bow = min(bow, 0.7 + (top - bottom) / 2)  # The edge stays in the picture.
        if start.row > (bottom + top) / 2:
            bow = -bow
        rows = start.row, start.row + bow, end.row + offset + bow, end.row + offset
        return [(start.column + length * third / 3, row) for third, row in enumerate(rows)]

    @cached_property
    def extent(self) -> tuple[float, float, float]:
        """The last column, the lowest row and the highest."""
        rows = [node.row for node in self.nodes.values()]
        return max(node.column for node in self.nodes.values()), min(rows), max(rows)


def eased(share: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far an edge has risen, at this share of its way. It leaves and arrives level."""
    return share * share * (3 - 2 * share)
