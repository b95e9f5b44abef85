"""`find_circuit`, and the circuit that it returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, overload

import numpy as np

from ember import EmberError, Model
from ember.errors import as_path, is_many, one_of, warn, whole_number
from ember.formats.json_files import Json, write_json
from ember.research.arrays import Doubles
from ember.research.circuits.graph import EdgeSet, Graph, Scores
from ember.research.circuits.pairs import Group, Pair, groups_of, read_pairs
from ember.research.circuits.parts import Parts
from ember.research.circuits.patching import OnlyEdges
from ember.research.circuits.scoring import edge_scores
from ember.research.estimates import require_gradients
from ember.research.gaps import cancellation
from ember.research.measures import Divergence
from ember.research.metrics import AnyMetric
from ember.research.origins import (
    Finding,
    describe_metric,
    origin_of,
    public_fields,
    recorded,
    with_origin,
)
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, require_model

METHODS = ("eap-ig", "eap")
DEFAULT_STEPS, DEFAULT_EDGES = 5, 200


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Finding):
    """The scores of all of a model's edges, and the circuit that the largest of them make.

    Attributes:
        metric: The metric's name.
        method: "eap-ig" or "eap".
        steps: How many gradients were averaged. None for "eap".
        n_edges: How many of the largest edges make the circuit.
        clean: Each clean prompt's metric in the whole model, [pairs].
        corrupt: Each corrupt prompt's, [pairs].
    """

    metric: str
    method: str
    steps: int | None
    n_edges: int
    clean: Doubles = field(repr=False)
    corrupt: Doubles = field(repr=False)
    #: A circuit that was loaded without its model has none, and no pairs.
    _model: Model | None = field(repr=False)
    _pairs: list[Pair] = field(repr=False)
    _graph: Graph = field(repr=False)
    _scores: Doubles = field(repr=False)
    #: The last group of pairs, already run. With few pairs, only the circuits are left to run.
    _last: Group | None = field(repr=False)

    def _values(self) -> Json:
        graph = self._graph
        return public_fields(self) | {
            "n_kv_heads": graph.n_kv_heads,
            "is_parallel": graph.is_parallel,
            "senders": graph.senders,
            "receivers": [receiver.name for receiver in graph.receivers],
            "scores": self._scores,
        }

    def _require_model(self) -> Model:
        if self._model is None:
            raise EmberError("to run a saved circuit, give its model: load_result(path, model)")
        return self._model

    @property
    def scores(self) -> Mapping[str, float]:
        """Every edge's score, as `scores["a8.h6->a9.h9<q>"]`, from the largest in magnitude down.

        A score estimates the change in the clean run's mean metric when that edge is corrupted.
        """
        return Scores(self._graph, self._scores)

    @cached_property
    def _kept(self) -> EdgeSet:
        return self._graph.pruned(self._graph.largest(self._scores, self.n_edges))

    @property
    def edges(self) -> list[str]:
        """Those of the `n_edges` largest that are on a path from the input to the logits."""
        return [self._graph.name(*edge) for edge in self._graph.ranked(self._scores, self._kept)]

    @property
    def nodes(self) -> list[str]:
        """The input, heads, MLPs and logits that `edges` join, in the model's order."""
        senders = [self._graph.senders[each] for each in np.flatnonzero(self._kept.any(axis=0))]
        return [*senders, "logits"] if senders else []

    def resized(self, n_edges: int) -> Circuit:
        """The circuit of the `n_edges` largest edges, from the same scores."""
        circuit = replace(self, n_edges=self._graph.checked_size(n_edges))
        if origin := origin_of(self):
            with_origin(circuit, origin.changed({}, {"n_edges": circuit.n_edges}, {}))
        return circuit

    def on(self, clean: Prompts, corrupt: Prompts, *, metric: AnyMetric) -> Circuit:
        """The same scores and edges, to be run on other pairs, such as held-out ones.

        `clean`, `corrupt` and `metric` are as in `find_circuit`, but the metric may be a function
        of your own.
        """
        model, values = self._require_model(), []
        pairs, name = read_pairs(model, clean, corrupt, metric)
        for each in groups_of(model, pairs):
            group = Group(model, each, self._graph.sites)
            values.append([group.clean_values, group.corrupt_values])
        good, bad = np.concatenate(values, axis=1)
        circuit = replace(self, metric=name, clean=good, corrupt=bad, _pairs=pairs, _last=group)
        if origin := origin_of(self):
            prompts = {f"held_out_{side}": ids for side, ids in _prompts_of(pairs).items()}
            metrics = {"held_out_metric": describe_metric(name, (pair.measure for pair in pairs))}
            with_origin(circuit, origin.changed(prompts, {}, metrics))
        return circuit

    def run(self, edges: Iterable[str] | None = None, *, progress: bool = False) -> Doubles:
        """Run the model with every edge corrupted but the circuit's.

        Args:
            edges: The names of the edges to keep in place of the circuit's own.
            progress: Show a bar.

        Returns:
            Each pair's metric, [pairs].
        """
        values: Doubles = self._run([self._named(edges)], progress)[:, 0]
        return values

    @overload
    def faithfulness(
        self, n_edges: int | None = None, *, edges: Iterable[str] | None = ..., progress: bool = ...
    ) -> float: ...
    @overload
    def faithfulness(self, n_edges: Iterable[int], *, progress: bool = ...) -> list[float]: ...
    def faithfulness(
        self,
        n_edges: int | Iterable[int] | None = None,
        *,
        edges: Iterable[str] | None = None,
        progress: bool = False,
    ) -> float | list[float]:
        """Run the circuit, and place its mean metric between the corrupt (0) and the clean (1).

        It is refused if pairs whose gaps have opposite signs cancel each other.

        Args:
            n_edges: Another size to run, or a list of sizes, which gives a list.
            edges: A circuit of your own, by its edges' names.
            progress: Show a bar.
        """
        if n_edges is not None and edges is not None:
            raise EmberError("give either n_edges or edges, not both")
        if why := cancellation(self.metric, self.clean, self.corrupt):
            raise EmberError(f"{why}. `run` gives the circuit's metric on each pair")
        if not (gap := self.clean.mean() - self.corrupt.mean()):
            raise EmberError(
                f"the clean and corrupt prompts have the same mean {self.metric}, so there is "
                "nothing to be faithful to"
            )
        if n_edges is None:
            circuits = [self._named(edges)]
        elif isinstance(n_edges, Iterable) and is_many(n_edges):
            circuits = [self.resized(size)._kept for size in n_edges]
        else:
            circuits = [self.resized(whole_number("n_edges", n_edges, 0))._kept]
        values = self._run(circuits, progress)
        shares = [float((np.mean(each) - self.corrupt.mean()) / gap) for each in values.T]
        return shares if is_many(n_edges) else shares[0]

    def _named(self, edges: Iterable[str] | None) -> EdgeSet:
        if edges is None:
            return self._kept
        if not is_many(edges):
            raise EmberError(f"edges must be a list of names such as 'm0->logits', not {edges!r}")
        return self._graph.pruned(self._graph.edge_set(edges))

    def _run(self, circuits: list[EdgeSet], progress: bool) -> Doubles:
        """[pairs, circuits]."""
        model = self._require_model()
        graph, parts, first = self._graph, Parts(model), 0
        values = np.empty((len(self._pairs), len(circuits)))
        with progress_bar(progress, "running circuits", values.size, "run") as bar:
            for pairs in groups_of(model, self._pairs):
                is_last = first + len(pairs) == len(values)
                group = self._last if is_last and self._last else Group(model, pairs, graph.sites)
                for column, edges in enumerate(circuits):
                    found = group.corrupt_values_under(OnlyEdges(graph, parts, group, edges))
                    values[first : first + len(pairs), column] = found
                    bar.update(len(pairs))
                first += len(pairs)
        return values

    def to_graph(self) -> Json:
        """Every score, and what is in the circuit, in the layout of EAP-IG's JSON files."""
        info, nodes, edges = self._graph.info, set(self.nodes), set(self.edges)
        sizes = {"n_layers": info.n_layers, "n_heads": info.n_heads, "d_model": info.hidden_size}
        return {
            "schema_version": 1,
            **{name: getattr(self, name) for name in ("metric", "method", "steps", "n_edges")},
            "cfg": sizes | {"parallel_attn_mlp": self._graph.is_parallel},
            "nodes": {name: {"in_graph": name in nodes} for name in self._graph.senders}
            | {"logits": {"in_graph": True}},
            "edges": {
                name: {"score": score, "in_graph": name in edges}
                for name, score in self.scores.items()
            },
        }

    def save_graph(self, path: str | os.PathLike[str]) -> None:
        """Write `to_graph` to `path` as JSON, which EAP-IG's `Graph.from_json` reads."""
        write_json(as_path(path), self.to_graph())
        if self._graph.n_kv_heads != self._graph.info.n_heads:
            warn(
                "this model's heads share keys and values, whose edges have names such as "
                "input->a0.kv0<k>. EAP-IG has no such edges, and cannot read this graph"
            )


