"""Patching and ablation sweeps: one edit at a time, over every head, neuron or position."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Unpack

import numpy as np

from ember import EmberError, Model
from ember.errors import one_of
from ember.experiments import AnyExperiment, Job
from ember.readings import is_first_reading
from ember.research.arrays import Doubles
from ember.research.cells import Cells, Over, Positions
from ember.research.gaps import cancellation
from ember.research.means import FIRST_POSITIONS, FirstPosition, means_of, resampled
from ember.research.measures import Measure
from ember.research.metrics import AnyMetric, answered, answered_pairs, measures_for, name_of
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.prompts import Prompts, require_one_length, token_lists
from ember.research.sweeps import Measured, Options, measure_variants
from ember.row_tokens import shared_length

Layers = int | Iterable[int] | None

ABLATIONS = ("zero", "mean", "position_mean", "resample")
DIRECTIONS = ("denoise", "noise")


@dataclass(frozen=True, eq=False, repr=False)
class _Grid(Finding):
    """The fields that every sweep over layers and columns has."""

    over: str
    metric: str
    columns: list[str]
    values: Doubles = field(repr=False)
    layers: list[int] = field(kw_only=True, repr=False)
    positions: list[int] | None = field(kw_only=True, repr=False)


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


@dataclass(frozen=True, eq=False, repr=False)
class PatchSweep(_Grid):
    """The result of `patch_sweep` or `attribution_patching`.

    Attributes:
        over: What a column is, such as "heads".
        metric: The metric's name.
        values: The metric with each patch, [prompts, layers, columns]. A cell that does not exist,
            such as a key of a layer that shares another's, is NaN.
        layers: Each row's layer.
        columns: As text, the numbers of the heads, neurons, experts or features, or the first
            prompt's tokens.
        positions: In a sweep by position, each column's position in the first prompt.
        direction: "denoise" or "noise".
        clean: Each clean prompt's metric without a patch, [prompts].
        corrupt: Each corrupt prompt's, [prompts].
        rule: If the values are estimates, the rule of their gradients. Otherwise None.
        verification: The largest estimates beside their exact values: `cells`, `estimated`,
            `exact`, `same_sign` and `correlation`. None if no estimate was verified.
    """

    direction: str
    clean: Doubles
    corrupt: Doubles
    rule: str | None = field(default=None, kw_only=True)
    verification: Verification | None = field(default=None, kw_only=True, repr=False)

    @property
    def change(self) -> Doubles:
        """[layers, columns]: the mean over the pairs of the metric minus that without the patch."""
        unpatched = self.corrupt if self.direction == "denoise" else self.clean
        mean: Doubles = (self.values - unpatched[:, None, None]).mean(axis=0)
        return mean

    @property
    def recovered(self) -> Doubles:
        """[layers, columns], from the means over the pairs: 0 is corrupt, and 1 is clean.

        It is refused if pairs whose gaps have opposite signs cancel each other.
        """
        if why := cancellation(self.metric, self.clean, self.corrupt):
            raise EmberError(
                f"{why}. `change`, `values` and `recovered_by_prompt` need no mean gap"
            )
        return _share(self.values.mean(axis=0), self.clean.mean(), self.corrupt.mean())

    @property
    def recovered_by_prompt(self) -> Doubles:
        """[prompts, layers, columns], each against its own baselines."""
        return _share(self.values, self.clean[:, None, None], self.corrupt[:, None, None])


@dataclass(frozen=True, eq=False, repr=False)
class AblationSweep(_Grid):
    """The result of `ablation_sweep`.

    Attributes:
        over: What a column is, such as "heads".
        metric: The metric's name.
        values: The metric with each ablation, [prompts, layers, columns]. A cell that does not
            exist, such as a key of a layer that shares another's, is NaN.
        layers: Each row's layer.
        columns: As text, the numbers of the heads, neurons, experts or features, or the first
            prompt's tokens.
        positions: In a sweep by position, each column's position in the first prompt.
        ablation: What was put in, such as "zero".
        baseline: Each prompt's metric without an ablation, [prompts].
    """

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


def shown_share(direction: str, recovered: Doubles) -> tuple[str, Doubles]:
    """The name and values that tables show, in which a patch without an effect has 0."""
    return ("recovered", recovered) if direction == "denoise" else ("lost", 1 - recovered)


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

    Every value has the bits of a full run.

    Args:
        model: A loaded model.
        clean: One prompt, or a list of prompts.
        corrupt: For each clean prompt, one with as many tokens.
        over: What a column is. By head: "heads", "queries", "keys" or "values". By position:
            "residual", "attention" or "mlp". Or "neurons", "experts" or "features".
        metric: A built-in metric such as `logit_difference(...)`, a function of the last logits, or
            a list with one for each prompt. A `loss` is of the clean tokens in both runs.
        direction: "noise" copies the other way, from the corrupt run into the clean one.
        layers: The layers that get a row. By default, all.
        positions: The positions at which a head or a neuron is changed, or else those that get a
            column. By default, all. Negative ones count from the end, and a `PerPrompt` gives each
            prompt its own.
        experiment: An edit or a hook, or a list of such, in the background of every run.
        **options: As in `sweep`.

    Returns:
        A `PatchSweep`, whose `values` are [prompts, layers, columns].
    """
    one_of("direction", direction, DIRECTIONS)
    good, bad, metric = answered_pairs(model, clean, corrupt, metric)
    prompts, donors = (bad, good) if direction == "denoise" else (good, bad)
    measures, cells = measures_for(model, metric, good), Cells(model, over, good, layers, positions)
    cells.donors, cells.donors_are_clean = donors, direction == "denoise"
    values, own, other = _measure(model, prompts, measures, cells, experiment, options)
    result = PatchSweep(
        **cells.grid(values),
        metric=name_of(metric),
        direction=direction,
        clean=other if direction == "denoise" else own,
        corrupt=own if direction == "denoise" else other,
    )
    return recorded(
        result,
        model,
        "patch_sweep",
        {"clean": good, "corrupt": bad},
        {"over": over, "direction": direction} | cells.settings,
        metric=describe_metric(name_of(metric), measures),
        experiment=experiment,
    )


