"""Ablation: one head, neuron or position at a time is replaced."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from ember import EmberError
from ember.api.access import with_ngrams
from ember.display import Labelled
from ember.experiments import AnyExperiment
from ember.plan.values import Doubles
from ember.readings import is_first_reading
from ember.records.fields import Axes, RandomSeed, Stored
from ember.research.jobs.means import FirstPosition, means_of, require_one_length, resampled
from ember.research.measures import Measure
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.runner import Ids, Runner
from ember.research.sweeping.cells import Cells, Layers, Over, Positions
from ember.research.sweeping.grid import Grid
from ember.row_tokens import shared_length

Ablation = Literal["zero", "mean", "position_mean", "resample"]


@dataclass(frozen=True, eq=False)
class AblationSweep(Grid):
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

    ablation: Ablation
    baseline: Annotated[Doubles, Axes("prompt", column="baseline")]

    def _effect(self) -> Labelled:
        return self._change_from("baseline")

    def _title(self) -> str:
        return f"{self.ablation.replace('_', ' ').capitalize()} ablation of {self._edited}"

    def _note(self) -> str:
        return f"Without ablation, the {self.metric} is {self.baseline.mean():.3g}."


def _n_unchanged(prompt: list[int], sources: Ids, n_own: int | None) -> int:
    """How many of a prompt's first positions an ablation would give the values that they have.

    Those are the tokens with which all the `sources` start too. If `n_own` is given, only that
    many positions have a mean of their own, and all later ones share one.
    """
    n_shared = min(shared_length(prompt, source) for source in sources)
    if n_own is not None and max(map(len, sources)) > n_own + 1:
        return min(n_shared, n_own)
    return n_shared


def _require_change(cells: Cells, prompts: Ids, n_unchanged: Iterable[int]) -> None:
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
    reaches_them = cells.chosen is None or max(map(max, cells.chosen)) >= length
    if has_answer_rows and reaches_them and not is_first_reading():
        raise EmberError(
            "a mean by position has no rows for an answer of several tokens. To leave those rows "
            f'alone, give the positions 0 to {length - 1}. To ablate them too, use "mean" or '
            '"resample"'
        )


@job("prompt", "layer", "column")
def ablation_sweep(
    run: Runner,
    prompts: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    ablation: Ablation = "zero",
    mean_of: Prompts | None = None,
    first_position: Annotated[FirstPosition, Stored(FirstPosition, optional=True)] = "apart",
    resample_from: Prompts | None = None,
    seed: Annotated[RandomSeed | None, Stored(RandomSeed, optional=True)] = 0,
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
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
        seed: The seed of that draw.
        layers: As in `patch_sweep`.
        positions: As in `patch_sweep`.
        experiment: An edit or a hook, or a list of such, in the background of every run.

    Returns:
        An `AblationSweep`, whose `values` are [prompts, layers, columns].
    """
    if mean_of is not None and not ablation.endswith("mean"):
        raise EmberError('mean_of needs ablation="mean" or "position_mean"')
    if resample_from is not None and ablation != "resample":
        raise EmberError('resample_from needs ablation="resample"')
    ids, measures = run.measured(prompts, metric)
    cells = Cells(run, over, ids, layers, positions)
    if ablation == "resample":
        run.used(seed=seed)
        pool = ids if resample_from is None else run.prompts(resample_from, "resample_from")
        cells.donors = resampled(run.model, ids, pool, seed)
        run.require_same_roles(ids, cells.donors, positions)
        _require_change(cells, ids, map(shared_length, ids, cells.donors))
    elif ablation != "zero":
        run.used(first_position=first_position)
        others = ids if mean_of is None else run.prompts(mean_of, "mean_of")
        if by_position := ablation == "position_mean":
            require_one_length(run.model, ids + others, "the means are by position")
            _require_no_answer_rows(cells, measures, len(ids[0]))
        n_own = None if by_position else int(first_position == "apart")
        _require_change(cells, ids, (_n_unchanged(prompt, others, n_own) for prompt in ids))
        sites = with_ngrams(run.model, *cells.sites)
        cells.means = means_of(run, others, sites, by_position, first_position)
    values, baseline, _ = cells.measured(measures)
    return AblationSweep(**cells.grid(values), ablation=ablation, baseline=baseline)
