"""Lays a circuit out from left to right: its nodes in the model's order, its strongest edges."""

from typing import Any

import numpy as np

from ember.display.network import Edge, Network, Node, eased
from ember.plan.values import Doubles
from ember.research.circuits.graph import EdgeSet, Graph

_LEAST_ROWS = 13
_ROUNDS = 4
_MOST_PLACING_LINES = 1000  # Weaker lines have no say in where a node goes.


def _strongest(graph: Graph, scores: Doubles, edges: EdgeSet, count: int) -> EdgeSet:
    """The `count` largest edges, and the largest others that join them to both ends."""
    sizes = np.where(edges, np.abs(scores), -1)
    shown = np.zeros_like(edges)
    shown.flat[np.argsort(-sizes, axis=None, kind="stable")[:count]] = True
    shown &= edges

    def add_largest(receivers: list[int], senders: list[int]) -> None:
        """Show the largest edge between these nodes, unless one is already shown."""
        block = np.ix_(receivers, senders)
        if not shown[block].any():
            row, column = divmod(int(sizes[block].argmax()), len(senders))
            shown[receivers[row], senders[column]] = True

    all_receivers, all_senders = (list(range(count)) for count in edges.shape)
    for sender in reversed(all_senders[1:]):
        if shown[:, sender].any():
            inputs = [i for i, each in enumerate(graph.receivers) if sender in each.feeds]
            add_largest(inputs, all_senders)
    for number, receiver in enumerate(graph.receivers):
        if receiver.feeds and shown[number].any():
            add_largest(all_receivers, list(receiver.feeds))
    return shown


def _lines(
    graph: Graph, scores: Doubles, edges: EdgeSet, circuit: EdgeSet, gap: float
) -> list[Edge]:
    """The lines, strongest first. A shared key or value has one to each drawn head that uses it."""
    largest = float(np.abs(scores[edges]).max()) or 1.0
    drawn, used = (set(np.flatnonzero(each.any(axis=0)).tolist()) for each in (edges, circuit))
    lines = []
    for number, sender in graph.ranked(scores, edges).tolist():
        receiver, score = graph.receivers[number], float(scores[number, sender])
        heads = [each for each in receiver.feeds if each in drawn]
        heads = heads or [each for each in receiver.feeds if each in used]
        fed = [graph.senders[each] for each in heads]
        style = receiver.letter, abs(score) / largest, score * gap > 0
        start = graph.name(number, sender), score, graph.senders[sender]
        lines += [Edge(*start, node, *style) for node in fed or [graph.end]]
    return lines


def _nearness(distances: Doubles) -> Doubles:
    """How far a line reaches into a node, at so many rows from its middle."""
    return np.maximum(0, 0.9 - np.abs(distances))


def _rows(columns: Doubles, ends: Any, weights: Doubles, n_rows: int) -> Doubles:
    """A row for each node, so that strong lines are short and do not pass behind other nodes.

    `ends` is [lines, 2] of node numbers. Each node in turn moves to its best row.
    """
    starts, stops = ends.T
    shares = (columns - columns[starts, None]) / (columns[stops] - columns[starts])[:, None]
    passes, rise = (shares > 0) & (shares < 1), eased(shares)  # [lines, nodes]

    def best_row(node: int) -> int:
        """The row in which a node costs least. Only the costs that depend on its row count."""
        tried = np.tile(rows, (n_rows, 1))  # [rows, nodes]
        tried[:, node] = range(n_rows)
        own = (starts == node) | (stops == node)
        first = tried[:, starts[own], None]
        climbs = tried[:, stops[own], None] - first  # [rows, own lines, 1]
        behind = _nearness(first + climbs * rise[own] - tried[:, None]) * passes[own]
        costs = (behind.sum(axis=2) + 0.06 * np.abs(climbs[..., 0])) @ weights[own]
        heights = rows[starts] + (rows[stops] - rows[starts]) * rise[:, node]
        costs += _nearness(heights - tried[:, [node]]) @ (weights * passes[:, node])
        neighbours = tried[:, columns == columns[node]]
        return int(np.argmin(costs + 1e6 * ((neighbours == tried[:, [node]]).sum(axis=1) - 1)))

    rows: Doubles = (np.arange(len(columns)) * 5 % n_rows).astype(np.float64)
    rows[[0, -1]] = n_rows // 2
    for _ in range(_ROUNDS):
        for node in range(1, len(rows) - 1):
            rows[node] = best_row(node)
    return rows


def _layout(graph: Graph, lines: list[Edge]) -> dict[str, tuple[float, float]]:
    """Each node's column and row. A layer's heads share a column."""
    used = {"input", *(line.sender for line in lines), *(line.receiver for line in lines)}
    nodes = [*filter(used.__contains__, graph.senders), graph.end]
    stages = [node.partition(".")[0] for node in nodes]
    columns = np.array(list(map(list(dict.fromkeys(stages)).index, stages)), float)
    placing = lines[:_MOST_PLACING_LINES]
    ends = np.array([[nodes.index(line.sender), nodes.index(line.receiver)] for line in placing])
    weights = np.sqrt([line.strength for line in placing])
    n_rows = max(min(_LEAST_ROWS, len(nodes)), 2 + max(map(stages.count, stages)))
    rows = _rows(columns, ends, weights, n_rows)
    return dict(zip(nodes, zip(columns.tolist(), rows.tolist(), strict=True), strict=True))


def _node(name: str, column: float, row: float) -> Node:
    if name.startswith("a"):
        return Node(name[1:].replace(".h", "."), "#fff3c4", column, row)
    if name.startswith("m"):
        return Node(f"MLP {name[1:]}", "#e4e4e4", column, row)
    return Node(name, "white", column, row)


def network_of(
    graph: Graph, scores: Doubles, edges: EdgeSet, gap: float, title: str, n_drawn: int
) -> Network:
    """The circuit's figure. `gap`, the clean metric less the corrupt, says which sign helps."""
    shown = _strongest(graph, scores, edges, n_drawn)
    lines = _lines(graph, scores, shown, edges, gap)
    nodes = {name: _node(name, *place) for name, place in _layout(graph, lines).items()}
    note = "9.6 is head 6 of layer 9. A wider line has a larger score."
    if shown.sum() < edges.sum():
        note = f"The strongest paths: {shown.sum()} of {edges.sum():,} edges. {note}"
    return Network(title, nodes, lines, note, _lines(graph, scores, edges, edges, gap))
