"""The view of a circuit: its nodes and edges, each with its place."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: By the letter of an edge's receiver: what the legend calls it, and its colour.
EDGE_KINDS = {
    "q": ("to a query", "#d55e00"),
    "k": ("to a key", "#009e73"),
    "v": ("to a value", "#0072b2"),
    "": ("to an MLP or the logits", "#6b6b6b"),
}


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
    nodes: dict[str, Node]
    edges: list[Edge]
    note: str = ""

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


def eased(share: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far an edge has risen, at this share of its way. It leaves and arrives level."""
    return share * share * (3 - 2 * share)
