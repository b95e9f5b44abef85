"""The view of an attribution graph: nodes by layer and position, and the edges between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.display.labels import Axis

#: What each shape stands for.
SHAPES = {
    "circle": "neuron or feature",
    "diamond": "error or expert",
    "square": "embedding or logit",
}

# The pixels between two nodes and around a cell, the width that is aimed at, and a label's width.
_STEP, _PADDING, _WIDTH, _LABEL = 12, 8, 860, 118
_LEAST_COLUMN = 22
# The picture is made wider before a line of the fullest cell gets fewer dots than this.
_FEWEST_ACROSS = 8


class Dot(NamedTuple):
    """A node. Rows count from the bottom. One with a `label` stands in the top row, by itself."""

    name: str
    what: str
    #: A key of `SHAPES`.
    shape: str
    row: int
    column: int
    weight: float
    is_negative: bool
    figures: dict[str, float]
    #: The tokens that the node promotes.
    tokens: list[str]
    label: str
    #: The address of its page on Neuronpedia, if it has one.
    link: str = ""


class Layout(NamedTuple):
    """The dots' places, in pixels from the bottom left. `columns` and `rows` are cells' borders."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    radii: NDArray[np.float64]
    columns: NDArray[np.float64]
    rows: NDArray[np.float64]


class Stroke(NamedTuple):
    source: int
    target: int
    width: float
    is_negative: bool


@dataclass(frozen=True)
class NodeGraph:
    """The strongest dots and edges come first. An edge's ends are places among the dots."""

    title: str
    note: str
    rows: Axis
    columns: Axis
    dots: Sequence[Dot]
    sources: NDArray[np.int32]
    targets: NDArray[np.int32]
    weights: NDArray[np.float32]
    n_drawn: int

    def strongest(self, n_dots: int) -> NodeGraph:
        """The graph with only its `n_dots` strongest dots, and those that have a label."""
        stays = np.array([bool(dot.label) for dot in self.dots])
        stays[np.flatnonzero(~stays)[:n_dots]] = True
        places, own = (
            np.cumsum(stays, dtype=np.int32) - 1,
            stays[self.sources] & stays[self.targets],
        )
        ends = {"sources": places[self.sources[own]], "targets": places[self.targets[own]]}
        dots = [dot for dot, is_kept in zip(self.dots, stays, strict=True) if is_kept]
        return replace(self, dots=dots, weights=self.weights[own], **ends)

    def strokes(self) -> list[Stroke]:
        """The drawn edges, the weakest first. They get thinner with their rank."""
        count = min(self.n_drawn, len(self.weights))
        widths = np.round(0.5 + 2.5 / np.sqrt(1 + np.arange(count) / 4), 2).tolist()
        ends = self.sources[:count].tolist(), self.targets[:count].tolist()
        return list(map(Stroke, *ends, widths, (self.weights[:count] < 0).tolist()))[::-1]

    @cached_property
    def layout(self) -> Layout:
        """A cell's dots wrap into lines. Each column's fullest cell has as many lines."""
        counts, ranks = Counter[tuple[int, int]](), []
        for dot in self.dots:
            cell = (-1, -1) if dot.label else (dot.row, dot.column)
            ranks.append(counts[cell])
            counts[cell] += 1
        n_labels, grid = counts.pop((-1, -1), 0), np.zeros((len(self.rows), len(self.columns)), int)
        for cell, count in counts.items():
            grid[cell] = count

        fullest = grid.max(axis=0).clip(1)
        for n_lines in range(1, -(-fullest.max() // _FEWEST_ACROSS) + 1):
            most = -(-fullest // n_lines)  # For each column, the dots in a line.
            if (across := np.maximum(_STEP * most + _PADDING, _LEAST_COLUMN)).sum() <= _WIDTH:
                break
        across = across * max(1, _WIDTH / across.sum())
        in_a_line = _WIDTH // _LABEL
        heights = _STEP * np.ceil(grid / most).max(axis=1).clip(1) + 1.5 * _PADDING
        heights[-1] = 3 * _STEP * np.ceil(n_labels / in_a_line) + _PADDING
        columns, rows = (np.concatenate([[0], np.cumsum(sizes)]) for sizes in (across, heights))
        x, y = np.zeros((2, len(self.dots)))
        for at, (dot, rank) in enumerate(zip(self.dots, ranks, strict=True)):
            if dot.label:
                line, place = divmod(rank, in_a_line)
                x[at] = columns[-1] - _LABEL * (place + 0.5)
                y[at] = rows[-2] + _STEP * (3 * line + 1)
            else:
                line, place = divmod(rank, most[dot.column])
                count = min(most[dot.column], grid[dot.row, dot.column])
                middle = (columns[dot.column] + columns[dot.column + 1]) / 2
                x[at] = middle + _STEP * (place - (count - 1) / 2)
                y[at] = rows[dot.row] + _PADDING + _STEP * (line + 0.35)
        weights = np.array([0 if dot.label else dot.weight for dot in self.dots])
        radii = 2.2 + 3.6 * (weights / (weights.max() or 1)) ** 0.35
        return Layout(x.round(1), y.round(1), np.where(weights, radii, 4.5).round(1), columns, rows)
