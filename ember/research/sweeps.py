"""Patching and ablation sweeps: one edit at a time, over every head or every position."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, one_of
from ember.api.model import Model
from ember.plan.sites import Site
from ember.research import plots
from ember.research.cluster import Scheduler, run_shards
from ember.research.means import FIRST_POSITIONS, FirstPosition, Mean, means_of
from ember.research.metrics import AnyMetric, Measure, measured, measures, name_of, wanted_ids
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups, require_one_length, shown, token_lists
from ember.backends.protocol import Floats
from ember.runtime.variants import Baselines, Variant

Doubles = NDArray[np.float64]
Over = Literal["heads", "queries", "keys", "values", "residual", "attention", "mlp"]

BY_HEAD = {"heads": "heads", "queries": "query", "keys": "key", "values": "value"}
BY_POSITION = {"residual": "before_layer", "attention": "after_attention", "mlp": "after_mlp"}
ABLATIONS = ("zero", "mean", "position_mean")
DIRECTIONS = ("denoise", "noise")

# Tokens in a shard. Their variants fill the passes, and each variant in flight holds a cache page.
_SHARD_ROWS = 40


@dataclass(frozen=True, eq=False)
class _Grid:
    """`values` is the metric, [prompts, layers, heads or positions].

    `columns` are the heads' numbers, or the first prompt's tokens. A cell that does not exist,
    such as a key of a layer that shares another's, is NaN.
    """

    over: str
    metric: str
    columns: list[str]
    values: Doubles = field(repr=False)

    def _draw(self, cells: Doubles, title: str, legend: str, path: plots.Target) -> plots.Figure:
        axis = "head" if self.over in BY_HEAD else "position"
        labels = self.columns if axis == "head" else plots.numbered(self.columns)
        return plots.layer_map(cells, labels, axis, title, legend, path)


@dataclass(frozen=True, eq=False)
class PatchSweep(_Grid):
    """`clean` and `corrupt` are each pair's metric without a patch."""

    direction: str
    clean: Doubles
    corrupt: Doubles

    @property
    def recovered(self) -> Doubles:
        """[layers, columns], from the means over the pairs: 0 is corrupt, and 1 is clean."""
        return _share(self.values.mean(axis=0), self.clean.mean(), self.corrupt.mean())

    @property
    def recovered_by_prompt(self) -> Doubles:
        """[prompts, layers, columns], each against its own baselines."""
        return _share(self.values, self.clean[:, None, None], self.corrupt[:, None, None])

    def plot(self, path: str | os.PathLike[str] | None = None) -> plots.Figure:
        """A heat map of what each patch changed. Returns the figure, and saves it to `path`."""
        if self.direction == "denoise":
            title, cells = f"Clean {self.over} patched into the corrupt run", self.recovered
            return self._draw(cells, title, f"share of the {self.metric} recovered", path)
        title, cells = f"Corrupt {self.over} patched into the clean run", 1 - self.recovered
        return self._draw(cells, title, f"share of the {self.metric} lost", path)


@dataclass(frozen=True, eq=False)
class AblationSweep(_Grid):
    """`baseline` is each prompt's metric without an ablation."""

    ablation: str
    baseline: Doubles

    @property
    def change(self) -> Doubles:
        """[layers, columns]: the mean over the prompts of the metric minus its baseline."""
        mean: Doubles = (self.values - self.baseline[:, None, None]).mean(axis=0)
        return mean

    def plot(self, path: str | os.PathLike[str] | None = None) -> plots.Figure:
        """A heat map of `change`. Returns the figure, and saves it to `path`."""
        title = f"{self.ablation.replace('_', ' ').capitalize()} ablation of {self.over}"
        return self._draw(self.change, title, f"change in {self.metric}", path)


def _share(values: Doubles, clean: Doubles | float, corrupt: Doubles | float) -> Doubles:
    gap = np.subtract(clean, corrupt)
    share: Doubles = (values - corrupt) / np.where(gap == 0, np.nan, gap)
    return share


class _Shard(NamedTuple):
    """Prompts to edit. The new values are those of `donors`, or else the same for all."""

    first: int
    prompts: list[list[int]]
    measures: list[Measure]
    donors: list[list[int]] | None


class _Task(NamedTuple):
    sites: list[Site]
    by_head: bool
    n_columns: int
    donor_is_clean: bool = False
    constants: dict[Site, Mean] | None = None


class _Result(NamedTuple):
    values: Doubles
    unedited: Doubles
    donors: Doubles


def _variants(
    task: _Task, site: Site, runs: Baselines, donors: Baselines | None
) -> Iterator[Variant]:
    """Each column's variant of each prompt. Late positions come first, so forks can be reused."""
    for prompt, held in enumerate(runs.values):
        old = held[site]
        new = donors.values[prompt][site] if donors else np.zeros_like(old)
        if task.constants:
            new = task.constants[site].rows(old.shape)
        for column in reversed(range(old.shape[task.by_head])):
            values, where = old.copy(), np.s_[:, column] if task.by_head else np.s_[column]
            values[where] = new[where]
            yield Variant(prompt, column, values)


