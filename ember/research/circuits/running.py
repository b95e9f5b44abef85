"""Runs pairs of prompts through the whole model, or through circuits."""

from __future__ import annotations

from functools import partial

import numpy as np

from ember.formats.json_files import Json
from ember.research.circuits.graph import EdgeList, Graph
from ember.research.circuits.pairs import Group, Pair, items_of
from ember.research.circuits.patching import OnlyEdges
from ember.research.circuits.pieces import Pieces
from ember.research.runner.declaration import job
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage


def _values(graph: Graph, circuits: list[EdgeList], work: Work) -> list[Json]:
    group = Group(work.model, work.data, (), graph.sites if circuits else ())
    pieces = Pieces(work.model)
    values = np.empty((len(work.items), len(circuits)))
    known: dict[bytes, int] = {}  # With none of the edges or all, every control is one circuit.
    for column, listed in enumerate(circuits):
        if (first := known.setdefault(listed.tobytes(), column)) < column:
            values[:, column] = values[:, first]
        else:
            edges = np.zeros_like(graph.all_edges)
            edges.flat[listed] = True
            values[:, column] = group.corrupt_values_under(OnlyEdges(graph, pieces, group, edges))
        work.advance(len(work.items))
    each = zip(group.clean_values, group.corrupt_values, values, strict=True)
    return [{"clean": good, "corrupt": bad, "values": own} for good, bad, own in each]


@job()
def run_circuits(run: Runner, graph: Graph, pairs: list[Pair], circuits: list[EdgeList]) -> Arrays:
    """Each pair's `clean` and `corrupt` metric, and its `values` in the circuits."""
    run.recorded |= {"clean": [x.clean for x in pairs], "corrupt": [x.corrupt for x in pairs]}
    run.used(graph=None, circuits=circuits, pairs=None)
    run.record_metric("", [pair.measure for pair in pairs])
    items = items_of(run.model, pairs, max(1, len(circuits)))
    stage = Stage(partial(_values, graph, circuits), "running circuits", "run", sharing=False)
    return run.stacked(stage, items, {"clean": [], "corrupt": [], "values": [len(circuits)]})
