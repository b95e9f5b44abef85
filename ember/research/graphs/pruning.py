"""Influence and pruning, from a few rows of edges at a time.

Edges only rise through the layers. So when the rows come from the top layer down, a target's
influence is complete before its row is needed, and the row can then be dropped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.plan.values import Doubles, Floats, Indices
from ember.research.graphs.nodes import EMBEDDING, ERROR, EXPERT, LOGIT, Mask, Nodes

Numbers = NDArray[np.intp]
#: Arrays by name, so that a checkpoint can hold them.
State = dict[str, Any]


class Edges(NamedTuple):
    sources: Indices
    targets: Indices
    weights: Floats

    def only(self, chosen: Any) -> Edges:
        return Edges(*(each[chosen] for each in self))


_COLUMNS = "sources", "targets", "weights"


def _over(numerators: Doubles, denominators: Doubles) -> Doubles:
    """Divide, but give 0 where the denominator is 0, as for a target that has no edge."""
    out = np.zeros(np.broadcast_shapes(numerators.shape, denominators.shape))
    return np.divide(numerators, denominators, out=out, where=denominators != 0)


def _weighted(factors: Doubles, rows: Floats) -> Doubles:
    """The rows' weighted sum. They are added in their order, which BLAS would not promise."""
    total: Doubles = (factors[:, None] * rows).sum(axis=0)
    return total


def new_flows(nodes: Nodes, probabilities: Doubles, shares: Doubles) -> State:
    """The flows before any edge is seen. For each node they have:

    - `reach`: its influence, or a logit's probability.
    - `effects`: what it adds, along all paths, to the logits' mean, weighted by `shares`.
    - `sizes` and `sums`: the sum of the edges into it, without and with their signs.
    """
    flows = {name: np.zeros(len(nodes)) for name in ("reach", "effects", "sizes", "sums")}
    are_logits = nodes.kinds == LOGIT
    flows["reach"][are_logits], flows["effects"][are_logits] = probabilities, shares
    return flows


def pass_down(flows: State, nodes: Nodes, targets: Numbers, rows: Floats) -> None:
    """Hand the targets' influence and effect on to their sources."""
    sizes, sources = np.abs(rows), slice(rows.shape[1])
    totals = sizes.sum(axis=1, dtype=np.float64)
    if not np.isfinite(totals).all():
        name = nodes[targets[~np.isfinite(totals)]].names()[0]
        raise EmberError(f"the edges into {name} are not finite")
    flows["sizes"][targets], flows["sums"][targets] = totals, rows.sum(axis=1, dtype=np.float64)
    flows["reach"][sources] += _weighted(_over(flows["reach"][targets], totals), sizes)
    slopes = flows["effects"][targets]
    if nodes.kinds[targets[0]] != LOGIT:
        slopes = _over(slopes, nodes.values[targets])
    flows["effects"][sources] += _weighted(slopes, rows)


def _least_kept(scores: Doubles, total: float, share: float) -> float:
    """The least of the largest scores that together are this share of the total."""
    falling = -np.sort(-scores)
    at = len(falling) if share == 1 else np.searchsorted(np.cumsum(falling), share * total)
    return float(falling[at]) if at < len(falling) else 0.0


def kept_nodes(nodes: Nodes, reach: Doubles, share: float) -> Mask:
    influence = reach[nodes.kinds != LOGIT]
    is_strong = reach >= _least_kept(influence, influence.sum(), share)
    return is_strong | np.isin(nodes.kinds, (EMBEDDING, LOGIT))


