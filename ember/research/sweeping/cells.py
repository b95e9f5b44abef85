"""The variants of a patching or ablation sweep: one for each layer and head, neuron or position.

An expert counts as a neuron of the site `expert_weights`.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Event, Experiment, Model, ModelInfo, Site
from ember.api.access import reader_of, with_ngrams
from ember.api.prompts import Positions as GivenPositions
from ember.errors import indices_in
from ember.experiments import AnyExperiment, PerPrompt
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, Stored
from ember.research.jobs.means import Mean, require_one_length
from ember.research.measures import Measure, Reading, reaching
from ember.research.runner.checkpoint import describe_prompts
from ember.research.runner.items import Work
from ember.research.runner.runner import Ids, Runner, Stage
from ember.research.sweeping.variants import Built, Measured, Recipe, Variants, measure_variants

Over = Literal[
    "heads",
    "queries",
    "keys",
    "values",
    "neurons",
    "experts",
    "features",
    "residual",
    "attention",
    "mlp",
]
Layers = Annotated[int | Iterable[int] | None, Stored(list[int])]


class _Recorded(PerPrompt[list[int]]):
    """Positions from a file. Those of a slice or a role may go on into a prompt's answer."""


Positions = Annotated[
    GivenPositions, Stored(Annotated[list[list[int]], Axes("item")] | None, _Recorded)
]

BY_HEAD = {"heads": "heads", "queries": "query", "keys": "key", "values": "value"}
BY_POSITION = {"residual": "before_layer", "attention": "after_attention", "mlp": "after_mlp"}
_BY_NUMBER = {"neurons": "neurons", "experts": "expert_weights", "features": "features"}
STAGES = BY_HEAD | _BY_NUMBER | BY_POSITION


def column_name(over: str) -> str:
    """What a column of the sweep stands for."""
    return "position" if over in BY_POSITION else "head" if over in BY_HEAD else over[:-1]


class _Source(NamedTuple):
    """For each of a batch's prompts: the new values at each site, and the positions to change."""

    values: list[dict[Site, Floats]]
    positions: list[list[int]] | None
    by_position: bool


@dataclass(frozen=True)
class _Cell(Experiment):
    """One cell's variant. It sees one prompt at a time, from `earliest_position` or before."""

    at: tuple[Site, ...]
    column: int
    source: _Source
    any_order = _is_embers = True

    def sites(self, model: ModelInfo) -> list[str]:
        return list(self.at)

    def _positions(self, prompt: int) -> list[int] | None:
        chosen = self.source.positions[prompt] if self.source.positions else None
        return [chosen[self.column]] if chosen and self.source.by_position else chosen

    def earliest_position(self, prompt: int) -> int:
        return min(self._positions(prompt) or [0])

    def on_site(self, event: Event, values: Floats) -> None:
        prompt = int(event.sequences[0])
        new, chosen = self.source.values[prompt][event.site], self._positions(prompt)
        columns = slice(None) if self.source.by_position else self.column
        if chosen is None:
            values[: len(new), columns] = new[:, columns]
        elif len(chosen) == 1:  # A list as an index takes several times as long.
            values[chosen[0] - event.positions[0], columns] = new[chosen[0], columns]
        else:
            values[chosen - event.positions[0], columns] = new[chosen, columns]


def _build(
    cells: list[tuple[Site, int]],
    lengths: list[int],
    positions: list[list[int]] | None,
    by_position: bool,
    donors: list[list[int]] | None,
    means: dict[Site, Mean],
    model: Model,
    reading: Reading,
    background: AnyExperiment,
) -> Built:
    sites = reaching(
        model, with_ngrams(model, *dict.fromkeys(at for at, _ in cells)), reading.measures
    )
    logits = None
    if donors is not None:
        runs = list(reading.runs(model, donors, [], background, sites))
        values, logits = [run.captures for run in runs], [run.logits for run in runs]
    else:
        n_rows = [
            n + len(each.continuation) for n, each in zip(lengths, reading.measures, strict=True)
        ]
        zeros = {
            site: Mean(np.zeros([n or 0 for n in model.site_shape(site)], np.float32))
            for site in sites
        }
        values = [{site: (zeros | means)[site].rows(n) for site in sites} for n in n_rows]
    source = _Source(values, positions, by_position)
    changed = {at: tuple(x for x in with_ngrams(model, at) if x in sites) for at in sites}
    return Built(
        [_Cell(changed[at], column, source) if at in sites else None for at, column in cells],
        logits,
    )


