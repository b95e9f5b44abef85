"""An attribution graph, and checking it in the real model."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from pathlib import PurePath
from typing import Annotated, Any, Literal, NamedTuple, Self, Unpack

import numpy as np

from ember import EmberError, Model
from ember.display import Axis, Labelled, Table, View, counted, quoted
from ember.display.node_graph import NodeGraph
from ember.display.tables import largest
from ember.display.views import DRAWN_EDGES
from ember.errors import as_path, brief, is_many, require_instance, whole_number
from ember.plan.values import Doubles, Floats, Indices
from ember.records.fields import Axes, DamagedResult, Unstored
from ember.records.origin import Origin
from ember.records.result import with_origin
from ember.research.estimates import Estimates
from ember.research.graphs.neurons import removal
from ember.research.graphs.nodes import END, KINDS, LOGIT, Node, Nodes
from ember.research.graphs.picture import dot_of
from ember.research.graphs.pruning import Edges
from ember.research.graphs.viewer import write_for_viewer
from ember.research.jobs.sweep import sweep
from ember.research.runnable import Runnable
from ember.research.runner.declaration import with_options
from ember.research.runner.runner import Options
from ember.research.site_metrics import projection


class Edge(NamedTuple):
    """What the node named `source` adds directly to the value of the node named `target`."""

    source: str
    target: str
    weight: float


@dataclass(frozen=True, eq=False)
class Figures:
    """Each node's figures, from before any pruning. A logit's `reach` is its probability."""

    reach: Annotated[Doubles, Axes("node")]
    effects: Annotated[Doubles, Axes("node")]
    biases: Annotated[Doubles, Axes("node")]


@dataclass(frozen=True, eq=False)
class Removals(Estimates):
    """How the logits changed when each of some nodes was set to 0, alone, in the real model.

    Each figure is a change in the mean of the graph's logits, weighted by their probabilities.

    Attributes:
        nodes: The nodes' names.
        estimated: What the graph says, which is minus each node's `effect`.
        exact: What the model did, with nothing held.
    """

    nodes: Annotated[list[str], Axes("removal")]
    estimated: Annotated[Doubles, Axes("removal")]
    exact: Annotated[Doubles, Axes("removal")]

    def __repr__(self) -> str:
        from ember.display.terminal import heading, table_text

        return f"{heading(table := self._table())}\n{table_text(table)}"

    def _table(self) -> Table:
        count = len(self.nodes)
        note = f"{round(self.same_sign * count)} of {count} have the estimated sign."
        if count > 2 and not np.isnan(self.correlation):
            note += f" The correlation is {self.correlation:.2f}."
        table = Table.of(node=self.nodes, estimated=self.estimated, exact=self.exact)
        return Table(table.columns, "Removing nodes in the real model", note)


@dataclass(frozen=True, eq=False)
class AttributionGraph(Runnable):
    """The result of `attribution_graph`.

    Attributes:
        tokens: The prompt's ids.
        over: "neurons" or "features".
        completeness: The share of the nodes' inputs that the graph shows, weighted by influence.
            Errors count against it, and so do the nodes and edges that were left out.
        replacement: The share of the logits' influence that comes from the embeddings along the
            graph's own edges.
        unpruned_completeness: `completeness` before pruning.
        unpruned_replacement: `replacement` before pruning.
        verification: What `verify` gave, if the job was asked for it.
    """

    tokens: Annotated[list[int], Axes("position")]
    over: Literal["neurons", "features"]
    completeness: float
    replacement: float
    unpruned_completeness: float
    unpruned_replacement: float
    #: All the nodes that were traced. The arrays after `_figures` hold their numbers.
    _all: Nodes
    _figures: Figures
    #: The graph's own nodes, from the largest `reach` down.
    _kept: Annotated[Indices, Axes("kept")]
    #: The graph's edges, from the best score down.
    _sources: Annotated[Indices, Axes("")]
    _targets: Annotated[Indices, Axes("")]
    _weights: Annotated[Floats, Axes("")]
    #: The strongest units, and the ids that each promotes.
    _promoting: Annotated[Indices, Axes("")]
    _promoted: Annotated[Indices, Axes("", "")]
    #: What the weighted mean of the logits reads at `before_logits`.
    _direction: Annotated[Floats, Axes("")]
    verification: Removals | None = field(default=None, repr=False)
    _model: Annotated[Model | bytes | None, Unstored()] = None

    def _completed(self, origin: Origin) -> Self:
        info, nodes = origin.model.info, self._all
        limits = {"all.kinds": (nodes.kinds, len(KINDS))}
        limits["all.layers"] = nodes.layers + 1, info.n_layers + 2
        limits["all.positions"] = nodes.positions, len(self.tokens)
        limits["all.indices"] = nodes.indices, 2**31
        limits["promoted"] = self._promoted, info.vocab_size
        limits |= {"kept": (self._kept, len(nodes)), "promoting": (self._promoting, len(nodes))}
        for key, (numbers, size) in limits.items():
            if ((numbers < 0) | (numbers >= size)).any():
                raise DamagedResult(key, f"it has a number outside 0 to {size - 1}")
        for key, ends in (("sources", self._sources), ("targets", self._targets)):
            if len(ends) != len(self._weights) or not np.isin(ends, self._kept).all():
                raise DamagedResult(key, "they are not one of the graph's nodes for each weight")
        if len(self._promoted) != len(self._promoting):
            raise DamagedResult("promoted", "it has not one row for each of promoting")
        if len(self._direction) != info.hidden_size:
            raise DamagedResult("direction", f"it has not {info.hidden_size} values")
        return self

    def _with_model(self, model: Model) -> Self:
        [tokens] = self.origin.prompts["prompt"]  # Only the origin's tokens have an image's rows.
        return with_origin(replace(self, tokens=tokens, _model=model), self.origin)

    def __repr__(self) -> str:
        sizes = f"{counted(len(self._kept), 'node')} and {counted(len(self._weights), 'edge')}"
        return f"<AttributionGraph of {sizes}, with a completeness of {self.completeness:.2f}>"

    def _shown_ids(self) -> Iterable[int]:
        ends = self._all.indices[self._all.kinds == LOGIT]
        wrong = self.origin.settings["wrong"]
        return [
            *ends.tolist(),
            *self._promoted.ravel().tolist(),
            *([] if wrong is None else [wrong]),
        ]

    # Reading

    @cached_property
    def _names(self) -> list[str]:
        return self._all.names()

    @cached_property
    def nodes(self) -> list[Node]:
        """The graph's nodes, from the most influential down."""
        nodes, figures, words = self._all, self._figures, self._labels(self.tokens)
        promoted = dict(zip(self._promoting.tolist(), self._promoted.tolist(), strict=True))
        self._labels(self._shown_ids())  # This looks all the labels up at once.

        def node(at: int) -> Node:
            kind, index = int(nodes.kinds[at]), int(nodes.indices[at])
            position = int(nodes.positions[at])
            value, effect = float(nodes.values[at]), float(figures.effects[at])
            return Node(
                name=self._names[at],
                kind=KINDS[kind],
                layer=int(nodes.layers[at]),
                position=position,
                index=index,
                token=self._labels([index])[0] if kind == LOGIT else words[position],
                value=value,
                bias=float(figures.biases[at]),
                influence=float(figures.reach[at]),
                effect=effect * value if kind == LOGIT else effect,
                promotes=tuple(self._labels(promoted.get(at, ()))),
            )

        return list(map(node, self._kept.tolist()))

    @cached_property
    def edges(self) -> list[Edge]:
        """The graph's edges, from the one that carries the most influence down."""
        return self._edges(slice(None))

    def _edges(self, chosen: Any) -> list[Edge]:
        ends = (
            map(self._names.__getitem__, x[chosen].tolist()) for x in (self._sources, self._targets)
        )
        return list(map(Edge, *ends, self._weights[chosen].tolist()))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {self._names[at]: at for at in self._kept.tolist()}

    def _number(self, node: Node | str) -> int:
        name = getattr(node, "name", node)  # A row of `top` will do too.
        if not isinstance(name, str) or (key := "".join(name.lower().split())) not in self._numbers:
            example = self._names[self._kept[-1]]
            raise EmberError(f"this graph has no node {brief(name)}. Its `nodes` include {example}")
        return self._numbers[key]

    def _touching(self, ends: Indices, node: Node | str) -> list[Edge]:
        own = np.flatnonzero(ends == self._number(node))
        return self._edges(own[largest(self._weights[own], len(own))])

    def inputs(self, node: Node | str) -> list[Edge]:
        """The edges into a node, or into the node of this name, from the largest down."""
        return self._touching(self._targets, node)

    def outputs(self, node: Node | str) -> list[Edge]:
        """The edges out of a node, from the largest down."""
        return self._touching(self._sources, node)

    # Checking

    def _strongest(self, count: int) -> Any:
        """The most influential units, by their places in `nodes`."""
        return np.flatnonzero(self._all.are_units[self._kept])[:count]

    @with_options
    def verify(
        self, nodes: int | Iterable[Node | str] = 10, **options: Unpack[Options]
    ) -> Removals:
        """Set nodes to 0, one at a time, and run the real model with nothing held.

        Args:
            nodes: How many of the most influential neurons or features. Or a list of nodes, or of
                their names.
            **options: Those of any job.

        Returns:
            The `estimated` and `exact` changes in the logits, `same_sign` and `correlation`.
        """
        model, is_one = self._require_model(), isinstance(nodes, str) or hasattr(nodes, "name")
        given: Any = [nodes] if is_one else nodes
        if is_many(given):
            numbers = list(map(self._number, given))
        else:
            numbers = self._kept[self._strongest(whole_number("nodes", given, 1))].tolist()
        if not numbers:
            raise EmberError("there is no neuron or feature to remove")
        if others := [self._names[at] for at in numbers if not self._all.are_units[at]]:
            raise EmberError(
                f"only a neuron, an expert or a feature can be removed, not {others[0]}"
            )
        variants = [removal(self._all, at) for at in numbers]
        swept = sweep(model, [self.tokens], variants, projection(END, self._direction), **options)
        names = [self._names[at] for at in numbers]
        return Removals(names, -self._figures.effects[numbers], swept.change)

    # Showing

    @property
    def _in_order(self) -> Edges:
        """The edges, with their ends' places in `nodes`."""
        places = np.zeros(len(self._all), np.int32)
        places[self._kept] = range(len(self._kept))
        return Edges(places[self._sources], places[self._targets], self._weights)

    def save_graph(self, path: str | os.PathLike[str], *, scan: str | None = None) -> None:
        """Write the JSON that Neuronpedia's and circuit-tracer's viewers take.

        Args:
            path: A .json file. Its name is also the graph's slug.
            scan: The model's id on Neuronpedia, such as "gemma-2-2b". By default, the name of
                the model's file.
        """
        reach = self._figures.reach[self._all.kinds != LOGIT]
        if scan is None:  # Neuronpedia shows its transcoders' features for a model that it knows.
            scan = PurePath(self.origin.model.path).stem + "-neurons" * (self.over == "neurons")
        require_instance("scan", scan, str, "a model's id, such as 'gemma-2-2b'")
        write_for_viewer(as_path(path), self.origin, self.nodes, self._in_order, reach, scan)

    def _compared(self, saved: Self) -> Labelled:
        effects = dict(zip(self._names, self._figures.effects.tolist(), strict=True))
        names = [
            node.name for node in saved.nodes if node.kind not in ("embedding", "error", "logit")
        ]
        values = np.array([effects.get(name, 0.0) for name in names])
        legend = "effect on the logits (0 for one that was not traced)"
        return Labelled(values, [Axis("", names)], "effect", legend)

    def _links_of(self, nodes: Iterable[Node]) -> list[str]:
        return self._links((x.layer, x.index) if x.kind == "feature" else None for x in nodes)

    def _rows(self, nodes: list[Node]) -> Table:
        names = "name", "layer", "position", "token", "value", "promotes", "influence", "effect"
        rows = (x._asdict() | {"promotes": " ".join(map(quoted, x.promotes))} for x in nodes)
        table = Table.of_rows(names, ([row[name] for name in names] for row in rows))
        return table.linked(self._links_of(nodes))

    def _tables(self, mean: bool) -> Iterable[Table]:
        return [self._rows(self.nodes)]

    def _top(self, k: int) -> Table:
        return self._rows([self.nodes[at] for at in self._strongest(k)])

    def _views(self) -> list[View]:
        return self._views_with_edges(DRAWN_EDGES)

    def _views_with_edges(self, n_edges: int) -> list[View]:
        wrong = self.origin.settings["wrong"]
        other = "the mean logit" if wrong is None else f"that of {quoted(self._labels([wrong])[0])}"
        note = (
            f"{counted(len(self._kept), 'node')} and {counted(len(self._weights), 'edge')}. "
            f"Completeness is {self.completeness:.2f}, and replacement {self.replacement:.2f}. "
            f"Each logit is measured against {other}."
        )
        title = f"Attribution graph of {self.over}"
        tokens = Axis.of_prompt(self._labels(self.tokens))
        layers = map(str, range(max(node.layer for node in self.nodes)))
        rows = Axis("layer", ["embedding", *layers, "logits"])
        dots = list(map(dot_of, self.nodes, self._links_of(self.nodes) or repeat("")))
        figure = NodeGraph(title, note, rows, tokens, dots, *self._in_order, n_edges)
        checked = [self.verification._table()] if self.verification else []
        return [figure, self._largest(f"The most influential {self.over}"), *checked]
