"""Learns the arrays of edits by gradients, while the model's weights stay frozen."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from numbers import Real
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from ember import EmberError, Run
from ember.api.access import reader_of
from ember.api.prompts import Prompts as GivenPrompts
from ember.api.prompts import fitting, is_id
from ember.errors import finite_number, is_many, naming, whole_number
from ember.experiments import AnyExperiment, Job
from ember.experiments.learning import (
    arrays_of,
    built_in_edits,
    described,
    rebuilt_edits,
    sites_of,
    twins,
)
from ember.formats.json_files import Json
from ember.plan.values import Floats
from ember.records.envelope import Step
from ember.records.exact_json import read_array
from ember.records.fields import AtLeast, RandomSeed, Stored
from ember.research.fitting.course import Course
from ember.research.fitting.optimiser import Optimiser, Rates, given_rates
from ember.research.fitting.passes import Passes
from ember.research.fitting.result import Fit
from ember.research.measures import Divergence, Measure, require_gradients
from ember.research.metrics import AnyMetric, clean_logits, measured, name_of
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.runner import Ids, Runner

_NO_SLOPE = (
    "the metric does not depend on the edits' arrays, so nothing can be learned. Check that their "
    "positions and phase can reach the metric's, that a source run differs from its prompt, and "
    "that a ceiling is reached"
)
_AT_ITS_LEAST = (
    "a KL divergence has no slope where the edits change nothing: give the runs to aim for as "
    "clean=, or start from other arrays"
)


def _read(
    run: Runner, prompts: Any, metric: AnyMetric, held_out: Any, held_out_metric: AnyMetric | None
) -> tuple[Ids, list[Measure], int]:
    """All the prompts, with the held-out ones last, their measures, and how many are held out."""
    reader = reader_of(run.model)
    own, more = reader.one_or_many(prompts, "prompts"), list[Any]()
    if isinstance(held_out, float) and 0 < held_out < 1:
        held_out = max(1, round(held_out * len(own)))
    if is_many(held_out) and (held_out := list(held_out)) and all(map(is_id, held_out)):
        raise EmberError(
            "held_out cannot list the prompts' numbers: put those prompts last and give their "
            "count, or give a list of prompts, such as [ids]"
        )
    if held_out and not isinstance(held_out, Real):
        more = reader.one_or_many(held_out, "held_out")
    if held_out_metric is not None and not more:
        raise EmberError("held_out_metric goes with a list of prompts as held_out")
    n_held = whole_number("held_out", held_out, 0) if isinstance(held_out, Real) else len(more)
    groups: list[tuple[Any, AnyMetric]] = [(own + more, metric)]
    if held_out_metric is not None:
        groups = [(own, metric), (more, held_out_metric)]
    ids, measures = list[list[int]](), list[Measure]()
    with naming("with the held-out prompts, which come last") if more else nullcontext():
        for each, given in groups:
            read, of_read = measured(run.model, each, given)
            ids, measures = ids + read, measures + of_read
    if n_held >= len(ids):
        raise EmberError(f"holding out {n_held} of {len(ids)} prompt(s) would leave none to fit on")
    if len({(x.describe()["kind"], x.site) for x in measures}) > 1:
        raise EmberError("a fit takes a mean over prompts, so all need one kind of metric and site")
    require_gradients(measures)
    for prompt, measure in zip(ids, measures, strict=True):
        fitting([*prompt, *measure.continuation], run.model.info)
    run.recorded["prompts"] = ids
    run.record_metric(name_of(metric), measures)
    return ids, measures, n_held


def _cleans(run: Runner, given: object, ids: Ids, measures: list[Measure]) -> list[Floats] | None:
    if given is None:
        return None
    if not isinstance(measures[0], Divergence):
        raise EmberError("clean= goes with kl_divergence")
    each: list[Any] = list(given) if is_many(given) else [given]
    if len(ids) == 1 < len(each) and np.ndim(each[0]) == 0 and not isinstance(each[0], Run):
        each = [given]  # The user gave one row of logits.
    if len(each) != len(ids):
        raise EmberError(f"there are {len(ids)} prompt(s), but {len(each)} clean runs")
    size, cases = run.model.info.vocab_size, zip(each, measures, ids, strict=True)
    return [clean_logits(*case, size)[-case[1].n_rows :] for case in cases]


def _arrays(stored: list[Json]) -> list[Any]:
    return list(map(read_array, stored))


@job()
def fit(
    run: Runner,
    prompts: Prompts,
    edits: Annotated[Any, Stored(list[Step], rebuilt_edits)],
    metric: AnyMetric,
    steps: int = 100,
    seed: RandomSeed = 0,
    *,
    minimize: bool = False,
    held_out: Annotated[float | GivenPrompts | None, Stored(int)] = None,
    held_out_metric: AnyMetric | None = None,
    batch_size: Annotated[int | None, AtLeast(1)] = None,
    rate: Annotated[Rates, Stored(list[dict[str, float]])] = None,
    max_norm: float | None = None,
    sparsity: float | None = None,
    clean: Annotated[Sequence[Run | ArrayLike] | None, Stored(list[Floats] | None, _arrays)] = None,
    experiment: AnyExperiment = None,
) -> Fit:
    """Learn the arrays of some edits by Adam, so that they raise a metric's mean over the prompts.

    The result has the same bits for a seed on any CPU, thread count or cluster.

    Args:
        model: A loaded model. Its weights stay frozen.
        prompts: One prompt, or a list of prompts.
        edits: A built-in edit or a list of them, with the arrays to start from. An edit without an
            array, such as `Zero` or a `Scale` by one number, stays as it is.
        metric: A built-in metric.
        steps: How many times the arrays are changed.
        seed: Decides the batches, and the draws of masks under `sparsity`.
        minimize: Lower the metric instead, as for a loss or a KL divergence.
        held_out: Prompts that are only measured: a list of them, or the number or the share of
            the last `prompts`. Whatever is given for each prompt, such as answers, has them last.
        held_out_metric: For a list of held-out prompts, a metric with their own answers.
        batch_size: The prompts in one step. By default, all.
        rate: The learning rate: a number, a dict by array's name such as `{"bias": 0.1}`, or a list
            with one of those for each edit. By default, each array has one that suits it.
        max_norm: The greatest length of the array of an `Add` or a `Replace`.
        sparsity: Learn masks of zeros and ones, and give up this much of the metric to make one
            more entry 0, or if it is negative, 1. Without it, the entries may become any numbers.
        clean: For `kl_divergence`, each prompt's run or logits to compare with. By default, its run
            without the edits.
        experiment: Edits that act before `edits` in every run, and are not learned.

    Returns:
        A `Fit`, with the learned `edits` and the metric's `history`.

    Raises:
        Diverged: If a number ceases to be finite. Its `fitted` is the result of the last good step.
    """
    model, listed = run.model, built_in_edits(edits)
    if not (first := arrays_of(listed)):
        raise EmberError(
            "none of the edits has an array to learn: give one such as "
            'Add("8:after_layer", np.zeros(width)), Interchange, LowRank, '
            "Scale(site, np.ones(n)) or Patch(site, runs, keep=np.ones(n))"
        )
    sparsity = None if sparsity is None else finite_number("sparsity", sparsity)
    if max_norm is not None and not (max_norm := finite_number("max_norm", max_norm)) > 0:
        raise EmberError(f"max_norm must be above 0, not {max_norm}")
    rates = given_rates(rate, keys := list(first), len(listed))
    # An array with a rate of 0 stays as it is: a "weight" has no bound, and is no gate.
    fixed = [key for key, own in zip(keys, rates, strict=True) if own == 0]
    first |= {key: first[key]._replace(use="weight") for key in fixed}
    optimiser = Optimiser(first, seed, max_norm, sparsity)
    ids, measures, n_held = _read(run, prompts, metric, held_out, held_out_metric)
    cleans, n_fitted = _cleans(run, clean, ids, measures), len(ids) - n_held
    by_edit = [dict[str, float]() for _ in listed]
    for (number, name), own in zip(keys, rates, strict=True):
        by_edit[number] |= {} if own is None else {name: own}
    run.used(edits=described(listed), held_out=n_held, rate=by_edit, clean=cleans)
    run.used(max_norm=max_norm, sparsity=sparsity)
    (learning := Job(model, listed)).begin(ids, run.answers)
    sites = [model.expand_sites(sites_of(listed[n], model.info.n_layers)) for n, _ in keys]
    work = Passes(run, ids, measures, learning, sites)
    for first_number, number in twins(run.job, learning, ids, n_fitted):
        raise EmberError(
            f"held-out prompt {number - n_fitted} is also prompt {first_number}, which the edits "
            "are fitted on: leave it out of one of the two"
        )
    optimiser.state["history"] = run.full([steps + 1], 0.0, "the steps' metrics")
    sized = [i for i, key in enumerate(keys) if rates[i] is None and first[key].use == "vector"]
    rms = work.prepare(cleans, sized, n_fitted)
    used = [optimiser.default_rate(i, rms[i]) if x is None else x for i, x in enumerate(rates)]
    no_slope = _AT_ITS_LEAST if isinstance(measures[0], Divergence) and not cleans else _NO_SLOPE
    course = Course(run, work, optimiser, listed, first, n_fitted, no_slope)
    return course.follow(steps, seed, batch_size, minimize, used)
