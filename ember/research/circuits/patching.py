"""Runs a circuit: the edges in it carry what their senders write, and the others corrupt values."""

import numpy as np
from numpy.typing import NDArray

from ember import Event, Experiment, ModelInfo
from ember.research.arrays import Floats
from ember.research.circuits.graph import EdgeSet, Graph
from ember.research.circuits.pairs import EMBEDDING, Baselines
from ember.research.circuits.parts import Parts

Indices = NDArray[np.intp]


class OnlyEdges(Experiment):
    """For a run of a group's corrupt prompts.

    Each receiver reads the corrupt run's stream, plus, for each of its edges in the circuit, the
    sender's change: what that writes in this run, less what it wrote in the corrupt one. The
    input's change is to the clean embedding.
    """

    name = "circuit"

    def __init__(self, graph: Graph, parts: Parts, runs: Baselines, edges: EdgeSet) -> None:
        self._graph, self._parts, self._runs, self._edges = graph, parts, runs, edges
        self._is_read = edges.any(axis=0)
        #: By sender, [live rows, hidden].
        self._changes = {0: runs.clean[EMBEDDING] - runs.corrupt[EMBEDDING]}
        #: By query, key or value site, the receivers that have an edge.
        self._head_inputs: dict[str, list[int]] = {}
        for number in np.flatnonzero(edges.any(axis=1)).tolist():
            if graph.receivers[number].head is not None:
                self._head_inputs.setdefault(graph.receivers[number].end, []).append(number)

    def sites(self, model: ModelInfo) -> list[str]:
        return [*self._graph.readers, *self._head_inputs, "*:heads", "*:after_mlp"]

    def on_site(self, event: Event, values: Floats) -> None:
        past_start = event.positions - self._runs.starts[event.sequences]
        here = np.flatnonzero(past_start >= 0)
        if not len(here):
            return
        site, layer = event.site, event.site.layer or 0
        rows = (self._runs.offsets[event.sequences] + past_start)[here]
        if site.stage == "before_layer":  # So that heads with no edge get corrupt inputs.
            values[here] = self._runs.corrupt[site][rows]
        elif site.stage == "heads":
            self._note_heads(layer, values[here] - self._runs.corrupt[site][rows], rows)
        elif site.stage == "after_mlp":
            self._note(self._graph.mlp(layer), values[here] - self._runs.corrupt[site][rows], rows)
        elif site in self._head_inputs:
            for number in self._head_inputs[site]:
                receiver = self._graph.receivers[number]
                stream, positions = self._stream(number, rows), event.positions[here]
                values[here, receiver.head] = self._parts.branch(receiver)(stream, positions)
        else:  # An MLP's input, or that of the logits.
            [number] = self._graph.readers[site]
            values[here] = self._stream(number, rows)

    def _note_heads(self, layer: int, change: Floats, rows: Indices) -> None:
        first = self._graph.first_head(layer)
        if heads := np.flatnonzero(self._is_read[first : self._graph.mlp(layer)]).tolist():
            for head, written in zip(heads, self._parts.written(layer, change, heads), strict=True):
                self._note(first + head, written, rows)

    def _note(self, sender: int, change: Floats, rows: Indices) -> None:
        if self._is_read[sender]:
            if sender not in self._changes:
                self._changes[sender] = np.zeros_like(self._changes[0])
            self._changes[sender][rows] = change

    def _stream(self, receiver: int, rows: Indices) -> Floats:
        # A pass has a run of rows. Adding all of that is faster than picking rows for each edge.
        span = slice(rows.min(), rows.max() + 1)
        stream = self._runs.corrupt[self._graph.receivers[receiver].start][span].copy()
        for sender in np.flatnonzero(self._edges[receiver]).tolist():
            stream += self._changes[sender][span]
        return stream[rows - span.start]
