"""The passes of a fit. What no edit can change is computed once, and each step resumes from it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from ember import EmberError, Site
from ember.api.access import team_of
from ember.api.stepping import Resumed, Stepper
from ember.backends.capacity import surely_fits
from ember.errors import NotFinite
from ember.experiments import Job
from ember.experiments.learning import Key, Slopes, for_a_batch, join
from ember.formats.spool import Shelf
from ember.plan.values import Doubles, Floats
from ember.research.fitting.result import mean_of
from ember.research.measures import Divergence, Measure, Reading, Sloped, width_at
from ember.research.runner.items import Item, Work
from ember.research.runner.runner import Ids, Runner, Stage


class _Resumption(NamedTuple):
    """What a prompt's steps start from."""

    given: dict[Site, Floats]
    #: The logits that a KL divergence compares with.
    clean: Floats | None


class _Prepared(NamedTuple):
    start: _Resumption
    #: The metric without the edits.
    baseline: float
    #: For each site whose size is wanted, the sum of its squares, and their number.
    squares: list[tuple[float, int]]


def _squares(rows: Floats) -> tuple[float, int]:
    """The sum and the count of the rows' squares. Position 0 is often huge, so it is left out."""
    values = rows[len(rows) > 1 :].astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    return float((values * values).sum()), len(values)


def _prepared(stepper: Stepper, sized: list[Site], work: Work) -> list[_Prepared]:
    """Run a batch without the edits. `work.prepared` has any clean logits."""
    reading, found = Reading.of(work.data), []
    runs = reading.runs(work.model, work.prompts, [], work.experiment, {*stepper.captured, *sized})
    for run, item, clean in zip(runs, work.items, work.prepared, strict=True):
        if clean is None and isinstance(item.data, Divergence):
            clean = run.logits[-item.data.n_rows :].copy()
        value = reading.value(run.prompt, run.logits, run.logits if clean is None else clean)
        start = _Resumption(stepper.kept_of(item.number, run.captures), clean)
        found.append(_Prepared(start, value, [_squares(run.captures[site]) for site in sized]))
    return found


def _slopes(
    stepper: Stepper, learned: set[int], work: Work
) -> list[tuple[float, dict[Key, Doubles]]]:
    """Each prompt's metric, and its gradient for each array."""
    (edits, starts), slopes = work.prepared, Slopes()
    prompts = [
        Resumed(item.number, item.tokens, Sloped(item.data, start.clean), start.given)
        for item, start in zip(work.items, starts, strict=True)
    ]
    with np.errstate(all="ignore"):
        values = stepper.step(
            work.model, prompts, [work.experiment, slopes.watching_those(edits, learned)]
        )
    return [(value, slopes.sums[number]) for number, value in enumerate(values)]


def _values(work: Work) -> list[float]:
    """Each prompt's metric in a whole run under the edits, as any later call would find it."""
    reading, (edits, starts) = Reading.of(work.data), work.prepared
    runs = reading.runs(work.model, work.prompts, [], [work.experiment, edits])
    cases = [
        (run.prompt, run.logits, run.logits if start.clean is None else start.clean)
        for run, start in zip(runs, starts, strict=True)
    ]
    return reading.values(cases, team_of(work.model))


class Passes:
    """Computes a fit's prompts on the runner.

    Args:
        edits: The fit's, begun with the prompts.
        sites: For each array, the sites of its edit.
    """

    def __init__(
        self, run: Runner, ids: Ids, measures: list[Measure], edits: Job, sites: list[list[Site]]
    ) -> None:
        self._run, self._edits, self._sites = run, edits, sites
        learned, sloped = frozenset[Site]().union(*sites), [Sloped(x, None) for x in measures]
        self._stepper = Stepper(run.model, edits, learned, run.job.sites, ids, sloped)
        width = width_at(run.model, measures[0].site)
        n_bytes = 8 * max(each.n_rows * len(each.ids or range(width)) for each in measures)
        held, answers = self._stepper.captured | learned, run.answers
        self._items = run.items(ids, held, measures, copies=2, n_bytes=n_bytes, answers=answers)
        join(run.job, edits, [[*each, *answer] for each, answer in zip(ids, answers, strict=True)])
        self._starts = Shelf[_Resumption]()
        #: Each prompt's metric without the edits.
        self.baseline: list[float] = []

    def prepare(self, cleans: list[Floats] | None, sized: list[int], n_fitted: int) -> Doubles:
        """Run every prompt without the edits. Returns the RMS of each `sized` array's sites.

        What the steps need of those runs stays in memory while it is small, and else in a file.
        """
        sites = [site for index in sized for site in self._sites[index]]
        squares, n_bytes = np.zeros((len(sites), 2)), 0
        stage = Stage(
            partial(_prepared, self._stepper, sites),
            "preparing",
            prepare=lambda items: [cleans and cleans[item.number] for item in items],
        )
        for item, (start, baseline, own) in self._run.each(stage, self._items):
            if not math.isfinite(baseline):
                raise EmberError(f"without the edits, prompt {item.number}'s metric is {baseline}")
            if item.number < n_fitted:
                squares += np.reshape(own, (-1, 2))
            else:
                start = start._replace(given={})
            n_bytes += sum(x.nbytes for x in (*start.given.values(), start.clean) if x is not None)
            self._starts.append(start, in_memory=surely_fits(n_bytes))
            self.baseline.append(baseline)
        rms, by_site = np.zeros(len(self._sites)), dict(zip(sites, squares, strict=True))
        for index in sized:
            total, count = np.sum([by_site[site] for site in self._sites[index]], axis=0)
            rms[index] = math.sqrt(total / max(count, 1))
        return rms

    def _batch(
        self, arrays: dict[Key, Floats], items: list[Item]
    ) -> tuple[Job.Part, list[_Resumption]]:
        numbers = [item.number for item in items]
        return for_a_batch(self._edits.part(numbers), arrays), [self._starts[n] for n in numbers]

    def gradient(
        self, arrays: dict[Key, Floats], numbers: Iterable[int]
    ) -> tuple[float, list[Doubles]]:
        """The mean metric of some prompts, and its gradient for each array."""
        compute = partial(_slopes, self._stepper, {number for number, _ in arrays})
        prepare = partial(self._batch, arrays)
        stage = Stage(compute, "", sharing=False, is_aside=True, prepare=prepare)
        sums, values = {key: np.zeros(each.shape) for key, each in arrays.items()}, []
        n_bytes = sum(each.nbytes for each in sums.values())
        items = [self._items[number] for number in numbers]
        items = [item._replace(n_bytes=item.n_bytes + n_bytes) for item in items]
        for _, (value, slopes) in self._run.each(stage, items):
            values.append(value)
            for key, slope in slopes.items():
                if not np.isfinite(slope).all():
                    raise NotFinite("the gradient is not finite")
                sums[key] += slope
        return mean_of(values), [each / len(values) for each in sums.values()]

    def values(self, arrays: dict[Key, Floats]) -> Doubles:
        """Every prompt's metric under the edits."""
        stage = Stage(_values, "measuring", is_aside=True, prepare=partial(self._batch, arrays))
        values = np.array([value for _, value in self._run.each(stage, self._items)])
        if not np.isfinite(values).all():
            raise NotFinite("the metric is not finite")
        return values
