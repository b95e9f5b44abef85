"""Has the runner compute a graph's rows, here or on workers, and hands them to the pruning."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from ember import Model
from ember.plan.values import Floats
from ember.research.graphs import pruning
from ember.research.graphs.features import Features
from ember.research.graphs.logits import LogitNodes
from ember.research.graphs.neurons import Neurons
from ember.research.graphs.nodes import Mask, Nodes
from ember.research.graphs.wiring import Wiring
from ember.research.runner.items import Item, Work
from ember.research.runner.runner import Runner, Stage

# These targets' rows are summed together, so another number gives other bits.
_TARGETS_AT_ONCE = 32
_BATCH_ROWS = 4096
_IDLE_SECONDS = 120.0
_LOCK, _WIRINGS = threading.Lock(), dict[str, tuple[Wiring, threading.Timer]]()


def kind_of(model: Model) -> type[Neurons | Features]:
    return Features if model.saes else Neurons


@dataclass
class Tracer:
    """Computes the rows of a batch's targets. A worker makes its own wiring, once for a job."""

    tokens: list[int]
    skip: int
    nodes: Nodes
    directions: Floats
    wiring: Wiring | None
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, work: Work) -> list[Floats]:
        wiring = self.wiring or self._on_a_worker(work.model)
        rows = wiring.edges(np.concatenate(work.data).tolist())
        return np.split(rows, np.cumsum(list(map(len, work.data)))[:-1])

    def _on_a_worker(self, model: Model) -> Wiring:
        """This job's wiring. A worker is not told when a job ends, so it frees one that is idle."""
        with _LOCK:
            if self.key in _WIRINGS:
                wiring, timer = _WIRINGS[self.key]
                timer.cancel()
            else:
                units = kind_of(model)(model, self.tokens, self.skip)
                wiring = units.wiring(self.nodes, self.directions)
            timer = threading.Timer(_IDLE_SECONDS, _forget, [self.key])
            _WIRINGS[self.key], timer.daemon = (wiring, timer), True
            timer.start()
        return wiring


def _forget(key: str) -> None:
    with _LOCK:
        _WIRINGS.pop(key, None)


def _rows(
    run: Runner, tracer: Tracer, wanted: Mask, what: str, state: pruning.State
) -> Iterator[tuple[NDArray[np.intp], Floats]]:
    """Some targets and their rows at a time, from the top layer down."""
    nodes, items = tracer.nodes, []
    targets = np.flatnonzero(wanted & nodes.are_targets)[::-1]
    for layer, alike in groupby(targets, nodes.layers.__getitem__):
        every = np.fromiter(alike, np.intp)
        for own in np.split(every, range(_TARGETS_AT_ONCE, len(every), _TARGETS_AT_ONCE)):
            tokens = [token for at in nodes.positions[own] for token in tracer.tokens[: at + 1]]
            n_bytes = 8 * len(own) * len(nodes) * run.model.info.n_layers
            items.append(Item(0, tokens, n_bytes, own, layer, len(own)))
    stage = Stage(tracer, what, "node", _BATCH_ROWS, sharing=False)
    return ((item.data, value) for item, value in run.each(stage, items, state))


def traced(
    run: Runner, tracer: Tracer, logits: LogitNodes, node_threshold: float, max_edges: int
) -> tuple[pruning.State, Mask, pruning.EdgePool]:
    """The nodes' flows, which of them are kept, and the best edges among those."""
    nodes, kept = tracer.nodes, np.ones(len(tracer.nodes), bool)
    flows = pruning.new_flows(nodes, logits.probabilities, logits.shares)
    if is_pruned := node_threshold < 1:  # Otherwise one pass does for the nodes and the edges.
        for targets, edges in _rows(run, tracer, kept, "weighing nodes", flows):
            pruning.pass_down(flows, nodes, targets, edges)
        kept = pruning.kept_nodes(nodes, flows["reach"], node_threshold)
    pool = pruning.EdgePool(nodes, kept, flows["reach"], max_edges, _TARGETS_AT_ONCE)
    state = {"flows": flows, "pool": pool.state}
    for targets, edges in _rows(run, tracer, kept, "weighing edges", state):
        pool.add(targets, edges)
        if not is_pruned:
            pruning.pass_down(flows, nodes, targets, edges)
    return flows, kept, pool
