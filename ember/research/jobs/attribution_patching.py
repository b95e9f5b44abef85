"""Attribution patching: a whole patching sweep estimated from one backward pass."""

from __future__ import annotations

from functools import partial, reduce
from typing import Annotated

import numpy as np

from ember import EmberError, Gradients, Site
from ember.api.access import with_ngrams
from ember.api.gradients import Rule
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.plan.values import Doubles, Floats
from ember.records.fields import Stored
from ember.research.jobs.patch_sweep import (
    Direction,
    PatchSweep,
    Verification,
    patch_result,
    patched_cells,
)
from ember.research.measures import (
    Divergence,
    Measure,
    Reading,
    Sloped,
    SlopedMetric,
    reaching,
    require_gradients,
    site_of,
    with_answer,
)
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.items import GRADIENT_ROWS, Work
from ember.research.runner.runner import Runner, Stage
from ember.research.sweeping.cells import BY_POSITION, Cells, Layers, Over, Positions
from ember.research.sweeping.variants import measure_variants

# One unit is a small change, which the true derivative follows best. On GPT-2, the 20 largest
# estimates for neurons correlate 0.97 with patching under "exact", and 0.62 under "relp".
_SINGLE_UNITS = ("neurons", "experts", "features")


def _by_column(
    new: Floats, base: Gradients, site: Site, positions: list[int] | None, by_position: bool
) -> Doubles:
    rows = positions or slice(None)
    terms = new[rows].astype(np.float64)
    terms -= with_answer(base, site, "activations")[rows]
    terms *= with_answer(base, site)[rows]
    by_column = terms if by_position else terms.sum(axis=0)
    sums: Doubles = by_column.reshape(len(by_column), -1).sum(axis=1)
    return sums


def _estimate(sites: list[Site], by_position: bool, rule: Rule, work: Work) -> list[Json]:
    measures, donor_ids, chosen = zip(*work.data, strict=True)
    # Gradients need a site, even if all come after the metric's own.
    read = reaching(work.model, with_ngrams(work.model, *sites), measures) or sites[:1]
    reading = Reading.of(measures)
    donors = list(reading.runs(work.model, list(donor_ids), [], work.experiment, read))
    clean = [None if each.ids else run.logits for each, run in zip(measures, donors, strict=True)]
    metric = SlopedMetric(list(map(Sloped, measures, clean)))
    bases = work.model.gradients_batch(
        work.prompts, metric, read, rule, work.experiment, capture=read
    )
    found = []
    for donor, base, positions in zip(donors, bases, chosen, strict=True):
        sums = []
        for site in sites:  # Only one site's terms are float64 at a time.
            if site not in read:
                n_columns = len(positions) if by_position else work.model.site_shape(site)[0]
                sums.append(np.zeros(n_columns or 0))
                continue
            parts = (
                _by_column(donor.captures[at], base, at, positions, by_position)
                for at in with_ngrams(work.model, site)
                if at in read
            )
            sums.append(reduce(np.add, parts))
        of_donor = reading.value(donor.prompt, donor.logits, donor.logits)
        found.append(
            {"values": base.value + np.concatenate(sums), "own": base.value, "donors": of_donor}
        )
    return found


def _verified(
    run: Runner, cells: Cells, measures: list[Measure], estimated: Doubles, count: int
) -> Verification:
    largest = np.argsort(-np.abs(estimated), kind="stable")[:count]
    some = cells.only(largest)
    exact = measure_variants(run, cells.prompts, measures, some, is_aside=True)
    places = [(site.layer or 0, column) for site, column in some.cells(range(len(some)))]
    changes = (exact.values - exact.baseline[:, None]).mean(axis=0)
    return Verification(places, estimated[largest], changes)


@job("prompt")
def attribution_patching(
    run: Runner,
    clean: Prompts,
    corrupt: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    rule: Annotated[Rule | None, Stored(Rule)] = None,
    verify: int = 10,
    direction: Direction = "denoise",
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
) -> PatchSweep:
    """As `patch_sweep`, but each effect is estimated as (new value - old value) . gradient.

    The largest estimates are then checked by patching. The other arguments are those of
    `patch_sweep`.

    Args:
        metric: A built-in metric.
        rule: "relp" or "exact". By default "relp", but "exact" for neurons, experts and features,
            and with an `activation` or a `projection` as the metric.
        verify: How many of the largest effects are run exactly, for the result's `verification`.

    Returns:
        A `PatchSweep`, whose estimated `values` are [prompts, layers, columns].
    """
    good, bad, measures = run.pairs(clean, corrupt, metric)
    # A metric of a site reads a small part of the model. Where a neuron's activation falls as its
    # input rises, "relp" even gives it a slope of the wrong sign.
    rule = rule or ("exact" if over in _SINGLE_UNITS or site_of(measures) else "relp")
    run.used(rule=rule)
    cells = patched_cells(run, good, bad, over, direction, layers, positions)
    require_gradients(measures)
    if direction == "noise" and any(isinstance(measure, Divergence) for measure in measures):
        raise EmberError('a KL divergence has no slope at the clean run: use direction="denoise"')
    everywhere = [None] * len(good)
    data = list(zip(measures, cells.donors or (), cells.chosen or everywhere, strict=True))
    # The three copies are the donor's values, the prompt's own, and their gradients.
    items = run.items(cells.prompts, cells.sites, data, copies=3, answers=run.answers)
    estimate = partial(_estimate, cells.sites, over in BY_POSITION, rule)
    stage = Stage(estimate, "estimating", "pair", GRADIENT_ROWS, sharing=False)
    found = run.stacked(stage, items, {"values": [len(cells)], "own": [], "donors": []})
    verification = None
    if verify and run.wanted is None:
        estimated = (found["values"] - found["own"][:, None]).mean(axis=0)
        verification = _verified(run, cells, measures, estimated, verify)
    return patch_result(cells, direction, **found, rule=rule, verification=verification)
