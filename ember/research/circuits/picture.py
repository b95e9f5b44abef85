"""Draws a circuit from left to right: its nodes in the model's order, and its strongest edges."""

from typing import Any, NamedTuple

import numpy as np

from ember.errors import EmberError
from ember.extras import require
from ember.research import plots
from ember.research.arrays import Doubles
from ember.research.circuits.graph import EdgeSet, Graph

_MOST_EDGES = 120
_KINDS = {
    "q": ("to a query", "#d55e00"),
    "k": ("to a key", "#009e73"),
    "v": ("to a value", "#0072b2"),
    "": ("to an MLP or the logits", "#6b6b6b"),
}
_LEAST_ROWS = 13
_ROUNDS = 4
_COLUMN_INCHES, _ROW_INCHES = 0.58, 0.36


class _Line(NamedTuple):
    sender: str
    receiver: str
    letter: str
    #: The score's magnitude, over the largest one's.
    strength: float
    opposes: bool


def _strongest(graph: Graph, scores: Doubles, edges: EdgeSet) -> EdgeSet:
    """As many as can be read, without the dead ends that leaving out the others would make."""
    strongest = graph.largest(np.where(edges, scores, 0), _MOST_EDGES) & edges
    return whole if (whole := graph.pruned(strongest)).any() else strongest


def _lines(
    graph: Graph, scores: Doubles, edges: EdgeSet, circuit: EdgeSet, gap: float
) -> list[_Line]:
    """Strongest first. A shared key or value has a line to each drawn head that uses it."""
    largest = float(np.abs(scores[edges]).max()) or 1.0
    lines = []
    for number, sender in graph.ranked(scores, edges):
        receiver, score = graph.receivers[number], float(scores[number, sender])
        heads = [each for each in receiver.feeds if edges[:, each].any()]
        heads = heads or [each for each in receiver.feeds if circuit[:, each].any()]
        fed = [graph.senders[each] for each in heads]
        style = receiver.letter, abs(score) / largest, score * gap > 0
        lines += [_Line(graph.senders[sender], node, *style) for node in fed or ["logits"]]
    return lines


def _eased(share: Doubles) -> Doubles:
    """How far a line has risen, at this share of its way. It leaves and arrives level."""
    return share * share * (3 - 2 * share)


def _rows(columns: Doubles, ends: Any, weights: Doubles, n_rows: int) -> Doubles:
    """A row for each node, so that strong lines are short and do not pass behind other nodes.

    `ends` is [lines, 2] of node numbers. Each node in turn moves to its best row.
    """
    starts, stops = ends.T
    shares = (columns - columns[starts, None]) / (columns[stops] - columns[starts])[:, None]
    passes, rise = (shares > 0) & (shares < 1), _eased(shares)  # [lines, nodes]
    neighbours = np.triu(columns == columns[:, None], 1)

    def cost(rows: Doubles) -> float:
        climbs = rows[stops] - rows[starts]
        clearance = np.abs(rows[starts, None] + climbs[:, None] * rise - rows)
        behind = (np.maximum(0, 0.9 - clearance) * passes).sum(axis=1)
        overlaps = (neighbours & (rows == rows[:, None])).sum()
        return float((weights * (behind + 0.06 * np.abs(climbs))).sum() + 1e6 * overlaps)

    rows: Doubles = (np.arange(len(columns)) * 5 % n_rows).astype(np.float64)
    rows[[0, -1]] = n_rows // 2
    for _ in range(_ROUNDS):
        for node in range(1, len(rows) - 1):
            tried = np.tile(rows, (n_rows, 1))
            tried[:, node] = range(n_rows)
            rows = min(tried, key=cost)
    return rows


def _layout(graph: Graph, lines: list[_Line]) -> dict[str, tuple[float, float]]:
    """Each node's column and row. A layer's heads share a column."""
    used = {"input", *(line.sender for line in lines), *(line.receiver for line in lines)}
    nodes = [*filter(used.__contains__, graph.senders), "logits"]
    stages = [node.partition(".")[0] for node in nodes]
    columns = np.array(list(map(list(dict.fromkeys(stages)).index, stages)), float)
    ends = np.array([[nodes.index(line.sender), nodes.index(line.receiver)] for line in lines])
    weights = np.sqrt([line.strength for line in lines])
    n_rows = max(min(_LEAST_ROWS, len(nodes)), 2 + max(map(stages.count, stages)))
    rows = _rows(columns, ends, weights, n_rows)
    return dict(zip(nodes, zip(columns.tolist(), rows.tolist(), strict=True), strict=True))


def _draw_line(axes: Any, line: _Line, places: dict[str, tuple[float, float]]) -> None:
    (left, low), (right, high) = places[line.sender], places[line.receiver]
    shares, weight = np.linspace(0, 1, 60), line.strength**0.75
    # One sender's lines to a head's query, key and value must not hide each other.
    high += {"q": 0.16, "v": -0.16}.get(line.letter, 0)
    axes.plot(
        left + (right - left) * shares,
        low + (high - low) * _eased(shares),
        color=_KINDS[line.letter][1],
        linewidth=0.4 + 5 * weight,
        alpha=min(0.9, 0.25 + 1.3 * weight),
        linestyle=(0, (2.5, 1.2)) if line.opposes else "-",
    )


def _draw_node(axes: Any, node: str, place: tuple[float, float]) -> None:
    if node.startswith("a"):
        text, fill = node[1:].replace(".h", "."), "#fff3c4"
    else:
        text, fill = (f"MLP {node[1:]}", "#e4e4e4") if node.startswith("m") else (node, "white")
    box = {"boxstyle": "round,pad=0.3", "facecolor": fill, "edgecolor": "0.25", "linewidth": 0.8}
    axes.text(*place, text, ha="center", va="center", size=9, bbox=box)


def _draw_legend(figure: plots.Figure, n_shown: int, n_edges: int) -> None:
    sample = require("matplotlib.lines", "plot", "a plot").Line2D
    handles = [sample([], [], color=c, linewidth=2.5, label=label) for label, c in _KINDS.values()]
    handles.append(sample([], [], color="0.2", linestyle="--", label="works against the task"))
    shown = f"The strongest paths: {n_shown} of {n_edges:,} edges. " if n_shown < n_edges else ""
    title = f"{shown}9.6 is head 6 of layer 9. A wider line has a larger score."
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, title=title)


def draw_circuit(
    graph: Graph, scores: Doubles, edges: EdgeSet, gap: float, title: str, target: plots.Target
) -> plots.Figure:
    """`gap` is the clean metric less the corrupt one, which says what sign of score helps."""
    if not edges.any():
        raise EmberError("this circuit has no path from the input to the logits to draw")
    shown = _strongest(graph, scores, edges)
    lines = _lines(graph, scores, shown, edges, gap)
    places = _layout(graph, lines)
    (_, bottom), (last, top) = (f(list(places.values()), axis=0) for f in (np.min, np.max))
    size = max(8.0, (last + 1) * _COLUMN_INCHES), (top - bottom + 1) * _ROW_INCHES + 1.3
    with plots._figure(*size, target) as figure:
        axes = figure.subplots()
        for line in reversed(lines):
            _draw_line(axes, line, places)
        for node, place in places.items():
            _draw_node(axes, node, place)
        axes.set(xlim=(-0.5, last + 0.5), ylim=(bottom - 0.6, top + 0.6))
        axes.set_title(title, size=11)
        axes.set_axis_off()
        _draw_legend(figure, int(shown.sum()), int(edges.sum()))
    return figure
