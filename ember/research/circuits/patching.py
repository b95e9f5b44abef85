"""Runs a circuit: the edges in it carry what their senders write, and the others corrupt values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ember import Event, Experiment, ModelInfo
from ember.api.access import team_of
from ember.copies import add_arrays, copy_arrays
from ember.plan.values import Floats
from ember.research.circuits.graph import EdgeList, Graph
from ember.research.circuits.pairs import EMBEDDING, Group
from ember.research.circuits.pieces import Pieces, normed


def ends_of(graph: Graph, circuits: Iterable[EdgeList]) -> set[str]:
    """The end sites of the receivers that have an edge, and share their start with others."""
    has_edge = np.zeros(len(graph.receivers), bool)
    for edges in circuits:
        has_edge[edges // len(graph.senders)] = True
    receivers = (graph.receivers[number] for number in np.flatnonzero(has_edge).tolist())
    return {each.end for each in receivers if len(graph.readers.get(each.start, ())) > 1}


class _Edges:
    """One circuit, by its receivers."""

    def __init__(self, graph: Graph, edges: EdgeList) -> None:
        receivers, senders = np.divmod(np.sort(edges), len(graph.senders))
        numbers, firsts = (each.tolist() for each in np.unique(receivers, return_index=True))
        bounds = map(slice, firsts, [*firsts[1:], None])
        self.senders = dict(zip(numbers, map(senders.__getitem__, bounds), strict=False))
        self.is_read: list[bool] = (np.bincount(senders, minlength=len(graph.senders)) > 0).tolist()
        #: The receivers that have an edge, by their end site.
        self.by_end = defaultdict[str, list[int]](list)
        for number in numbers:
            self.by_end[graph.receivers[number].end].append(number)

    def into(self, receiver: int) -> list[int]:
        return self.senders[receiver].tolist() if receiver in self.senders else []


class _Part(NamedTuple):
    """The rows `at` of a pass, which are the group's live `rows` in one circuit."""

    edges: _Edges
    at: slice
    rows: slice
    #: Each sender's change.
    changes: dict[int, Floats]
    #: By layer, the sum of the corrupt heads before and after a norm.
    sums: dict[int, tuple[Floats, Floats]]

    @property
    def n_rows(self) -> int:
        return int(self.at.stop - self.at.start)


class OnlyEdges(Experiment):
    """The experiment that runs circuits, each on a copy of a group's live corrupt rows.

    Each receiver reads the corrupt run's stream, plus, for each of its edges in the circuit, the
    sender's change: what that writes in this run, less what it wrote in the corrupt one. The
    input's change is to the clean embedding. Where a layer's heads pass through one norm, an edge
    carries what the head writes before it, and each receiver applies the norm to its own sum.

    `ends` must include the circuits' `ends_of`. Runs with the same `ends` share a compiled plan.
    """

    name = "circuit"

    def __init__(
        self,
        graph: Graph,
        pieces: Pieces,
        group: Group,
        circuits: Sequence[EdgeList],
        ends: set[str],
    ) -> None:
        self._graph, self._pieces, self._group, self._ends = graph, pieces, group, ends
        self._circuits = [_Edges(graph, edges) for edges in circuits]
        self._team, self._present = team_of(group.model), list[_Part]()

    def sites(self, model: ModelInfo) -> list[str]:
        return [*self._graph.sites, *self._ends]

    def on_site(self, event: Event, values: Floats) -> None:
        site, layer, graph = event.site, event.site.layer or 0, self._graph
        corrupt, sink = self._group.corrupt, len(graph.receivers) - 1
        if site == EMBEDDING:
            clean = self._group.clean[site]
            self._present = [
                _Part(self._circuits[copy], at, rows, {0: clean[rows] - values[at]}, {})
                for copy, at, rows in self._group.copies_in(event)
            ]
        if site == graph.receivers[sink].start and graph.ends_at_heads:
            for part in self._present:
                is_cut = np.ones(values.shape[1], bool)
                is_cut[np.array(part.edges.into(sink), np.intp) - graph.first_head(layer)] = False
                values[part.at, is_cut] = corrupt[site][part.rows, is_cut]
        elif site == graph.receivers[sink].start:
            self._write_stream(sink, values)
        elif site.stage == "before_layer":  # Heads with no edge get corrupt inputs.
            copy_arrays([(values[x.at], corrupt[site][x.rows]) for x in self._present], self._team)
        elif site.stage == "heads":
            self._note_heads(layer, values, corrupt[site])
        elif site.stage == "after_mlp":
            for part in self._present:
                if part.edges.is_read[mlp := graph.mlp(layer)]:
                    part.changes[mlp] = values[part.at] - corrupt[site][part.rows]
        elif site in self._ends:
            self._write_inputs(event, values)
        else:  # The stream that only an MLP reads.
            [number] = graph.readers[site]
            self._write_stream(number, values)

    def _note_heads(self, layer: int, values: Floats, corrupt: Floats) -> None:
        first, width, wanted = self._graph.first_head(layer), self._graph.info.hidden_size, []
        for part in self._present:
            if not any(is_read := part.edges.is_read[first : self._graph.mlp(layer)]):
                continue
            heads = [head for head, is_so in enumerate(is_read) if is_so]
            written = np.empty((len(heads), part.n_rows, width), np.float32)
            change = values[part.at] - corrupt[part.rows]
            for head, out in zip(heads, written, strict=True):
                part.changes[first + head] = out
                wanted.append((head, change[:, head], out))
            if self._pieces.norms:
                total = self._pieces.summed(layer, corrupt[part.rows]).copy()
                part.sums[layer] = total, normed(self._pieces.norms[layer], total)
        self._pieces.write_alone(layer, wanted)

    def _write_stream(self, receiver: int, values: Floats) -> None:
        add_arrays(
            [(values[x.at], list(self._terms(x, receiver))) for x in self._present], self._team
        )

    def _write_inputs(self, event: Event, values: Floats) -> None:
        """Give each receiver that ends at this site, and has an edge, its own value."""
        receivers = self._graph.receivers
        each = [(n, part) for part in self._present for n in part.edges.by_end.get(event.site, ())]
        each.sort(key=lambda both: both[0])
        for some in self._pieces.together(each, max(part.n_rows for part in self._present)):
            sums = [list(self._terms(part, number)) for number, part in some]
            positions = [event.positions[part.at] for _, part in some]
            read = self._pieces.read([receivers[number] for number, _ in some], sums, positions)
            for (number, part), value in zip(some, read, strict=True):
                head = receivers[number].head
                values[part.at, slice(None) if head is None else head] = value

    def _terms(self, part: _Part, receiver: int) -> Iterator[Floats]:
        """The arrays whose sum, in this order, is the stream that a receiver reads."""
        yield self._group.corrupt[self._graph.receivers[receiver].start][part.rows]
        if not (norms := self._pieces.norms):
            yield from map(part.changes.__getitem__, part.edges.into(receiver))
            return
        for layer, senders in groupby(part.edges.into(receiver), self._graph.layer_of_head):
            changes = map(part.changes.__getitem__, senders)
            if layer is None:
                yield from changes
            else:
                before, after = part.sums[layer]
                yield normed(norms[layer], sum(changes, before)) - after
