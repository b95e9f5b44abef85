"""Patching and ablation sweeps: one edit at a time, over every head, neuron or position."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Unpack

import numpy as np

from ember import EmberError, Model
from ember.errors import one_of
from ember.experiments import AnyExperiment, Job
from ember.research.arrays import Doubles
from ember.research.cells import Cells, Over, Positions
from ember.research.means import FIRST_POSITIONS, FirstPosition, means_of, resampled
from ember.research.measures import Measure
from ember.research.metrics import AnyMetric, measures_for, name_of
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.prompts import Prompts, require_one_length, token_lists, token_pairs
from ember.research.sweeps import Measured, Options, measure_variants

Layers = int | Iterable[int] | None

ABLATIONS = ("zero", "mean", "position_mean", "resample")
DIRECTIONS = ("denoise", "noise")


@dataclass(frozen=True, eq=False)
class _Grid(Finding):
    """`values` is the metric, [prompts, layers, columns]. `layers` has each row's layer.

    `columns` are the numbers of heads, neurons, experts or features, or the first prompt's tokens,
    and then `positions` has each column's position. A cell that does not exist, such as a key of a
    layer that shares another's, is NaN.
    """

    over: str
    metric: str
    columns: list[str]
    values: Doubles = field(repr=False)
    layers: list[int] = field(default_factory=list, kw_only=True, repr=False)
    positions: list[int] | None = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True, eq=False)
class Verification:
    """The largest estimates, beside what running them gave. Each is a mean change in the metric.

    `cells` has each one's layer and column.
    """

    cells: list[tuple[int, int]]
    estimated: Doubles
    exact: Doubles

    @property
    def same_sign(self) -> float:
        """The share of the estimates that have the right sign."""
        return float(np.mean(np.sign(self.estimated) == np.sign(self.exact)))

    @property
    def correlation(self) -> float:
        """Pearson's. NaN unless both sides vary."""
        return correlation_of(self.estimated, self.exact)


def correlation_of(first: Doubles, second: Doubles) -> float:
    if len(first) < 2:
        return float("nan")
    a, b = first - first.mean(), second - second.mean()
    spread = float(np.sqrt((a * a).sum() * (b * b).sum()))
    return float(np.clip((a * b).sum() / spread, -1, 1)) if spread else float("nan")


@dataclass(frozen=True, eq=False)
class PatchSweep(_Grid):
    """`clean` and `corrupt` are each pair's metric without a patch.

    If the values are estimates, `rule` is that of their gradients. Otherwise it is None.
    """

    direction: str
    clean: Doubles
    corrupt: Doubles
    rule: str | None = field(default=None, kw_only=True)
    verification: Verification | None = field(default=None, kw_only=True, repr=False)

    @property
    def recovered(self) -> Doubles:
        """[layers, columns], from the means over the pairs: 0 is corrupt, and 1 is clean."""
        return _share(self.values.mean(axis=0), self.clean.mean(), self.corrupt.mean())

    @property
    def recovered_by_prompt(self) -> Doubles:
        """[prompts, layers, columns], each against its own baselines."""
        return _share(self.values, self.clean[:, None, None], self.corrupt[:, None, None])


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


def _share(values: Doubles, clean: Doubles | float, corrupt: Doubles | float) -> Doubles:
    gap = np.subtract(clean, corrupt)
    share: Doubles = (values - corrupt) / np.where(gap == 0, np.nan, gap)
    return share


def _measure(
    model: Model,
    prompts: list[list[int]],
    measures: list[Measure],
    cells: Cells,
    experiment: AnyExperiment,
    options: Options,
) -> Measured:
    """Most features are 0 before and after their edit. Those get the baseline without a run."""
    if cells.sites[0].stage != "features":
        return measure_variants(model, prompts, measures, cells, experiment, options)
    live = cells.live(model, prompts, measures, Job(model, experiment)) or [0]
    found = measure_variants(model, prompts, measures, cells.only(live), experiment, options)
    values = np.repeat(found.baseline[:, None], len(cells), axis=1)
    values[:, live] = found.values
    return found._replace(values=values)


