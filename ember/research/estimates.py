"""Attribution patching: a whole patching sweep estimated from one backward pass."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ember import EmberError, Gradients, Model, Site
from ember.errors import one_of, whole_number
from ember.experiments import AnyExperiment, Job
from ember.research.arrays import Doubles, Floats
from ember.research.cells import Cells, Over, Positions
from ember.research.grids import DIRECTIONS, Layers, PatchSweep, Verification
from ember.research.measures import Divergence, Measure, OfFunction, Reading, Sloped, wanted_ids
from ember.research.metrics import AnyMetric, answered_pairs, measures_for, name_of
from ember.research.origins import describe_metric, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups
from ember.research.sweeps import Measured, answers_of, measure_variants

Rule = Literal["exact", "relp"]
RULES = ("exact", "relp")
DEFAULT_VERIFIED = 10

# One unit is a small change, which the true derivative follows best. On GPT-2, the 20 largest
# estimates for neurons correlate 0.97 with patching under "exact", and 0.62 under "relp".
_SINGLE_UNITS = ("neurons", "experts", "features")

# The tokens of one backward pass, all of whose layers' values are held at once.
GRADIENT_ROWS = 120


@dataclass(frozen=True)
class Chosen:
    """A metric for `Model.gradients` whose measures are already made."""

    measures: list[Sloped]

    def differentiable(self, model: Model, prompts: list[list[int]], clean: Any) -> list[Sloped]:
        return self.measures


def require_gradients(measures: list[Measure]) -> None:
    if any(isinstance(measure, OfFunction) for measure in measures):
        raise EmberError("ember cannot differentiate a function of yours: give a built-in metric")


def with_answer_rows(found: Gradients) -> Gradients:
    """The prompt's rows and then the answer's, as in the captures of a sweep."""
    if (answer := found.answer) is None:
        return found

    def joined(first: dict[Site, Floats], rest: dict[Site, Floats]) -> dict[Site, Floats]:
        return {site: np.concatenate([rows, rest[site]]) for site, rows in first.items()}

    gradients = joined(found.captures, answer.captures)
    activations = joined(found.activations, answer.activations)
    return Gradients(found.tokens + answer.tokens, found.value, gradients, activations, None)


def _estimate(
    model: Model,
    prompts: list[list[int]],
    measures: list[Measure],
    cells: Cells,
    rule: Rule,
    experiment: AnyExperiment,
    progress: bool,
) -> Measured:
    assert cells.donors is not None
    result = Measured(np.empty((len(prompts), len(cells))), *np.empty((2, len(prompts))))
    job = Job(model, experiment)
    job.begin(prompts, answers := answers_of(measures))
    read = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
    with progress_bar(progress, "estimating", len(prompts), "pair") as bar:
        for group in groups(model, read, GRADIENT_ROWS, sharing=False):
            own, part = slice(group.start, group.stop), job.part(group)
            reading = Reading(measures[own], wanted_ids(measures[own]))
            donors = list(reading.runs(model, cells.donors[own], [], part, cells.sites))
            metric = Chosen(
                [
                    Sloped(each, run.logits if each.ids is None else None)
                    for each, run in zip(measures[own], donors, strict=True)
                ]
            )
            found = model.gradients_batch(
                prompts[own], metric, cells.sites, rule, part, capture=cells.sites
            )
            job.add(part.firings)
            for number, donor, base in zip(
                group, donors, map(with_answer_rows, found), strict=True
            ):
                terms = {
                    site: (donor.captures[site].astype(np.float64) - base.activations[site])
                    * base[site].astype(np.float64)
                    for site in cells.sites
                }
                result.values[number] = base.value + cells.totals(number, terms)
                result.baseline[number] = base.value
                result.donors[number] = reading.value(donor.prompt, donor.logits, donor.logits)
            bar.update(len(group))
    job.finish(sum(map(len, read)))
    return result


def _largest(estimated: Doubles, count: int) -> list[int]:
    largest: list[int] = np.argsort(-np.abs(estimated), kind="stable")[:count].tolist()
    return largest


def attribution_patching(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    rule: Rule | None = None,
    verify: int = DEFAULT_VERIFIED,
    direction: Literal["denoise", "noise"] = "denoise",
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
    progress: bool = False,
) -> PatchSweep:
    """As `patch_sweep`, but each effect is estimated as (new value - old value) . gradient.

    The largest estimates are then checked by patching. The other arguments are those of
    `patch_sweep`.

    Args:
        metric: A built-in metric.
        rule: "relp" or "exact". By default "relp", but "exact" for neurons, experts and features.
        verify: How many of the largest effects are run exactly, for the result's `verification`.
        progress: Show a bar.

    Returns:
        A `PatchSweep`, whose estimated `values` are [prompts, layers, columns].
    """
    one_of("direction", direction, DIRECTIONS)
    if rule is None:
        rule = "exact" if over in _SINGLE_UNITS else "relp"
    one_of("rule", rule, RULES)
    verify, denoising = whole_number("verify", verify, 0), direction == "denoise"
    good, bad, metric = answered_pairs(model, clean, corrupt, metric)
    measures, cells = measures_for(model, metric, good), Cells(model, over, good, layers, positions)
    require_gradients(measures)
    if not denoising and any(isinstance(measure, Divergence) for measure in measures):
        raise EmberError('a KL divergence has no slope at the clean run: use direction="denoise"')
    prompts, cells.donors = (bad, good) if denoising else (good, bad)
    cells.donors_are_clean = denoising
    values, own, other = _estimate(model, prompts, measures, cells, rule, experiment, progress)

    verification = None
    if verify:
        estimated = (values - own[:, None]).mean(axis=0)
        some = cells.only(largest := _largest(estimated, verify))
        # An observer keeps what it gathered from the estimate, which another job would clear.
        editors = [e for e in Job(model, experiment).part([]).experiments if not e.observation_only]
        exact = measure_variants(model, prompts, measures, some, editors, {"progress": progress})
        changes = (exact.values - exact.baseline[:, None]).mean(axis=0)
        verification = Verification(some.places, estimated[largest], changes)
    of_clean, of_corrupt = (other, own) if denoising else (own, other)
    result = PatchSweep(
        **cells.grid(values),
        metric=name_of(metric),
        direction=direction,
        clean=of_clean,
        corrupt=of_corrupt,
        rule=rule,
        verification=verification,
    )
    return recorded(
        result,
        model,
        "attribution_patching",
        {"clean": good, "corrupt": bad},
        {"over": over, "direction": direction, "rule": rule, "verify": verify} | cells.settings,
        metric=describe_metric(result.metric, measures),
        experiment=experiment,
    )
