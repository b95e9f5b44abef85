"""The sweep: a metric for each of a user's variants on each of many prompts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np

from ember.display import Labelled
from ember.experiments import AnyExperiment, Job
from ember.plan.values import Doubles
from ember.records.fields import Axes
from ember.records.result import Result
from ember.research.metrics import AnyMetric
from ember.research.runner.checkpoint import digest
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.runner import Runner
from ember.research.sweeping.variants import Built, Recipe, Variants, measure_variants


@dataclass(frozen=True, eq=False)
class Sweep(Result):
    """The result of `sweep`.

    Attributes:
        metric: The metric's name.
        values: The metric, [prompts, variants].
        baseline: The metric without a variant, [prompts].
    """

    metric: str
    values: Annotated[Doubles, Axes("prompt", "variant", column="value")]
    baseline: Annotated[Doubles, Axes("prompt", column="baseline")]

    @property
    def change(self) -> Doubles:
        """[variants]: the mean over the prompts of the metric minus its baseline."""
        return np.asarray(self._effect().mean().values, np.float64)

    def _effect(self) -> Labelled:
        change = self._labelled("values") - self._labelled("baseline")
        return change.named("change", f"change in {self.metric}")

    def _title(self) -> str:
        return "Sweep"


class _Listed(Variants):
    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs

    def __len__(self) -> int:
        return len(self._jobs)

    def recipe(self, prompts: list[int], variants: Sequence[int]) -> Recipe:
        return partial(_as_they_are, [self._jobs[index].part(prompts) for index in variants])

    def describe(self) -> object:
        return [digest(each.describe()) for each in self._jobs]


def _as_they_are(variants: Sequence[AnyExperiment], *_: object) -> Built:
    return Built(variants)


@job("prompt", "variant")
def sweep(
    run: Runner,
    prompts: Prompts,
    variants: Iterable[AnyExperiment],
    metric: AnyMetric,
    experiment: AnyExperiment = None,
) -> Sweep:
    """Measure each prompt under each variant.

    Each value has the bits of `metric(model, prompt, [experiment, variant])`, but only what a
    variant can change is computed again.

    Args:
        model: A loaded model.
        prompts: One prompt, or a list of prompts.
        variants: A list of experiments. Each is an edit, a hook, or a list of such.
        metric: A built-in metric such as `logit_difference(...)`, a function of the last logits, or
            a list with one for each prompt.
        experiment: It is in the background of every run, and acts before the variant.

    Returns:
        A `Sweep`, whose `values` are [prompts, variants].
    """
    ids, measures = run.measured(prompts, metric)
    found = measure_variants(run, ids, measures, _Listed(run.variants(variants)), run.wanted)
    return Sweep(run.metric_name, found.values, found.baseline)
