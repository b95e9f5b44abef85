"""A graph's units are the model's own: its neurons, and the experts of a mixture."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ember import Model
from ember.display.tables import largest
from ember.experiments import Scale, Zero
from ember.plan.values import Floats
from ember.research.graphs.nodes import END, ERROR, EXPERT, NEURON, Nodes, site_of
from ember.research.graphs.wiring import Wiring, Writes, held_pass


def removal(nodes: Nodes, number: int) -> Zero:
    site = site_of(nodes.kinds[number], nodes.layers[number])
    return Zero(
        site, neurons=[int(nodes.indices[number])], positions=[int(nodes.positions[number])]
    )


class Neurons:
    """A graph's neurons. A layer's error at a position is what the unchosen units write there."""

    #: Most neurons are active, so a graph chooses among them first, and need not prune them.
    default_limit, default_share = 200, 1.0

    def __init__(self, model: Model, tokens: list[int], skip: int) -> None:
        self._model, self._tokens, self._skip = model, tokens, skip
        layers = range(model.info.n_layers)
        every = {site_of(kind, layer): kind for layer in layers for kind in (NEURON, EXPERT)}
        self._kinds = {site: kind for site, kind in every.items() if site in model.sites}
        self._held = held_pass(model, tokens, self._kinds)

    def chosen(self, direction: Floats, limit: int) -> Nodes:
        """The units with the largest activation times gradient, with only the norms held.

        Holding the patterns too would choose some whose effect attention undoes.
        """
        at, last = dict.fromkeys(self._kinds), [len(self._tokens) - 1]
        gradients = self._held.gradients(END, direction[None], last, at, ["norms"])
        units, scores = [], []
        for site, kind in self._kinds.items():
            values = self._held[site]
            products = values * gradients.pop(site)[0]
            products[: self._skip] = 0
            best = largest(products, min(limit, int(np.count_nonzero(products))))
            positions, indices = np.unravel_index(best, values.shape)
            units.append(Nodes.of(kind, site.layer or 0, positions, indices, values.flat[best]))
            scores.append(products.flat[best])
        return Nodes.joined(units)[largest(np.concatenate(scores), limit)]

    def wiring(self, nodes: Nodes, logits: Floats) -> Wiring:
        return Wiring(self._model, self._held, nodes, self._writes(nodes), nodes.indices, logits)

    def _writes(self, nodes: Nodes) -> Iterator[Writes]:
        for site, kind in self._kinds.items():
            own, errors = (nodes.where(each, site.layer or 0) for each in (kind, ERROR))
            others, alone = self._held[site], np.zeros((len(own), self._held.width(site)), "f4")
            others[nodes.positions[own], nodes.indices[own]] = 0
            alone[range(len(own)), nodes.indices[own]] = nodes.values[own]
            vectors = np.concatenate([alone, others[nodes.positions[errors]]])
            yield Writes(site, np.concatenate([own, errors]), vectors)

    def _alone(self, layer: int, unit: Nodes) -> list[Scale]:
        """Edits that zero all of a layer's units, but for `unit`, which may be empty."""
        edits = []
        for site, kind in self._kinds.items():
            if site.layer == layer:
                mask = np.zeros(self._held.width(site), np.float32)
                mask[unit.indices[unit.kinds == kind]] = 1
                edits.append(Scale(site, mask, positions=unit.positions.tolist() or None))
        return edits

    def written(self, units: Nodes) -> Floats:
        """The direction in which each unit writes to the stream, [units, width].

        It is taken with the unit alone, since a norm after the MLP would mix in the others.
        """
        vectors = np.zeros((len(units), self._model.info.hidden_size), np.float32)
        for layer in np.unique(units.layers).tolist():
            own, site = np.flatnonzero(units.layers == layer), f"{layer}:after_mlp"
            variants = [self._alone(layer, units[some]) for some in (*own[:, None], own[:0])]
            runs = self._model.run_variants([self._tokens], variants, logits="all", output=site)
            for _, variant, rows, _ in runs:
                if variant == len(own):
                    # This takes off what the biases write.
                    vectors[own] -= rows[units.positions[own]]
                elif variant is not None:
                    vectors[own[variant]] += rows[units.positions[own[variant]]]
        return vectors
