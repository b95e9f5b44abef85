"""Runs a circuit: the edges in it carry what their senders write, and the others corrupt values."""

from itertools import groupby

import numpy as np

from ember import Event, Experiment, ModelInfo
from ember.plan.values import Floats
from ember.research.circuits.graph import EdgeSet, Graph
from ember.research.circuits.pairs import EMBEDDING, Group
from ember.research.circuits.pieces import Pieces, normed


class OnlyEdges(Experiment):
    """The experiment that runs a circuit, on the live rows of a group's corrupt prompts.

    Each receiver reads the corrupt run's stream, plus, for each of its edges in the circuit, the
    sender's change: what that writes in this run, less what it wrote in the corrupt one. The
    input's change is to the clean embedding. Where a layer's heads pass through one norm, an edge
    carries what the head writes before it, and each receiver applies the norm to its own sum.
    """

    name = "circuit"

    def __init__(self, graph: Graph, pieces: Pieces, group: Group, edges: EdgeSet) -> None:
        self._graph, self._ends, self._group, self._edges = graph, pieces, group, edges
        self._is_read = np.asarray(edges.any(axis=0))
        #: Each sender's change, for the rows of the current pass.
        self._changes: dict[int, Floats] = {}
        #: By layer, the sum of the corrupt heads before and after a norm.
        self._sums: dict[int, tuple[Floats, Floats]] = {}
        #: Maps an end site to its receivers. Lists only those with a kept edge whose start site
        #: has several readers.
        self._by_end: dict[str, list[int]] = {}
        for number in np.flatnonzero(edges.any(axis=1)).tolist():
            if len(graph.readers.get(graph.receivers[number].start, ())) > 1:
                self._by_end.setdefault(graph.receivers[number].end, []).append(number)

    def sites(self, model: ModelInfo) -> list[str]:
        return [*self._graph.sites, *self._by_end]

    def on_site(self, event: Event, values: Floats) -> None:
        site, layer = event.site, event.site.layer or 0
        rows, corrupt = self._group.rows_of(event), self._group.corrupt
        if site == EMBEDDING:
            self._changes = {0: self._group.clean[site][rows] - values}
        if site == self._graph.receivers[-1].start:
            if self._graph.ends_at_heads:
                is_cut = ~self._edges[-1, self._graph.first_head(layer) :]
                values[:, is_cut] = corrupt[site][rows, is_cut]
            else:
                values[:] = self._stream(-1, rows)
        elif site.stage == "before_layer":  # Heads with no edge get corrupt inputs.
            values[:] = corrupt[site][rows]
        elif site.stage == "heads":
            self._note_heads(layer, values, corrupt[site][rows])
        elif site.stage == "after_mlp":
            self._changes[self._graph.mlp(layer)] = values - corrupt[site][rows]
        elif site in self._by_end:
            for number in self._by_end[site]:
                receiver, stream = self._graph.receivers[number], self._stream(number, rows)
                own = slice(None) if receiver.head is None else receiver.head
                values[:, own] = self._ends.read(receiver, stream, event.positions)
        else:  # The stream that only an MLP reads.
            [number] = self._graph.readers[site]
            values[:] = self._stream(number, rows)

    def _note_heads(self, layer: int, values: Floats, corrupt: Floats) -> None:
        first = self._graph.first_head(layer)
        if heads := np.flatnonzero(self._is_read[first : self._graph.mlp(layer)]).tolist():
            written, bias = self._ends.written(layer, values - corrupt, heads)
            self._changes.update(zip((first + head for head in heads), written - bias, strict=True))
            if self._ends.norms:
                total = self._ends.summed(layer, corrupt).copy()
                self._sums[layer] = total, normed(self._ends.norms[layer], total)

    def _stream(self, receiver: int, rows: slice) -> Floats:
        stream = self._group.corrupt[self._graph.receivers[receiver].start][rows].copy()
        senders = np.flatnonzero(self._edges[receiver]).tolist()
        norm_of = self._graph.layer_of_head if self._ends.norms else lambda _: None
        for layer, own in groupby(senders, norm_of):
            total = stream if layer is None else self._sums[layer][0].copy()
            for sender in own:
                total += self._changes[sender]
            if layer is not None:
                stream += normed(self._ends.norms[layer], total) - self._sums[layer][1]
        return stream
