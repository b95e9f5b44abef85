"""Runs pairs of prompts through the whole model, or through circuits."""

from __future__ import annotations

from functools import partial

import numpy as np

from ember.plan.values import Doubles
from ember.research.circuits.graph import EdgeList, Graph
from ember.research.circuits.pairs import Group, Pair, items_of
from ember.research.circuits.patching import OnlyEdges
from ember.research.circuits.pieces import Pieces
from ember.research.runner.declaration import job
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage

# A checkpoint keeps whole batches, and the few pairs of a validation may all fit one. So with a
# checkpoint, an item is one pair in this many circuits. Running the pair for each costs a tenth.
_ITEM_CIRCUITS = 32


def _values(graph: Graph, every: list[EdgeList], work: Work) -> list[tuple[float, float, Doubles]]:
    """Each pair's clean and corrupt metric, and its metric in the items' own circuits."""
    circuits = every[work.items[0].kind]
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
    return list(zip(group.clean_values, group.corrupt_values, values, strict=True))


@job()
def run_circuits(run: Runner, graph: Graph, pairs: list[Pair], circuits: list[EdgeList]) -> Arrays:
    """Each pair's `clean` and `corrupt` metric, and its `values` in the circuits."""
    run.recorded |= {"clean": [x.clean for x in pairs], "corrupt": [x.corrupt for x in pairs]}
    run.used(graph=None, circuits=circuits, pairs=None)
    run.record_metric("", [pair.measure for pair in pairs])
    n_circuits = max(1, len(circuits))
    size = _ITEM_CIRCUITS if run.checkpoint else n_circuits
    items = [
        item._replace(kind=some)
        for some in (slice(first, first + size) for first in range(0, n_circuits, size))
        for item in items_of(run.model, pairs, max(1, len(circuits[some])))
    ]
    shapes = {"clean": [], "corrupt": [], "values": [len(circuits)]}
    found = {name: run.full((len(pairs), *shape), 0.0) for name, shape in shapes.items()}
    stage = Stage(partial(_values, graph, circuits), "running circuits", "run", sharing=False)
    for item, (good, bad, values) in run.each(stage, items, found):
        found["clean"][item.number], found["corrupt"][item.number] = good, bad
        found["values"][item.number, item.kind] = values
    return found