def patch_sweep(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    direction: Literal["denoise", "noise"] = "denoise",
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
    **options: Unpack[Options],
) -> PatchSweep:
    """Copy one head, neuron or position from each clean run into its corrupt twin, and measure.

    `direction="noise"` copies the other way. `layers` limits the rows of the result. `positions`
    limits where a head or neuron is copied, or else the columns. Both runs of a pair are under
    `experiment`, and a `loss` is of the clean tokens in both. The options are those of `sweep`,
    and every value has the bits of a full run.
    """
    one_of("direction", direction, DIRECTIONS)
    good, bad = token_pairs(model, clean, corrupt)
    prompts, donors = (bad, good) if direction == "denoise" else (good, bad)
    measures, cells = measures_for(model, metric, good), Cells(model, over, good, layers, positions)
    cells.donors, cells.donors_are_clean = donors, direction == "denoise"
    values, own, other = _measure(model, prompts, measures, cells, experiment, options)
    better, worse = (other, own) if direction == "denoise" else (own, other)
    grid = over, name_of(metric), cells.columns, cells.arranged(values)
    return recorded(
        PatchSweep(*grid, direction, better, worse, layers=cells.layers, positions=cells.positions),
        model,
        "patch_sweep",
        {"clean": good, "corrupt": bad},
        {"over": over, "direction": direction} | cells.settings,
        metric=describe_metric(name_of(metric), measures),
        experiment=experiment,
    )


def ablation_sweep(
    model: Model,
    prompts: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    ablation: Literal["zero", "mean", "position_mean", "resample"] = "zero",
    mean_of: Prompts | None = None,
    first_position: FirstPosition = "apart",
    resample_from: Prompts | None = None,
    seed: int = 0,
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
    **options: Unpack[Options],
) -> AblationSweep:
    """Replace one head, neuron or position with zero, its mean or another prompt's, and measure.

    Means are over `mean_of`, or else over the prompts themselves. Position 0 has a mean of its own,
    since it can be far larger than the others, unless `first_position="included"`. To resample,
    each prompt gets another of its length, drawn with `seed` from `resample_from` or the prompts.
    The other arguments are as in `patch_sweep`.
    """
    one_of("ablation", ablation, ABLATIONS)
    one_of("first_position", first_position, FIRST_POSITIONS)
    if mean_of is not None and not ablation.endswith("mean"):
        raise EmberError('mean_of needs ablation="mean" or "position_mean"')
    if resample_from is not None and ablation != "resample":
        raise EmberError('resample_from needs ablation="resample"')
    ids = token_lists(model, prompts)
    measures, cells = measures_for(model, metric, ids), Cells(model, over, ids, layers, positions)
    used, settings = {"prompts": ids}, {"over": over, "ablation": ablation} | cells.settings
    for name, given in (("mean_of", mean_of), ("resample_from", resample_from)):
        if given is not None:
            used[name] = token_lists(model, given, name)
    if ablation == "resample":
        cells.donors = resampled(model, ids, used.get("resample_from"), seed)
        settings["seed"] = seed
    elif ablation != "zero":
        others, settings["first_position"] = used.get("mean_of", ids), first_position
        if by_position := ablation == "position_mean":
            require_one_length(model, ids + others, "the means are by position")
        cells.means = means_of(model, others, cells.sites, by_position, first_position, experiment)
    values, baseline, _ = _measure(model, ids, measures, cells, experiment, options)
    grid = over, name_of(metric), cells.columns, cells.arranged(values)
    return recorded(
        AblationSweep(*grid, ablation, baseline, layers=cells.layers, positions=cells.positions),
        model,
        "ablation_sweep",
        used,
        settings,
        metric=describe_metric(name_of(metric), measures),
        experiment=experiment,
    )
