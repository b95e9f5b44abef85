"""A circuit: the scores of all of a model's edges, and the largest of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model, Site
from ember.api.access import record_of
from ember.backends.capacity import claim_memory
from ember.display import Axis, Labelled, Table, View
from ember.display.tables import ROWS_AT_ONCE, column_of, largest
from ember.display.views import DRAWN_EDGES
from ember.errors import as_path, is_many, one_of, warn, whole_number
from ember.formats.json_files import Json, write_json_in_parts
from ember.intervals import SHOWN_LEVEL, Interval, Moments, checked_level
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, Count, DamagedResult, Labels, Unstored, require_below
from ember.records.models import Spellings
from ember.records.origin import Origin
from ember.records.result import with_origin
from ember.research.circuits.graph import (
    SINK_STARTS,
    EdgeScores,
    EdgeSet,
    Graph,
    Sink,
    n_senders_of,
)
from ember.research.circuits.pairs import Pair, families, pairs_of
from ember.research.circuits.picture import network_of
from ember.research.circuits.running import run_circuits
from ember.research.circuits.validation import Validation, random_circuits, sizes_of
from ember.research.measures import describe_metric, site_of
from ember.research.metrics import AnyMetric, measured_pairs, name_of
from ember.research.runnable import Runnable
from ember.research.runner.declaration import Prompts, with_options
from ember.research.runner.runner import Options
from ember.research.stored_metrics import rebuilt_metric
from ember.research.sweeping.gaps import cancellation

_EDGE_BYTES = 400  # An edge takes about this much in the dict of `to_graph`.

Method = Literal["eap-ig", "eap"]


@dataclass(frozen=True, eq=False)
class Circuit(Runnable):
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
    method: Method
    steps: Count | None
    n_edges: int
    clean: Annotated[Doubles, Axes("pair")]
    corrupt: Annotated[Doubles, Axes("pair")]
    _n_kv_heads: Count
    _is_parallel: bool
    _senders: Annotated[list[str], Labels("sender")]
    _receivers: Annotated[list[str], Labels("receiver")]
    #: A cell is an edge only if its sender comes before its receiver.
    _scores: Annotated[Doubles, Axes("receiver", "sender")]
    #: Each score's standard deviation over the pairs that it is the mean of, if they are several.
    _deviations: Annotated[Floats, Axes("receiver", "sender")] | None = field(
        default=None, metadata={"since": 2}
    )
    #: If the last receiver is a metric's site and not the logits, the site that its edges make.
    _sink_start: Site | None = field(default=None, metadata={"since": 2})
    #: The layers with a convolution in place of attention, if there are any.
    _convolutions: list[int] | None = field(default=None, metadata={"since": 2})
    _model: Annotated[Model | bytes | None, Unstored()] = None
    #: A circuit that was loaded without its model has no pairs.
    _pairs: Annotated[Sequence[Pair], Unstored()] = ()

    def _with_model(self, model: Model) -> Self:
        """This circuit with its model, and with the pairs that its file records."""
        origin, prefix = self.origin, _prefix(self.origin)
        metric = rebuilt_metric(origin.arguments.metrics[f"{prefix}metric"])
        clean, corrupt = (origin.prompts[prefix + side] for side in ("clean", "corrupt"))
        pairs = pairs_of(model, *measured_pairs(model, clean, corrupt, metric))
        # `on` may bring tokens that the file does not spell.
        origin.spellings = Spellings(record_of(model), origin.spellings.known)
        return with_origin(replace(self, _model=model, _pairs=pairs), origin)

    @property
    def _sink(self) -> Sink | None:
        return Sink(self._receivers[-1], self._sink_start) if self._sink_start else None

    @cached_property
    def _graph(self) -> Graph:
        info, convolutions = self.origin.model.info, self._convolutions or ()
        return Graph(info, self._n_kv_heads, self._is_parallel, self._sink, convolutions)

    def _completed(self, origin: Origin) -> Self:
        info = origin.model.info
        if info.n_heads % self._n_kv_heads:
            raise DamagedResult("n_kv_heads", f"it does not divide the {info.n_heads} heads")
        if (start := self._sink_start) and start.stage not in SINK_STARTS:
            raise DamagedResult("sink_start", f"no circuit's last edges lead to {start}")
        require_below("convolutions", convolutions := self._convolutions or [], info.n_layers)
        is_possible = len(self._senders) == n_senders_of(info, self._sink, convolutions)
        if not is_possible or self._senders != (graph := with_origin(self, origin)._graph).senders:
            raise DamagedResult("senders", "they are not those of this model's shape")
        if self._receivers != [each.name for each in graph.receivers]:
            raise DamagedResult("receivers", "they are not those of this model's shape")
        if len(self.clean) != (n_pairs := len(origin.prompts[f"{_prefix(origin)}clean"])):
            raise DamagedResult("clean", f"it has {len(self.clean)} entries, for {n_pairs} pairs")
        require_below("n_edges", [self.n_edges], graph.n_edges + 1)
        return self

    @property
    def scores(self) -> Mapping[str, float]:
        """Every edge's score, as `scores["a8.h6->a9.h9<q>"]`, from the largest in magnitude down.

        A score estimates the change in the clean run's mean metric when that edge is corrupted.
        """
        return EdgeScores(self._graph, self._scores)

    def interval(self, level: float = 0.95, *, of: str | None = None) -> Interval[Any]:
        """The confidence interval of each edge's score, over the pairs that scored the edges.

        It is Student's, since each pair's own scores are not kept. The largest scores were chosen
        for their size, so theirs are too far from 0. `validate` has no such bias.

        Returns:
            `low` and `high`, each by the edges' names as `scores` is.
        """
        one_of("of", of or "scores", ("scores",))
        level = checked_level(level, self.origin.n_prompts, "pair")
        if (moments := self._moments) is None:
            raise EmberError("this file has only the means, and so no interval: run the job again")
        ends = moments.ends(level).reshape(2, *moments.mean.shape)
        return Interval(*(EdgeScores(self._graph, end.T, self._scores) for end in ends))

    @cached_property
    def _kept(self) -> EdgeSet:
        return self._graph.pruned(self._graph.largest(self._scores, self.n_edges))

    @property
    def edges(self) -> list[str]:
        """Those of the `n_edges` largest edges that lie on a path from the input to the end."""
        return [self._graph.name(*edge) for edge in self._graph.ranked(self._scores, self._kept)]

    @property
    def nodes(self) -> list[str]:
        """The input, heads and MLPs that `edges` join, in order, and then the circuit's end."""
        senders = [self._graph.senders[each] for each in np.flatnonzero(self._kept.any(axis=0))]
        return [*senders, self._graph.end] if senders else []

    def resized(self, n_edges: int) -> Circuit:
        """The circuit of the `n_edges` largest edges, from the same scores."""
        size = self._graph.checked_size(n_edges)
        circuit = with_origin(
            replace(self, n_edges=size), self.origin.changed({}, {"n_edges": size}, {})
        )
        vars(circuit)["_graph"] = self._graph
        return circuit

    @with_options
    def on(
        self, clean: Prompts, corrupt: Prompts, *, metric: AnyMetric, **options: Unpack[Options]
    ) -> Circuit:
        """The same scores and edges, to be run on other pairs, such as held-out ones.

        `clean`, `corrupt` and `metric` are as in `find_circuit`, but the metric may be a function
        of your own. The `options` are those of any job.
        """
        model, name = self._require_model(), name_of(metric)
        good, bad, measures = measured_pairs(model, clean, corrupt, metric)
        pairs = pairs_of(model, good, bad, measures)
        if (sink := Sink.of(model, site_of(measures))) != self._sink:
            own, other = (each.site if each else "the logits" for each in (self._sink, sink))
            raise EmberError(f"this circuit ends at {own}, so its metric cannot read {other}")
        found = run_circuits(model, self._graph, pairs, [], **options)
        metrics = {"held_out_metric": describe_metric(name, measures)}
        origin = self.origin.changed({"held_out_clean": good, "held_out_corrupt": bad}, {}, metrics)
        origin.spellings.learn(origin.mentioned_ids())
        circuit = replace(
            self, metric=name, clean=found["clean"], corrupt=found["corrupt"], _pairs=pairs
        )
        return with_origin(circuit, origin)

    @with_options
    def run(self, edges: Iterable[str] | None = None, **options: Unpack[Options]) -> Doubles:
        """Run the model with every edge corrupted but the circuit's.

        Args:
            edges: The names of the edges to keep in place of the circuit's own.
            **options: Those of any job.

        Returns:
            Each pair's metric, [pairs].
        """
        values: Doubles = self._run([self._named(edges)], options)[:, 0]
        return values

    @overload
    def faithfulness(
        self,
        n_edges: int | None = None,
        *,
        edges: Iterable[str] | None = ...,
        **options: Unpack[Options],
    ) -> float: ...
    @overload
    def faithfulness(self, n_edges: Iterable[int], **options: Unpack[Options]) -> list[float]: ...
    @with_options
    def faithfulness(
        self,
        n_edges: int | Iterable[int] | None = None,
        *,
        edges: Iterable[str] | None = None,
        **options: Unpack[Options],
    ) -> float | list[float]:
        """Run the circuit, and place its mean metric between the corrupt (0) and the clean (1).

        It is refused if pairs whose gaps have opposite signs cancel each other.

        Args:
            n_edges: Another size to run, or a list of sizes, which gives a list.
            edges: A circuit of your own, by its edges' names.
            **options: Those of any job.
        """
        if n_edges is not None and edges is not None:
            raise EmberError("give either n_edges or edges, not both")
        gap = self._gap()
        if n_edges is None:
            circuits = [self._named(edges)]
        elif isinstance(n_edges, Iterable) and is_many(n_edges):
            circuits = [self.resized(size)._kept for size in n_edges]
        else:
            circuits = [self.resized(whole_number("n_edges", n_edges, 0))._kept]
        values = self._run(circuits, options)
        shares = [float((np.mean(each) - self.corrupt.mean()) / gap) for each in values.T]
        return shares if is_many(n_edges) else shares[0]

    def _gap(self) -> float:
        if why := cancellation(self.metric, self.clean, self.corrupt):
            raise EmberError(f"{why}. `run` gives the circuit's metric on each pair")
        if not (gap := float(self.clean.mean() - self.corrupt.mean())):
            raise EmberError(
                f"the clean and corrupt prompts have the same mean {self.metric}, so there is "
                "nothing to be faithful to"
            )
        return gap

    @with_options
    def validate(
        self,
        clean: Prompts,
        corrupt: Prompts,
        *,
        metric: AnyMetric,
        sizes: int | Iterable[int] | Literal["mib"] | None = None,
        random: int = 20,
        seed: int = 0,
        **options: Unpack[Options],
    ) -> Validation:
        """Run the circuit at several sizes on held-out pairs, beside random circuits.

        Args:
            clean: Prompts that did not choose the circuit. Eight or more give a sound interval.
            corrupt: For each clean prompt, one with as many tokens.
            metric: As in `find_circuit`, but it may be a function of your own.
            sizes: How many of the largest edges each circuit takes. By default, from a quarter of
                `n_edges` to five times it. "mib" is that benchmark's ten, up to all the edges.
            random: How many random circuits of the same pruned size each is set against.
            seed: The seed of those.
            **options: Those of any job.

        Returns:
            A `Validation`, with `faithfulness`, `interval()`, `random` and the curve as its figure.
        """
        graph, listed = self._graph, sizes_of(self._graph, self.n_edges, sizes)
        random, seed = whole_number("random", random, 0), whole_number("seed", seed, 0)
        brief: Json = {k: x for k, x in options.items() if not k.startswith("checkpoint")}
        held_out = self.on(clean, corrupt, metric=metric, **brief)
        held_out._gap()  # This refuses a useless gap before the long runs.
        own = [np.flatnonzero(self.resized(size)._kept) for size in listed]
        controls = random_circuits(graph, list(map(len, own)), random, seed)
        model, pairs = self._require_model(), list(held_out._pairs)
        values = run_circuits(model, graph, pairs, own + controls, **options)["values"]
        read, n_before = held_out.origin.prompts, self.origin.n_prompts
        firsts = families(*(read[side] + read[f"held_out_{side}"] for side in ("clean", "corrupt")))
        checked = Validation(
            metric=held_out.metric,
            sizes=listed,
            connected=list(map(len, own)),
            random_connected=np.array([*map(len, controls)], np.int64).reshape(len(own), random),
            n_model_edges=graph.n_edges,
            n_seen=sum(first < n_before for first in firsts[n_before:]),
            clean=held_out.clean,
            corrupt=held_out.corrupt,
            values=values[:, : len(own)].copy(),
            random_values=values[:, len(own) :].reshape(len(pairs), len(own), random).copy(),
        )
        origin = held_out.origin.changed({}, {"sizes": listed, "random": random, "seed": seed}, {})
        origin.job = "validate_circuit"
        return with_origin(checked, origin)

    def _named(self, edges: Iterable[str] | None) -> EdgeSet:
        if edges is None:
            return self._kept
        if not is_many(edges):
            raise EmberError(f"edges must be a list of names such as 'm0->logits', not {edges!r}")
        return self._graph.pruned(self._graph.edge_set(edges))

    def _run(self, circuits: list[EdgeSet], options: Options) -> Doubles:
        """Each pair's metric in each circuit, [pairs, circuits]."""
        model, pairs = self._require_model(), list(self._pairs)
        listed = list(map(np.flatnonzero, circuits))
        return run_circuits(model, self._graph, pairs, listed, **options)["values"]

    def _described(self) -> Json:
        info, nodes = self._graph.info, set(self.nodes)
        sizes = {"n_layers": info.n_layers, "n_heads": info.n_heads, "d_model": info.hidden_size}
        return {
            "schema_version": 1,
            **{name: getattr(self, name) for name in ("metric", "method", "steps", "n_edges")},
            "cfg": sizes | {"parallel_attn_mlp": self._is_parallel},
            "nodes": {name: {"in_graph": name in nodes} for name in self._senders}
            | {self._graph.end: {"in_graph": True}},
        }

    def _edges(self) -> Iterator[Json]:
        for part in self._tables(mean=False):
            rows = part.rows()
            yield {name: {"score": x, "in_graph": kept} for name, _, _, x, kept, *_ in rows}

    def to_graph(self) -> Json:
        """Every score, and what is in the circuit, in the layout of EAP-IG's JSON files."""
        claim_memory(
            _EDGE_BYTES * self._graph.n_edges, "the edges as a dict, unlike in save_graph,"
        )
        edges = {name: edge for part in self._edges() for name, edge in part.items()}
        return self._described() | {"edges": edges}

    def save_graph(self, path: str | os.PathLike[str]) -> None:
        """Write `to_graph` to `path` as JSON, which EAP-IG's `Graph.from_json` reads."""
        write_json_in_parts(as_path(path), self._described(), "edges", "{}", self._edges())
        if self._sink:
            warn(f"this circuit ends at {self._sink.site}, so EAP-IG cannot read its graph")
        elif self._convolutions:
            warn("this model's convolutions have one head each, so EAP-IG cannot read its graph")
        elif self._n_kv_heads != self._graph.info.n_heads:
            warn(
                "this model's heads share keys and values, whose edges have names such as "
                "input->a0.kv0<k>. EAP-IG has no such edges, and cannot read this graph"
            )

    def _effect(self) -> Labelled:
        cells = np.where(self._graph.all_edges, self._scores, np.nan).T
        axes = Axis("", self._senders), Axis("", self._receivers)
        return Labelled(cells, axes, "score", "edge's score", joint="->", sample=self._moments)

    @property
    def _moments(self) -> Moments | None:
        """The scores' means and deviations, as [senders, receivers] like `_effect`."""
        if self._deviations is None:
            return None
        return Moments(self._scores.T, self._deviations.T, self.origin.n_prompts)

    def _task(self) -> tuple[str, float]:
        """The metric that the edges were scored by, and its clean mean less its corrupt one."""
        if _prefix(self.origin):
            # `on` has replaced the metric and the pairs. The edges into the last node estimate what
            # corruption changes.
            return self.origin.arguments.metrics["metric"]["name"], -float(self._scores[-1].sum())
        return self.metric, float(self.clean.mean() - self.corrupt.mean())

    def _views(self) -> list[View]:
        return self._views_with_edges(DRAWN_EDGES)

    def _views_with_edges(self, n_edges: int) -> list[View]:
        metric, gap = self._task()
        title = f"{self.method.upper()} circuit for the {metric}"
        edges = self._largest("The largest edges")
        if not self._kept.any():
            note = f"This circuit has no path {self._graph.course} to draw."
            return [Table({}, title, note), edges]
        return [network_of(self._graph, self._scores, self._kept, gap, title, n_edges), edges]

    def _rows(self, edges: NDArray[np.intp]) -> Table:
        receivers, senders = edges.T
        table = Table.of(
            edge=map(self._graph.name, receivers.tolist(), senders.tolist()),
            sender=column_of(self._senders)[senders],
            receiver=column_of(self._receivers)[receivers],
            score=self._scores[receivers, senders],
            in_circuit=self._kept[receivers, senders],
        )
        if (moments := self._moments) is None:
            return table
        cells = senders * len(self._receivers) + receivers
        return table.bounded(Interval(*moments.ends(SHOWN_LEVEL, cells)))

    def _tables(self, mean: bool) -> Iterable[Table]:
        ranked = self._graph.ranked(self._scores, self._graph.all_edges)
        return map(self._rows, np.split(ranked, range(ROWS_AT_ONCE, len(ranked), ROWS_AT_ONCE)))

    def _top(self, k: int) -> Table:
        every = self._graph.all_edges
        return self._rows(np.argwhere(every)[largest(self._scores[every], k)])


def _prefix(origin: Origin) -> str:
    """The prefix of the names under which the circuit's own pairs and metric are recorded."""
    return "held_out_" if "held_out_clean" in origin.prompts else ""
