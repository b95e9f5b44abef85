"""The variants of a patching or ablation sweep: one for each layer and head, neuron or position.

An expert counts as a neuron of the site `expert_weights`.
"""

import copy
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Event, Experiment, Model, ModelInfo, Site
from ember.errors import indices_in, one_of
from ember.experiments import AnyExperiment, Job, PerPrompt
from ember.formats.json_files import Json
from ember.research.arrays import Doubles, Floats
from ember.research.means import Mean
from ember.research.measures import Measure, Reading, wanted_ids
from ember.research.prompts import groups, reader_of, require_one_length
from ember.research.sweeps import Built, Recipe, Variants, answers_of, describe_prompts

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
Positions = int | Iterable[int] | PerPrompt[int | Iterable[int]] | None

BY_HEAD = {"heads": "heads", "queries": "query", "keys": "key", "values": "value"}
BY_POSITION = {"residual": "before_layer", "attention": "after_attention", "mlp": "after_mlp"}
_BY_NUMBER = {"neurons": "neurons", "experts": "expert_weights", "features": "features"}
STAGES = BY_HEAD | _BY_NUMBER | BY_POSITION


def column_name(over: str) -> str:
    """What a column of the sweep stands for."""
    return "position" if over in BY_POSITION else "head" if over in BY_HEAD else over[:-1]


class _Source(NamedTuple):
    """For each of a shard's prompts: the new values at each site, and the positions to change."""

    values: list[dict[Site, Floats]]
    positions: list[list[int]] | None
    by_position: bool


@dataclass(frozen=True)
class _Cell(Experiment):
    """A sweep shows a variant one whole prompt at a time."""

    site: Site
    column: int
    source: _Source
    any_order = True

    def sites(self, model: ModelInfo) -> list[str]:
        return [self.site]

    def on_site(self, event: Event, values: Floats) -> None:
        prompt, (each, positions, by_position) = int(event.sequences[0]), self.source
        new = each[prompt][self.site]
        rows: Any = slice(len(new)) if positions is None else positions[prompt]
        where = rows[self.column] if by_position else (rows, self.column)
        values[where] = new[where]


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
    sites, logits = list(dict.fromkeys(site for site, _ in cells)), None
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
    return Built([_Cell(site, column, source) for site, column in cells], logits)


class Cells(Variants):
    """One variant for each layer and column. It writes zeros, the `donors`' values or `means`."""

    def __init__(
        self,
        model: Model,
        over: str,
        prompts: list[list[int]],
        layers: int | Iterable[int] | None,
        positions: Positions,
    ) -> None:
        one_of("over", over, tuple(STAGES))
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
        self._lengths = list(map(len, prompts))
        if self._by_position and positions is None:
            why = f"a sweep over {over!r} has a column for each position"
            require_one_length(model, prompts, why)
            positions = range(len(prompts[0]))
        #: For each prompt, the positions to change, counted from 0. None means all.
        self.chosen = None if positions is None else reader_of(model).positions(positions, prompts)
        #: The first prompt's, for a sweep by position.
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
        self._cells = [
            (site, column) for site, n in zip(self.sites, sizes, strict=True) for column in range(n)
        ]
        self.donors: list[list[int]] | None = None
        self.means: dict[Site, Mean] = {}

    def __len__(self) -> int:
        return len(self._cells)

    def recipe(self, prompts: range, variants: Sequence[int]) -> Recipe:
        own, cells = slice(prompts.start, prompts.stop), [self._cells[index] for index in variants]
        means = {site: self.means[site] for site, _ in cells if self.means}
        positions, donors = (each and each[own] for each in (self.chosen, self.donors))
        lengths = self._lengths[own]
        return partial(_build, cells, lengths, positions, self._by_position, donors, means)

    def describe(self) -> object:
        arrays = (each for mean in self.means.values() for each in mean[:2] if each is not None)
        means = [hashlib.sha256(each.tobytes()).hexdigest() for each in arrays]
        donors = describe_prompts(self.donors or ()), self.donors_are_clean
        return [self.sites, self._by_position, self.chosen, donors, means]

    @property
    def places(self) -> list[tuple[int, int]]:
        """Each cell's layer and column."""
        return [(site.layer or 0, column) for site, column in self._cells]

    @property
    def settings(self) -> Json:
        """For a result's origin."""
        return {"layers": self.layers, "positions": self.chosen}

    def marked(self, cells: NDArray[np.bool_]) -> list[int]:
        row_of = {layer: row for row, layer in enumerate(self.layers)}
        return [i for i, (layer, column) in enumerate(self.places) if cells[row_of[layer], column]]

    def only(self, indices: list[int]) -> Self:
        some = copy.copy(self)
        some._cells = [self._cells[index] for index in indices]
        return some

    def live(
        self, model: Model, prompts: list[list[int]], measures: list[Measure], job: Job
    ) -> list[int]:
        """In a sweep over features, the cells that can matter: an old or a new value is not 0."""
        live = {site: np.zeros(model.site_shape(site)[0] or 0, bool) for site in self.sites}
        for site, mean in self.means.items():
            live[site] |= mean.rows(2).any(axis=0)
        job.begin(prompts, answers_of(measures))
        for ids in filter(None, (prompts, self.donors)):
            for group in groups(model, ids, sharing=False):
                own = slice(group.start, group.stop)
                reading = Reading(measures[own], wanted_ids(measures[own]))
                runs = reading.runs(model, ids[own], [], job.part(group), self.sites)
                for number, run in zip(group, runs, strict=True):
                    rows = slice(None) if self.chosen is None else self.chosen[number]
                    for site, values in run.captures.items():
                        live[site] |= values[rows].any(axis=0)
        found: list[int] = np.flatnonzero(np.concatenate(list(live.values()))).tolist()
        return found

    def totals(self, prompt: int, terms: dict[Site, Doubles]) -> Doubles:
        """For each cell, the sum of a site's terms over the values that the cell would change."""
        sums = []
        for site in self.sites:
            rows = terms[site] if self.chosen is None else terms[site][self.chosen[prompt]]
            by_column = rows if self._by_position else rows.sum(axis=0)
            sums.append(by_column.reshape(len(by_column), -1).sum(axis=1))
        return np.concatenate(sums)

    def grid(self, values: Doubles) -> Json:
        """A result's fields that say where its values are. `values` is [prompts, cells]."""
        grid = np.full((len(values), len(self.layers), len(self.columns)), np.nan)
        row_of = {site: self.layers.index(site.layer or 0) for site in self.sites}
        rows, columns = zip(*((row_of[site], column) for site, column in self._cells), strict=True)
        grid[:, rows, columns] = values
        return {
            "over": self._over,
            "values": grid,
            "layers": self.layers,
            "columns": self.columns,
            "positions": self.positions,
        }