class Cells(Variants):
    """One variant for each layer and column. It writes zeros, the `donors`' values or `means`."""

    def __init__(
        self, run: Runner, over: Over, prompts: Ids, layers: Layers, positions: Positions
    ) -> None:
        model, self._run, self.prompts = run.model, run, prompts
        n_layers, self._over, self._by_position = model.info.n_layers, over, over in BY_POSITION
        if over == "features" and not model.saes:
            raise EmberError("this model has no features: splice an SAE in, with splice or --sae")
        if over == "features" and layers is None:
            layers = [sae.layer for sae in model.saes]
        self.layers = indices_in("layer", range(n_layers) if layers is None else layers, n_layers)
        names = (f"{layer}:{STAGES[over]}" for layer in self.layers)
        self.sites = [Site(name) for name in names if name in model.sites]
        if not self.sites:
            model.expand_sites([f"*:{STAGES[over]}"])  # If no layer has the stage, this says why.
            raise EmberError(f"layers {self.layers} have no {over} of their own")
        if self._by_position and positions is None:
            why = f"a sweep over {over!r} has a column for each position"
            require_one_length(model, prompts, why)
            positions = range(len(prompts[0]))
        #: For each prompt, the positions to change, counted from 0. None means all.
        self.chosen = None if positions is None else self._select(positions)
        #: In a sweep by position, the first prompt's positions.
        self.positions = None
        if self._by_position and self.chosen:
            if len(counts := sorted(set(map(len, self.chosen)))) > 1:
                raise EmberError(f"each prompt needs as many positions as the others, not {counts}")
            self.positions = self.chosen[0]
            self.columns = model.tokenizer.labels(prompts[0][at] for at in self.positions)
            sizes = [len(self.columns)] * len(self.sites)
        else:
            sizes = [model.site_shape(site)[0] or 0 for site in self.sites]
            self.columns = list(map(str, range(max(sizes))))
        #: For each cell, the index of its site and its column.
        self._cells = np.argwhere(np.arange(max(sizes)) < np.array(sizes)[:, None])
        self.donors: Ids | None = None
        self.means: dict[Site, Mean] = {}
        run.used(layers=self.layers, positions=self.chosen)

    def _select(self, positions: Positions) -> list[list[int]]:
        """Each prompt's positions. An answer's count for a head or a neuron, but get no columns."""
        run, prompts = self._run, self.prompts
        answers = [] if self._by_position else run.answers
        if isinstance(positions, _Recorded) and answers:
            prompts = [[*ids, *answer] for ids, answer in zip(prompts, answers, strict=True)]
        chosen = reader_of(run.model).positions(positions, prompts, answers)
        if "corrupt" in run.recorded:
            run.require_same_roles(run.recorded["clean"], run.recorded["corrupt"], positions)
        return chosen

    def __len__(self) -> int:
        return len(self._cells)

    def cells(self, variants: Sequence[int]) -> list[tuple[Site, int]]:
        return [(self.sites[site], column) for site, column in self._cells[variants].tolist()]

    def held_sites(self, variants: Sequence[int]) -> Sequence[Site]:
        sites = (self.sites[site] for site in set(self._cells[variants, 0].tolist()))
        return with_ngrams(self._run.model, *sites)

    def recipe(self, prompts: list[int], variants: Sequence[int]) -> Recipe:
        cells = self.cells(variants)
        means = {site: self.means[site] for site in self.held_sites(variants) if self.means}
        positions, donors = (
            each and [each[n] for n in prompts] for each in (self.chosen, self.donors)
        )
        lengths = [len(self.prompts[number]) for number in prompts]
        return partial(_build, cells, lengths, positions, self._by_position, donors, means)

    def describe(self) -> object:
        arrays = (each for mean in self.means.values() for each in mean[:2] if each is not None)
        means = [hex_sha256(each.tobytes()) for each in arrays]
        donors = describe_prompts(self.donors or ()), self.donors_are_clean
        return [self.sites, self._by_position, self.chosen, donors, means]

    def only(self, indices: Sequence[int] | NDArray[np.intp]) -> Self:
        some = copy.copy(self)
        some._cells = self._cells[indices]
        return some

    def _in_grid(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Each cell's row and column in the result."""
        rows = np.array([self.layers.index(site.layer or 0) for site in self.sites])
        return rows[self._cells[:, 0]], self._cells[:, 1]

    def measured(self, measures: list[Measure]) -> Measured:
        """Measure the cells. A feature that is 0 before and after its edit needs no run."""
        run, wanted = self._run, self._run.wanted
        if self._over != "features":
            return measure_variants(run, self.prompts, measures, self, self._marked(wanted))
        some = self.only(live := self._live(measures))
        found = measure_variants(run, self.prompts, measures, some, some._marked(wanted))
        values = np.repeat(found.baseline[:, None], len(self), axis=1)
        values[:, live] = found.values
        return found._replace(values=values)

    def _marked(self, wanted: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
        """Turn `wanted` from [prompts, layers, columns] into [prompts, cells]."""
        if wanted is None:
            return None
        if wanted.shape[1:] != (len(self.layers), len(self.columns)):
            raise EmberError("the sweep has other layers or columns here than in the result")
        marked = wanted[:, *self._in_grid()]
        # A drawn cell that is no variant still needs its prompt's baseline.
        marked[:, 0] |= wanted.any(axis=(1, 2)) & ~marked.any(axis=1)
        return marked

    def _live(self, measures: list[Measure]) -> NDArray[np.intp]:
        """The features whose old or new value is not 0, or else just the first."""
        nothing = [None] * len(measures)
        data = list(zip(measures, self.donors or nothing, self.chosen or nothing, strict=True))
        items = self._run.items(self.prompts, self.sites, data, copies=2, answers=self._run.answers)
        stage = Stage(
            partial(_active, self.sites), "finding features", sharing=False, is_aside=True
        )
        counts = self._run.summed(stage, items)
        for site, mean in self.means.items():
            counts[site] += mean.rows(2).any(axis=0)
        live = np.flatnonzero(np.concatenate([counts[site] for site in self.sites]))
        return live if len(live) else np.zeros(1, np.intp)

    def grid(self, values: Doubles) -> Json:
        """A result's fields that say where its values are. `values` is [prompts, cells]."""
        shape = len(values), len(self.layers), len(self.columns)
        if len(self) == shape[1] * shape[2]:
            grid = values.reshape(shape)
        else:
            grid = self._run.full(shape, np.nan)
            grid[:, *self._in_grid()] = values
        fields = {"over": self._over, "metric": self._run.metric_name, "values": grid}
        return fields | {
            "layers": self.layers,
            "columns": self.columns,
            "positions": self.positions,
        }


def _active(sites: list[Site], work: Work) -> list[dict[Site, Any]]:
    """For each prompt and site, which features are active in it or in its donor."""
    measures, donors, positions = zip(*work.data, strict=True)
    found: list[dict[Site, Any]] = [dict.fromkeys(sites, False) for _ in work.items]
    for prompts in [work.prompts, list(donors)] if donors[0] else [work.prompts]:
        runs = Reading.of(measures).runs(work.model, prompts, [], work.experiment, sites)
        for own, rows, run in zip(found, positions, runs, strict=True):
            for site, values in run.captures.items():
                own[site] = own[site] | values[rows or slice(None)].any(axis=0)
    return found
