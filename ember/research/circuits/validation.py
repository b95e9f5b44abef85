"""A circuit's faithfulness on held-out pairs, beside that of random circuits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from ember import EmberError
from ember.backends.capacity import claim_memory
from ember.display import About, Axis, Curve, Curves, Labelled, Table, View, counted
from ember.errors import is_many, one_of, whole_number
from ember.intervals import Interval, Sample
from ember.plan.values import Doubles
from ember.records.fields import Axes, Count, DamagedResult, Labels
from ember.records.origin import Origin
from ember.records.result import Result, origin_of
from ember.research.circuits.graph import EdgeList, Graph

#: The sizes of the Mechanistic Interpretability Benchmark, in thousandths of all edges.
_MIB_SHARES = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
_MULTIPLES = (0.25, 0.5, 1, 2, 5)


def mib_sizes(n_edges: int) -> list[int]:
    return [n_edges * share // 1000 for share in _MIB_SHARES]


def sizes_of(graph: Graph, n_edges: int, given: object) -> list[int]:
    """The sizes that were asked for, or else some around `n_edges`."""
    if given is None:
        return sorted({min(int(n_edges * each), graph.n_edges) for each in _MULTIPLES})
    if isinstance(given, str):
        one_of("sizes, unless they are numbers,", given, ("mib",))
        return mib_sizes(graph.n_edges)
    sizes = [whole_number("each of sizes", x, 0) for x in (given if is_many(given) else [given])]
    if not sizes:
        raise EmberError("sizes must hold at least one number of edges")
    return list(map(graph.checked_size, sizes))


def random_circuits(graph: Graph, sizes: list[int], count: int, seed: int) -> list[EdgeList]:
    """For each of the pruned `sizes` in turn, `count` circuits that just reach it.

    Pruning leaves next to nothing of as many edges drawn at random. So a control is the shortest
    start of a shuffle of all edges whose pruned size is enough. One shuffle serves all sizes.
    """
    claim_memory(8 * count * sum(sizes), f"{count:,} random circuits of each size")
    draws = np.random.RandomState(np.random.MT19937(seed))
    turns = np.full(graph.all_edges.shape, graph.n_edges, np.int32)
    by_size = [list[EdgeList]() for _ in sizes]
    for _ in range(count):
        turns[graph.all_edges] = draws.permutation(graph.n_edges)
        joined = graph.joined(turns, graph.n_edges)
        in_order = np.sort(joined, axis=None)
        for own, size in zip(by_size, sizes, strict=True):
            own.append(np.flatnonzero(joined <= (in_order[size - 1] if size else -1)))
    return [circuit for own in by_size for circuit in own]


@dataclass(frozen=True, eq=False)
class Validation(Result):
    """What `Circuit.validate` returns. `interval()` is that of `faithfulness`, over the pairs.

    Attributes:
        metric: The metric's name.
        sizes: How many of the largest edges were taken for each circuit.
        connected: How many of those lie on a path from the input to the logits, [sizes].
        random_connected: The same for each random circuit, [sizes, controls].
        n_model_edges: The number of all the model's edges.
        n_seen: How many of the pairs have a clean prompt that also chose the circuit.
        clean: Each clean prompt's metric in the whole model, [pairs].
        corrupt: Each corrupt prompt's, [pairs].
        values: The metric in each circuit, [pairs, sizes].
        random_values: The metric in each random circuit, [pairs, sizes, controls].
    """

    metric: str
    sizes: Annotated[list[int], Labels("size")]
    connected: Annotated[list[int], Axes("size", column="connected")]
    random_connected: Annotated[NDArray[np.int64], Axes("size", "")]
    n_model_edges: Count
    n_seen: int
    clean: Annotated[Doubles, Axes("pair")]
    corrupt: Annotated[Doubles, Axes("pair")]
    values: Annotated[Doubles, Axes("pair", "size")]
    random_values: Annotated[Doubles, Axes("pair", "size", "")]

    def _completed(self, origin: Origin) -> Self:
        if len(self.clean) != (n_pairs := len(origin.prompts["held_out_clean"])):
            raise DamagedResult("clean", f"it has {len(self.clean)} entries, for {n_pairs} pairs")
        if self.random_values.shape[1:] != self.random_connected.shape:
            raise DamagedResult("random_values", "it does not fit random_connected")
        return self

    def _shares(self, values: Doubles) -> Doubles:
        # With the pairs last, each mean has the bits that `Circuit.faithfulness` gives.
        means = np.ascontiguousarray(np.moveaxis(values, 0, -1)).mean(axis=-1)
        shares: Doubles = (means - self.corrupt.mean()) / (self.clean.mean() - self.corrupt.mean())
        return shares

    @property
    def faithfulness(self) -> Doubles:
        """[sizes]: each circuit's mean metric, between the corrupt (0) and the clean (1)."""
        return self._shares(self.values)

    @property
    def random(self) -> Doubles:
        """[sizes, controls]: the faithfulness of the random circuits."""
        return self._shares(self.random_values)

    @property
    def p_value(self) -> Doubles:
        """[sizes]: the share of all circuits of a size, itself included, that reach each one."""
        n_reaching = (self.random >= self.faithfulness[:, None]).sum(axis=1)
        shares: Doubles = (1 + n_reaching) / (1 + self.random.shape[1])
        return shares

    def _area(self, heights: Doubles) -> float:
        if self.sizes != mib_sizes(self.n_model_edges):
            raise EmberError('CPR and CMD are areas over the sizes of validate(..., sizes="mib")')
        return float((np.diff(_MIB_SHARES) * (heights[1:] + heights[:-1])).sum() / 2000)

    @property
    def cpr(self) -> float:
        """MIB's circuit performance ratio: the area under the faithfulness."""
        return self._area(self.faithfulness)

    @property
    def cmd(self) -> float:
        """MIB's circuit-model distance: the area between the faithfulness and 1."""
        return self._area(np.abs(1 - self.faithfulness))

    def _samples(self) -> dict[str, Sample]:
        gaps, corrupt = self.clean - self.corrupt, self.corrupt[:, None]
        return {
            "faithfulness": Sample(self.values - corrupt, gaps),
            "random": Sample(self.random_values - corrupt[..., None], gaps),
        }

    def _effect(self) -> Labelled:
        own = self._on(self.faithfulness, "size").named("faithfulness", "held-out faithfulness")
        return replace(own, sample=self._samples()["faithfulness"])

    def _columns(self, effect: Labelled) -> dict[str, Any]:
        columns = super()._columns(effect)
        if self.random.size:
            columns |= {"random_mean": self.random.mean(axis=1)}
            columns |= {"random_best": self.random.max(axis=1), "p_value": self.p_value}
        return columns

    def _about(self) -> About:
        origin, data = origin_of(self), counted(len(self.clean), "pair")
        found_on = f", edges chosen on {counted(origin.n_prompts, 'pair')}" if origin else ""
        return self._source(f"run on {data}{found_on}", prompts=False)

    def _title(self) -> str:
        return f"Faithfulness to the {self.metric}{'' if self.n_seen else ', on held-out pairs'}"

    def _note(self) -> str:
        if not self.n_seen:
            return ""
        return f"{self.n_seen} of these pairs also chose the circuit, and so are not held out."

    def _views(self) -> list[View]:
        order = np.argsort(self.sizes, kind="stable")
        own, random = self._effect(), self.random[order]
        curves = [Curve("circuit", own.values[order], own.bounds(order), "95% interval")]
        if n_controls := random.shape[1]:
            spread = Interval(random.min(axis=1), random.max(axis=1))
            band = f"range of {n_controls}"
            curves.append(Curve("random circuits", random.mean(axis=1), spread, band, True))
        sizes, guides = sorted(self.sizes), {"clean run": 1.0, "corrupt run": 0.0}
        axis = Axis.numbered("largest edges", sizes)
        figure = Curves(self._title(), "faithfulness", axis, curves, sizes, guides, self._note())
        others = own.rows(order, self._columns(own)).columns
        return [figure, Table(own.rows(order).columns | others, "By size")]
