"""A graph's units are the features of a model's transcoders. Only active ones' weights are read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ember import EmberError, Event, Model, Site, hook
from ember.backends.capacity import claim_memory
from ember.display.tables import largest
from ember.formats.sae.coder import Matrix
from ember.formats.sae.sae import SAE
from ember.formats.sae.sets import missing_layers
from ember.formats.tensors import Tensor
from ember.plan.values import Floats, Indices
from ember.research.graphs.nodes import END, ERROR, FEATURE, Nodes
from ember.research.graphs.wiring import Wiring, Writes, held_pass

_ROWS_AT_ONCE = 1024
_FOR_NEURONS = "For a graph of neurons, give model.unspliced(), or leave out --sae"


def require_transcoders(model: Model) -> None:
    for sae in model.saes:
        if not sae.is_transcoder or Site(sae.output_site).stage != "after_mlp":
            raise EmberError(
                f"a graph needs transcoders that stand for the MLPs, but {sae.path} writes at "
                f"{sae.output_site} what it reads at {sae.site}. {_FOR_NEURONS}"
            )
        coder = sae.coder
        has_factors = coder.by_decoder_norm or coder.scales or coder.gains is not None
        if coder.normalization != "none" or has_factors:
            raise EmberError(f"a graph cannot use {sae.path}, whose input or features are rescaled")
    if missing := missing_layers([sae.layer for sae in model.saes], model.info.n_layers):
        raise EmberError(
            f"a graph needs a transcoder in every layer, and lacks {missing}. {_FOR_NEURONS}"
        )


def _release(saes: Iterable[SAE]) -> None:
    """Unmap the SAEs' pages. Reading a row maps its neighbours, and so in time a whole set."""
    for sae in saes:
        for file in sae.arrays.files:
            file.release()


def _rows_of(matrix: Matrix, features: Indices) -> Tensor:
    """A copy of these features' weights, [features, width]."""
    stored = matrix.tensor
    values = stored.data.view(f"<u{stored.type.block_bytes}")
    rows = np.ascontiguousarray(values[:, features].T if matrix.transposed else values[features])
    return Tensor(stored.name, stored.type, rows.shape, rows.view(np.uint8))


def _restricted(sae: SAE, features: Indices) -> SAE:
    """An SAE of only these features, all always active. It takes seeds, and has the skip matrix."""
    coder = replace(
        sae.coder,
        activation="identity",
        encoder=Matrix(_rows_of(sae.coder.encoder, features), transposed=False),
        encoder_bias=sae.coder.encoder_bias[features],
        decoder=Matrix(_rows_of(sae.coder.decoder.T, features), transposed=True),
        later_decoders=(),
        thresholds=None,
    )
    _release([sae])
    return replace(sae, coder=coder)


class Features:
    """A graph's features. A layer's error is the transcoders' own plus the unchosen features."""

    default_limit, default_share = 7500, 0.8

    def __init__(self, model: Model, tokens: list[int], skip: int) -> None:
        self._model, self._tokens, found = model, tokens, list[Nodes]()
        n_layers, last = model.info.n_layers, len(tokens) - 1

        def note(event: Event, values: Floats) -> None:
            rows, features = np.nonzero(values)
            layer, at = event.site.layer or 0, event.positions[rows]
            active = Nodes.of(FEATURE, layer, at, features, values[rows, features])
            # In the last layer, only the last position reaches the logits.
            found.append(active[at >= (last if layer == n_layers - 1 else skip)])
            _release(model.saes[: layer + 1])

        observer = hook("*:features", note, observation_only=True, any_order=True)
        run = model.run(tokens, ["*:reconstruction_error"], "none", observer)
        self._errors, self._active = list(run.captures.values()), Nodes.joined(found).in_order()

    def _decoded(self, units: Nodes) -> Iterator[tuple[int, slice, Floats]]:
        """Yields a layer, a slice of the ordered `units`, and what each of those writes there."""
        for sae in self._model.saes:
            start, end = np.searchsorted(units.layers, [sae.layer, sae.layer + 1])
            decoders = sae.coder.decoder, *sae.coder.later_decoders
            for first in range(start, end, _ROWS_AT_ONCE):
                own = slice(first, min(first + _ROWS_AT_ONCE, end))
                features, sizes = units.indices[own].tolist(), units.values[own].astype(np.float32)
                for layer, decoder in enumerate(decoders, sae.layer):
                    yield layer, own, decoder.of_inputs(features) * sizes[:, None]
            _release([sae])

    def chosen(self, direction: Floats, limit: int) -> Nodes:
        """All the active features, or those with the largest activation times gradient."""
        if len(active := self._active) <= limit:
            return active
        sites, last = self._model.expand_sites(["*:after_mlp"]), [len(self._tokens) - 1]
        held, scores = held_pass(self._model, self._tokens, sites), np.zeros(len(active))
        at = dict.fromkeys(sites)
        gradients = held.gradients(END, direction[None], last, at, ["norms"])
        for layer, own, vectors in self._decoded(active):
            scores[own] += (vectors * gradients[sites[layer]][0, active.positions[own]]).sum(axis=1)
        return active[largest(scores, limit)]

    def wiring(self, nodes: Nodes, logits: Floats) -> Wiring:
        columns, coders = np.zeros(len(nodes), np.int32), []
        for sae in self._model.saes:
            own = nodes.where(FEATURE, sae.layer)
            features, columns[own] = np.unique(nodes.indices[own], return_inverse=True)
            coders.append(_restricted(sae, features if len(own) else np.zeros(1, np.int32)))
        sites = self._model.expand_sites(["*:features", "*:after_mlp"])
        held = held_pass(self._model, self._tokens, sites, coders)
        return Wiring(self._model, held, nodes, self._writes(nodes), columns, logits)

    def _writes(self, nodes: Nodes) -> Iterator[Writes]:
        numbers = np.flatnonzero(nodes.kinds == FEATURE)
        units, active, errors = nodes[numbers], self._active, [x.copy() for x in self._errors]
        shape = len(errors), len(self._tokens), max(sae.n_features for sae in self._model.saes)
        keys, chosen = (
            np.ravel_multi_index((x.layers, x.positions, x.indices), shape) for x in (active, units)
        )
        others = active[~np.isin(keys, chosen)]
        for layer, own, vectors in self._decoded(others):
            np.add.at(errors[layer], others.positions[own], vectors)
        lasts = np.array([x.layer + len(x.coder.later_decoders) for x in self._model.saes])
        width, writes = self._model.info.hidden_size, []
        n_rows = int((lasts[units.layers] - units.layers + 1).sum())
        claim_memory(4 * n_rows * width, f"the decoder rows of max_nodes={len(units)} features")
        for layer, site in enumerate(self._model.expand_sites(["*:after_mlp"])):
            writers = numbers[(units.layers <= layer) & (lasts[units.layers] >= layer)]
            every = np.concatenate([writers, at := nodes.where(ERROR, layer)])
            writes.append(Writes(site, every, np.empty((len(every), width), np.float32)))
            writes[-1].vectors[len(writers) :] = errors[layer][nodes.positions[at]]
        for layer, own, vectors in self._decoded(units):
            writes[layer].vectors[np.searchsorted(writes[layer].nodes, numbers[own])] = vectors
        while writes:  # `Wiring` copies each in another order, and it can then be freed.
            yield writes.pop()

    def written(self, units: Nodes) -> Floats:
        """What each unit adds to the stream, in all the layers, [units, width]."""
        vectors = np.zeros((len(units), self._model.info.hidden_size), np.float32)
        for _, own, part in self._decoded(units):
            vectors[own] += part
        return vectors
