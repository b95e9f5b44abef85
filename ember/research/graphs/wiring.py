"""An edge: a source's vector, dotted with its target's gradient where that vector is written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember import Model, Site
from ember.api.access import parts_of
from ember.api.held import HeldPass
from ember.formats.sae.sae import SAE
from ember.plan.ops.along import Vectors
from ember.plan.values import Floats
from ember.research.graphs.nodes import EMBEDDING, END, ERROR, LOGIT, START, Nodes, site_of

_HOLD: Final = ("norms", "patterns", "mlps")


class Writes(NamedTuple):
    """Some nodes, by their numbers, and the vector that each adds to a site at its own position."""

    site: Site
    nodes: NDArray[np.intp]
    vectors: Floats


class _Reading(NamedTuple):
    """The vectors at a site. Each one's product is at a position and a slot, and is a node's."""

    vectors: Vectors
    nodes: NDArray[np.intp]
    positions: NDArray[np.int32]
    slots: NDArray[np.intp]


def _around_own_inputs(model: Model) -> dict[int, list[Site]]:
    """The layers to which Gemma 4 adds a vector after the MLP, and the sites that show it."""
    layers = (n for n in range(model.info.n_layers) if f"blk.{n}.inp_gate.weight" in model.weights)
    stages = "mid_layer", "after_mlp", "after_layer"
    return {layer: [Site(f"{layer}:{stage}") for stage in stages] for layer in layers}


def _own_inputs(model: Model, held: HeldPass, nodes: Nodes) -> Iterator[Writes]:
    """Gemma 4's per-layer vectors. They have no units, so each is a part of its layer's error."""
    for layer, sites in _around_own_inputs(model).items():
        (before, computed, after), errors = map(held.__getitem__, sites), nodes.where(ERROR, layer)
        scale = model.weights.get(f"blk.{layer}.layer_output_scale.weight", np.float32(1))
        yield Writes(
            sites[-1], errors, (after - scale * (before + computed))[nodes.positions[errors]]
        )


def held_pass(
    model: Model, tokens: list[int], sites: Iterable[Site], coders: Sequence[SAE] = ()
) -> HeldPass:
    """The pass for a `Wiring`, whose units and writes are at `sites`."""
    every = [START, END, *sites, *chain.from_iterable(_around_own_inputs(model).values())]
    return HeldPass(parts_of(model.unspliced()).backend, tokens, every, coders)


class Wiring:
    """The edges into any of a graph's nodes.

    Args:
        model: The model that `held` is of.
        held: From `held_pass`.
        nodes: In order.
        writes: Those of the units and the errors, at most one for each site.
        columns: Where each unit is in a row of its site.
        logits: Each logit's direction at `before_logits`.
    """

    def __init__(
        self,
        model: Model,
        held: HeldPass,
        nodes: Nodes,
        writes: Iterable[Writes],
        columns: NDArray[np.int32],
        logits: Floats,
    ) -> None:
        self._held, self._nodes, self._columns, self._logits = held, nodes, columns, logits
        embeddings = Writes(START, nodes.where(EMBEDDING, -1), held[START])
        every = chain([embeddings], writes, _own_inputs(model, held, nodes))
        self._readings = {each.site: self._reading(each) for each in every if len(each.nodes)}

    def _reading(self, writes: Writes) -> _Reading:
        positions = self._nodes.positions[writes.nodes]
        order = np.argsort(positions, kind="stable")
        starts = np.searchsorted(positions[order], range(self._nodes.positions.max() + 2))
        vectors = Vectors(writes.vectors[order], starts.astype(np.int32))
        slots = np.arange(len(order)) - starts[positions[order]]
        return _Reading(vectors, writes.nodes[order], positions[order], slots)

    def edges(self, targets: Sequence[int]) -> Floats:
        """The edges into targets of one layer, [targets, the nodes of all earlier layers]."""
        nodes, first = self._nodes, targets[0]
        kind, layer = int(nodes.kinds[first]), int(nodes.layers[first])
        site, positions = site_of(kind, layer), nodes.positions[targets].tolist()
        if kind == LOGIT:
            seeds = self._logits[np.subtract(targets, len(nodes))]
        else:
            seeds = np.zeros((len(targets), self._held.width(site)), np.float32)
            seeds[range(len(targets)), self._columns[targets]] = 1
        below = {
            x: own for x, own in self._readings.items() if x == START or (x.layer or 0) < layer
        }
        at = {x: own.vectors for x, own in below.items()}
        found = self._held.gradients(site, seeds, positions, at, _HOLD)
        edges = np.zeros((np.searchsorted(nodes.layers, layer), len(targets)), np.float32)
        for x, own in below.items():
            seen = slice(np.searchsorted(own.positions, max(positions), "right"))
            edges[own.nodes[seen]] += found[x][:, own.positions[seen], own.slots[seen]].T
        return np.ascontiguousarray(edges.T)