def _prompts_of(pairs: list[Pair]) -> dict[str, list[list[int]]]:
    return {"clean": [pair.clean for pair in pairs], "corrupt": [pair.corrupt for pair in pairs]}


def _corruptions(method: str, steps: int | None, pairs: list[Pair]) -> list[float]:
    """For each run that gives a gradient, how far its embedding is toward the corrupt one."""
    require_gradients([pair.measure for pair in pairs])
    if method == "eap-ig":
        count = DEFAULT_STEPS if steps is None else whole_number("steps", steps, 1)
        return [(count - step) / count for step in range(count)]
    if steps is not None:
        raise EmberError("steps go with the method eap-ig: eap takes one gradient")
    if any(isinstance(pair.measure, Divergence) for pair in pairs):
        raise EmberError(
            "a KL divergence has a gradient of zero at the clean run, where EAP takes it: "
            "use the method eap-ig"
        )
    return [0.0]


def find_circuit(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    *,
    metric: AnyMetric,
    method: Literal["eap-ig", "eap"] = "eap-ig",
    steps: int | None = None,
    n_edges: int | None = None,
    progress: bool = False,
) -> Circuit:
    """Score every edge between the input, the heads, the MLPs and the logits, by gradients.

    Args:
        model: A loaded model.
        clean: One prompt, or a list of prompts.
        corrupt: For each clean prompt, one with as many tokens. Pairs may differ in length.
        metric: A built-in metric.
        method: "eap" takes the gradient of the clean run. "eap-ig" takes the mean of several runs,
            whose embeddings go from the corrupt prompt's toward the clean one's.
        steps: How many runs "eap-ig" takes. By default, 5.
        n_edges: The circuit is this many of the largest scores in magnitude, less the edges that
            lead nowhere. By default, 200, which is doubled until some path is left.
        progress: Show a bar.
    """
    require_model(model)
    model = model.unspliced() if model.saes else model  # Unedited, they change no bit.
    one_of("method", method, METHODS)
    graph, (pairs, name) = Graph.of(model), read_pairs(model, clean, corrupt, metric)
    size = min(DEFAULT_EDGES, graph.n_edges) if n_edges is None else graph.checked_size(n_edges)
    corruptions, parts = _corruptions(method, steps, pairs), Parts(model)
    scores, values = np.zeros(graph.all_edges.shape), []
    with progress_bar(progress, "scoring edges", len(pairs) * len(corruptions), "run") as bar:
        for each in groups_of(model, pairs):
            group = Group(model, each, graph.sites)
            for own in edge_scores(graph, parts, group, corruptions, bar.update):
                scores += own
            values.append([group.clean_values, group.corrupt_values])
    scores /= len(pairs)
    if not np.isfinite(scores).all():
        raise EmberError("the edges' scores are not finite")
    while n_edges is None and not graph.pruned(graph.largest(scores, size)).any():
        size = min(2 * size, graph.n_edges)
    steps_taken = len(corruptions) if method == "eap-ig" else None
    good, bad = np.concatenate(values, axis=1)
    circuit = Circuit(
        metric=name,
        method=method,
        steps=steps_taken,
        n_edges=size,
        clean=good,
        corrupt=bad,
        _model=model,
        _pairs=pairs,
        _graph=graph,
        _scores=scores,
        _last=group,
    )
    if size and not circuit.edges:
        warn(f"the {size} largest edges make no path from the input to the logits: ask for more")
    return recorded(
        circuit,
        model,
        "find_circuit",
        _prompts_of(pairs),
        {"method": method, "steps": steps_taken, "n_edges": size},
        metric=describe_metric(name, (pair.measure for pair in pairs)),
    )