class EdgePool:
    """The `limit` best edges among the kept nodes, out of rows that come from the top layer down.

    An edge's score is its share of its target's row, times that target's influence or probability,
    both in the graph of the kept nodes.
    """

    def __init__(
        self, nodes: Nodes, kept: Mask, reach: Doubles, limit: int, most_rows: int
    ) -> None:
        self._kept, self._limit = np.flatnonzero(kept), limit
        n_kept = len(self._kept)
        room = min(2 * limit + most_rows * n_kept, n_kept * n_kept // 2)
        self.state: State = {"count": 0, "floor": 0.0, "total": 0.0, "scores": np.zeros(room)}
        self.state["reach"] = np.where(nodes.kinds == LOGIT, reach, 0)
        types = np.int32, np.int32, np.float32
        self.state |= {x: np.zeros(room, own) for x, own in zip(_COLUMNS, types, strict=True)}

    def add(self, targets: Numbers, rows: Floats) -> None:
        state, sources = self.state, self._kept[self._kept < rows.shape[1]]
        sizes = np.abs(rows := rows[:, sources])
        factors = _over(state["reach"][targets], sizes.sum(axis=1, dtype=np.float64))
        scores = factors[:, None] * sizes
        state["reach"][sources] += (gained := scores.sum(axis=0))
        state["total"] += float(gained.sum())
        down, across = at = np.nonzero(scores > state["floor"])
        new = {"sources": sources[across], "targets": targets[down], "weights": rows[at]}
        for name, values in (new | {"scores": scores[at]}).items():
            state[name][state["count"] : state["count"] + len(down)] = values
        state["count"] += len(down)
        if state["count"] > 2 * self._limit:
            self._sort()
            state["floor"] = float(state["scores"][self._limit - 1])

    def _sort(self) -> None:
        """Keep only the best `limit`, from the best down. Of equal ones, the earlier is first."""
        state = self.state
        best = np.argsort(-state["scores"][: state["count"]], kind="stable")[: self._limit]
        for name in (*_COLUMNS, "scores"):
            state[name][: len(best)] = state[name][best]
        state["count"] = len(best)

    def best(self, share: float) -> Edges:
        """The edges that make up this share of all the scores, from the best down."""
        self._sort()
        scores = self.state["scores"][: self.state["count"]]
        count = np.count_nonzero(scores >= _least_kept(scores, self.state["total"], share))
        return Edges(*(self.state[name][:count] for name in _COLUMNS))


def connected(nodes: Nodes, kept: Mask, edges: Edges) -> tuple[Mask, Edges]:
    """Drop the units and errors that have no edge out, and the targets that have none in."""
    are_targets, always = nodes.are_targets, np.isin(nodes.kinds, (EMBEDDING, LOGIT))
    while True:
        sends, receives = (np.bincount(ends, minlength=len(nodes)) > 0 for ends in edges[:2])
        kept = always | (kept & sends & (receives | ~are_targets))
        stays = kept[edges.sources] & kept[edges.targets]
        edges = edges.only(stays)
        if stays.all():
            return kept, edges


def scores_of(nodes: Nodes, reach: Doubles, left_out: float = 0.0) -> tuple[float, float]:
    """Completeness and replacement. `left_out` is influence that no edge of the graph hands on."""
    lost = left_out + float(reach[np.isin(nodes.kinds, (ERROR, EXPERT))].sum())
    embedded = float(reach[nodes.kinds == EMBEDDING].sum())
    completeness = 1 - lost / (left_out + float(reach.sum()))
    return completeness, embedded / (embedded + lost) if embedded else 0.0


def pruned_scores(nodes: Nodes, flows: State, edges: Edges) -> tuple[float, float]:
    """`scores_of` the graph that has only these edges. What the others carried is error."""
    reach, n_nodes = np.where(nodes.kinds == LOGIT, flows["reach"], 0), len(nodes)
    shares = np.abs(edges.weights) / flows["sizes"][edges.targets]
    layers = nodes.layers[edges.targets]
    for layer in np.unique(nodes.layers)[::-1]:
        own = np.flatnonzero(layers == layer)
        reach += np.bincount(edges.sources[own], reach[edges.targets[own]] * shares[own], n_nodes)
    missing = np.where(flows["sizes"] > 0, 1 - np.bincount(edges.targets, shares, n_nodes), 0)
    return scores_of(nodes, reach, float((reach * missing.clip(0)).sum()))
