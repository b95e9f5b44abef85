"""The nodes that a graph is made from, as columns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember import EmberError, Site
from ember.plan.values import Doubles, Indices
from ember.records.fields import Axes

#: A node's kind is its index here. Files hold those numbers.
KINDS = ("embedding", "neuron", "expert", "feature", "error", "logit")
EMBEDDING, NEURON, EXPERT, FEATURE, ERROR, LOGIT = range(len(KINDS))
#: The kinds that are one value of a site, and so can be removed: the units.
STAGES = {NEURON: "neurons", EXPERT: "expert_weights", FEATURE: "features"}
_NAMES = "embedding@{2}", "n{0}.{1}@{2}", "x{0}.{1}@{2}", "f{0}.{1}@{2}", "error{0}@{2}", "logit{1}"

START, END = Site("0:before_layer"), Site("before_logits")

Mask = NDArray[np.bool_]


class Node(NamedTuple):
    """A node of an attribution graph.

    Attributes:
        name: Such as "n5.1319@4", for neuron 1319 of layer 5 at position 4.
        kind: "neuron", "feature", "expert", "error", "embedding" or "logit".
        layer: An embedding's is -1, and a logit's is the number of layers.
        position: In the prompt.
        index: The number of the neuron, feature or expert, or the token's id. An error's is 0.
        token: The text of the token at that position, or of a logit's own token.
        value: The activation, an expert's weight, or the logit. 0 for an error or an embedding.
        bias: The part of a neuron's, a feature's or a logit's `value` that comes from no node,
            whether kept or pruned.
        influence: How much of the logits' inputs comes from this node, by the edges' magnitudes
            along all paths. A logit has its probability here.
        effect: What the node adds to the logits' weighted mean, by signed edges along all paths.
        promotes: The tokens whose logits it raises most by the direct path, the first most.
    """

    name: str
    kind: str
    layer: int
    position: int
    index: int  # type: ignore[assignment]
    token: str
    value: float
    bias: float
    influence: float
    effect: float
    promotes: tuple[str, ...]

    @property
    def site(self) -> Site:
        """The site of a neuron, a feature or an expert, such as "5:neurons", for an edit."""
        if (kind := KINDS.index(self.kind)) not in STAGES:
            raise EmberError(f"{self.name} is not one value of a site")
        return site_of(kind, self.layer)


def site_of(kind: int, layer: int) -> Site:
    """Where a unit or a logit is read."""
    return END if kind == LOGIT else Site(f"{layer}:{STAGES[kind]}")


@dataclass(frozen=True, eq=False)
class Nodes:
    """Nodes as columns. An embedding has the layer -1, and a logit the number of layers.

    The index of either is a token's id.
    """

    kinds: Annotated[Indices, Axes("node")]
    layers: Annotated[Indices, Axes("node")]
    positions: Annotated[Indices, Axes("node")]
    indices: Annotated[Indices, Axes("node")]
    #: A unit's activation, or a logit less what it is measured against. Otherwise 0.
    values: Annotated[Doubles, Axes("node")]

    @classmethod
    def of(
        cls, kind: int, layer: int, positions: ArrayLike, indices: ArrayLike, values: ArrayLike = 0
    ) -> Nodes:
        *whole, own = np.broadcast_arrays(kind, layer, positions, indices, values)
        kinds, layers, places, numbers = (each.astype(np.int32) for each in whole)
        return cls(kinds, layers, places, numbers, own.astype(np.float64))

    @classmethod
    def joined(cls, parts: Iterable[Nodes]) -> Nodes:
        every = [cls.of(0, 0, [], 0), *parts]
        return cls(*(np.concatenate([getattr(x, f.name) for x in every]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, chosen: Any) -> Nodes:
        return Nodes(*(getattr(self, each.name)[chosen] for each in fields(self)))

    def in_order(self) -> Nodes:
        """The nodes by layer, so that every edge leads to a later one. Logits keep their order."""
        numbers = np.where(self.kinds == LOGIT, 0, self.indices)
        return self[np.lexsort((numbers, self.positions, self.kinds, self.layers))]

    @property
    def are_units(self) -> Mask:
        return np.isin(self.kinds, list(STAGES))

    @property
    def are_targets(self) -> Mask:
        """Which nodes have inputs. An expert has none: it writes no multiple of a fixed vector."""
        return np.isin(self.kinds, (NEURON, FEATURE, LOGIT))

    def where(self, kind: int, layer: int) -> NDArray[np.intp]:
        return np.flatnonzero((self.kinds == kind) & (self.layers == layer))

    def names(self) -> list[str]:
        columns = self.kinds, self.layers, self.indices, self.positions
        rows = zip(*(each.tolist() for each in columns), strict=True)
        return [_NAMES[kind].format(*place) for kind, *place in rows]
