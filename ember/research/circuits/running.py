"""Runs pairs of prompts through the whole model, or through circuits."""

from __future__ import annotations

from collections import Counter
from functools import partial

import numpy as np

from ember.backends.meanwhile import meanwhile
from ember.plan.values import Doubles
from ember.research.circuits.graph import EdgeList, Graph
from ember.research.circuits.pairs import Group, Pair, items_of
from ember.research.circuits.patching import OnlyEdges, ends_of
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
    # With none of the edges or all, every control is one circuit.
    known: dict[bytes, int] = {}
    firsts = [known.setdefault(edges.tobytes(), column) for column, edges in enumerate(circuits)]
    distinct, n_alike = list(known.values()), Counter(firsts)
    pieces, ends = Pieces(work.model), ends_of(graph, circuits)
    values = np.empty((len(work.items), len(circuits)))
    with meanwhile(pieces.preparing(graph, ends) if circuits else iter(())):
        group = Group(work.model, work.data, (), graph.sites if circuits else ())
        most = group.most_copies(len(distinct))
        for columns in (distinct[first : first + most] for first in range(0, len(distinct), most)):
            experiment = OnlyEdges(graph, pieces, group, [circuits[x] for x in columns], ends)
            values[:, columns] = group.corrupt_values_under(experiment, len(columns)).T
            work.advance(len(work.items) * sum(n_alike[x] for x in columns))
    return list(zip(group.clean_values, group.corrupt_values, values[:, firsts], strict=True))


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