def _n_unchanged(prompt: list[int], sources: list[list[int]], n_own: int | None) -> int:
    """How many of a prompt's first positions an ablation would give the values that they have.

    Those are the tokens with which all the `sources` start too. If `n_own` is given, only that
    many positions have a mean of their own, and all later ones share one.
    """
    n_shared = min(shared_length(prompt, source) for source in sources)
    if n_own is not None and max(map(len, sources)) > n_own + 1:
        return min(n_shared, n_own)
    return n_shared


def _require_change(cells: Cells, prompts: list[list[int]], n_unchanged: Iterable[int]) -> None:
    chosen = cells.chosen or [list(range(len(prompt))) for prompt in prompts]
    is_idle = all(max(own, default=0) < n for own, n in zip(chosen, n_unchanged, strict=True))
    if is_idle and not is_first_reading():
        source = (
            "mean_of (--mean-of)" if cells.donors is None else "resample_from (--resample-from)"
        )
        raise EmberError(
            "this ablation would replace every value with itself, since it takes them from the "
            f"same tokens. In {source}, give prompts that differ at or before the ablated positions"
        )


def _require_no_answer_rows(cells: Cells, measures: list[Measure], length: int) -> None:
    has_answer_rows = any(measure.continuation for measure in measures)
    if has_answer_rows and cells.chosen is None and not is_first_reading():
        raise EmberError(
            "a mean by position has no rows for an answer of several tokens. To leave those rows "
            f'alone, give the positions 0 to {length - 1}. To ablate them too, use "mean" or '
            '"resample"'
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

    Args:
        model: A loaded model.
        prompts: One prompt, or a list of prompts.
        over: As in `patch_sweep`.
        metric: A built-in metric such as `logit_difference(...)`, a function of the last logits, or
            a list with one for each prompt.
        ablation: "zero"; "mean", over all positions; "position_mean", one for each position; or
            "resample", the values of another prompt of the same length.
        mean_of: The prompts that means are taken over. By default, `prompts`. A mean that would
            change nothing, such as one prompt's own mean by position, is refused.
        first_position: Position 0 can be far larger than the others, so it has a mean of its own
            unless this is "included".
        resample_from: The prompts to draw from. By default, `prompts`.
        seed: Of that draw.
        layers: As in `patch_sweep`.
        positions: As in `patch_sweep`.
        experiment: An edit or a hook, or a list of such, in the background of every run.
        **options: As in `sweep`.

    Returns:
        An `AblationSweep`, whose `values` are [prompts, layers, columns].
    """
    one_of("ablation", ablation, ABLATIONS)
    one_of("first_position", first_position, FIRST_POSITIONS)
    if mean_of is not None and not ablation.endswith("mean"):
        raise EmberError('mean_of needs ablation="mean" or "position_mean"')
    if resample_from is not None and ablation != "resample":
        raise EmberError('resample_from needs ablation="resample"')
    ids, metric = answered(model, prompts, metric)
    measures, cells = measures_for(model, metric, ids), Cells(model, over, ids, layers, positions)
    used, settings = {"prompts": ids}, {"over": over, "ablation": ablation} | cells.settings
    for name, given in (("mean_of", mean_of), ("resample_from", resample_from)):
        if given is not None:
            used[name] = token_lists(model, given, name)
    if ablation == "resample":
        cells.donors = resampled(model, ids, used.get("resample_from"), seed)
        settings["seed"] = seed
        _require_change(cells, ids, map(shared_length, ids, cells.donors))
    elif ablation != "zero":
        others, settings["first_position"] = used.get("mean_of", ids), first_position
        if by_position := ablation == "position_mean":
            require_one_length(model, ids + others, "the means are by position")
            _require_no_answer_rows(cells, measures, len(ids[0]))
        n_own = None if by_position else int(first_position == "apart")
        _require_change(cells, ids, (_n_unchanged(prompt, others, n_own) for prompt in ids))
        cells.means = means_of(model, others, cells.sites, by_position, first_position, experiment)
    values, baseline, _ = _measure(model, ids, measures, cells, experiment, options)
    result = AblationSweep(
        **cells.grid(values), metric=name_of(metric), ablation=ablation, baseline=baseline
    )
    return recorded(
        result,
        model,
        "ablation_sweep",
        used,
        settings,
        metric=describe_metric(name_of(metric), measures),
        experiment=experiment,
    )