def _sweep_shard(
    task: _Task, tick: Callable[[int], object] | None, model: Model, shard: _Shard
) -> _Result:
    ids = wanted_ids(shard.measures)
    donors = None
    if shard.donors is not None:
        donors = Baselines(model._backend, shard.donors, task.sites, ids, resumable=False)
    runs = Baselines(model._backend, shard.prompts, task.sites, ids)
    clean = donors.logits if donors and task.donor_is_clean else runs.logits

    def metric(prompt: int, logits: Floats) -> float:
        return measured(shard.measures[prompt], ids, logits, clean[prompt])

    unedited, of_donors = (
        np.array([metric(i, row) for i, row in enumerate((each or runs).logits)])
        for each in (runs, donors)
    )
    values = np.full((len(shard.prompts), model.info.n_layers, task.n_columns), np.nan)
    for site in task.sites:
        for (prompt, column, _), logits in runs.run(site, _variants(task, site, runs, donors)):
            values[prompt, site.layer, column] = metric(prompt, logits)
        if tick:
            tick(len(shard.prompts))
    return _Result(values, unedited, of_donors)


def _task(model: Model, over: str, prompts: list[list[int]]) -> tuple[_Task, list[str]]:
    one_of("over", over, (*BY_HEAD, *BY_POSITION))
    sites = [site for site in model.sites if site.stage == (BY_HEAD | BY_POSITION)[over]]
    if over in BY_HEAD:
        n_heads = max(model._backend.plan.hooks[site].shape[0] for site in sites)
        return _Task(sites, True, n_heads), list(map(str, range(n_heads)))
    require_one_length(model, prompts, f"a sweep over {over!r} has a column for each position")
    return _Task(sites, False, len(prompts[0])), model.tokenizer._labels(prompts[0])


def _sweep(
    model: Model,
    task: _Task,
    prompts: list[list[int]],
    donors: list[list[int]] | None,
    chosen: list[Measure],
    scheduler: Scheduler | None,
    progress: bool,
) -> _Result:
    shards = (
        _Shard(part.start, prompts[own], chosen[own], donors and donors[own])
        for part in groups(prompts, _SHARD_ROWS)
        for own in [slice(part.start, part.stop)]
    )
    results = {}
    with progress_bar(progress, "sweeping", len(prompts) * len(task.sites), "layer") as bar:
        work = partial(_sweep_shard, task, bar.update if scheduler is None else None)
        for shard, result in run_shards(model, work, shards, scheduler):
            results[shard.first] = result
            if scheduler is not None:
                bar.update(len(shard.prompts) * len(task.sites))
    in_order = (results[first] for first in sorted(results))
    return _Result(*map(np.concatenate, zip(*in_order, strict=True)))


def require_pair(model: Model, clean: list[int], corrupt: list[int]) -> None:
    if len(clean) != len(corrupt):
        raise EmberError(
            f"the clean prompt has {len(clean)} tokens, {shown(model, clean)}, but the corrupt "
            f"one has {len(corrupt)}, {shown(model, corrupt)}"
        )


def patch_sweep(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    direction: Literal["denoise", "noise"] = "denoise",
    scheduler: Scheduler | None = None,
    progress: bool = False,
) -> PatchSweep:
    """Copy one head, or one position, from each clean run into its corrupt twin, and measure.

    `direction="noise"` copies the other way. Every value has the bits of a separate, full run.
    """
    one_of("direction", direction, DIRECTIONS)
    good, bad = token_lists(model, clean, "clean"), token_lists(model, corrupt, "corrupt")
    if len(good) != len(bad):
        raise EmberError(f"there are {len(good)} clean prompts, but {len(bad)} corrupt ones")
    for index, pair in enumerate(zip(good, bad, strict=True)):
        try:
            require_pair(model, *pair)
        except EmberError as error:
            raise EmberError(f"pair {index}: {error}") from None
    chosen, (task, columns) = measures(model, metric, len(good)), _task(model, over, good)
    if direction == "denoise":
        task = task._replace(donor_is_clean=True)
        values, worse, better = _sweep(model, task, bad, good, chosen, scheduler, progress)
    else:
        values, better, worse = _sweep(model, task, good, bad, chosen, scheduler, progress)
    return PatchSweep(over, name_of(metric), columns, values, direction, better, worse)


def ablation_sweep(
    model: Model,
    prompts: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    ablation: Literal["zero", "mean", "position_mean"] = "zero",
    mean_of: Prompts | None = None,
    first_position: FirstPosition = "apart",
    scheduler: Scheduler | None = None,
    progress: bool = False,
) -> AblationSweep:
    """Replace one head, or one position, with zero or with its mean, and measure.

    Means are over `mean_of`, or else over the prompts themselves. Position 0 has a mean of its own,
    since it can be far larger than the others, unless `first_position="included"`.
    """
    one_of("ablation", ablation, ABLATIONS)
    one_of("first_position", first_position, FIRST_POSITIONS)
    ids = token_lists(model, prompts)
    chosen, (task, columns) = measures(model, metric, len(ids)), _task(model, over, ids)
    if ablation != "zero":
        others = ids if mean_of is None else token_lists(model, mean_of, "mean_of")
        if by_position := ablation == "position_mean":
            require_one_length(model, ids + others, "the means are by position")
        means = means_of(model, others, task.sites, by_position, first_position)
        task = task._replace(constants=means)
    elif mean_of is not None:
        raise EmberError('mean_of needs ablation="mean" or "position_mean"')
    values, baseline, _ = _sweep(model, task, ids, None, chosen, scheduler, progress)
    return AblationSweep(over, name_of(metric), columns, values, ablation, baseline)
