"""Measures each of many prompts under each of many variants."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model
from ember.api.access import team_of
from ember.backends.capacity import surely_fits
from ember.experiments import AnyExperiment, Job
from ember.formats.json_files import Json
from ember.plan.values import Doubles, Floats
from ember.readings import READING_VERSION
from ember.research.measures import (
    Measure,
    OfFunction,
    Reading,
    site_of,
    wanted_ids,
    width_at,
)
from ember.research.runner.checkpoint import describe_prompts, digest
from ember.research.runner.items import Item, Work, cache_bytes, site_bytes
from ember.research.runner.runner import Ids, Runner, Stage, added

# An item is one prompt under this many variants, for which the prompt itself runs once.
_ITEM_VARIANTS = 512
_BATCH_ROWS = 40  # Each variant repeats some of these rows, so few of them fill a pass.
# With up to this many ids, all batches share one output head, which is compiled once.
_FEW_IDS = 256
# So many runs are measured at a time, if memory allows, so that threads can share their rows.
_MEASURED_RUNS = 64


class Built(NamedTuple):
    """A batch's variants. They may copy values from other prompts' runs, which are the donors."""

    variants: Sequence[AnyExperiment]
    donor_logits: list[Floats] | None = None


#: Makes a batch's variants where the batch runs, given the experiment in the background.
Recipe = Callable[[Model, Reading, AnyExperiment], Built]


class Variants(ABC):
    """A sweep's variants, which are made a batch at a time."""

    #: Whether `kl_divergence` compares with the donors' logits, and not with the prompts' own.
    donors_are_clean = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def recipe(self, prompts: list[int], variants: Sequence[int]) -> Recipe: ...

    @abstractmethod
    def describe(self) -> object:
        """The variants, as a checkpoint of version 1 hashed them."""

    def held_sites(self, variants: Sequence[int]) -> Sequence[str]:
        """The sites whose values are kept of each prompt while these variants run."""
        return ()

    def most_together(self, prompts: list[int]) -> int:
        """How many variants of these prompts the memory budget has room to build at once."""
        return len(self)


class Measured(NamedTuple):
    """A sweep's metrics: `values`, [prompts, variants], and those of each prompt and its donor."""

    values: Doubles
    baseline: Doubles
    donors: Doubles


class _Run(NamedTuple):
    prompt: int
    logits: Floats
    #: The variant's place among the item's, or "baseline" or "donor".
    place: int | str


def _named(run: _Run, items: list[Item]) -> str:
    item = items[run.prompt]
    if isinstance(run.place, int):
        return f"prompt {item.number}, variant {item.kind[run.place]}"
    return f"prompt {item.number}, {'its donor' if run.place == 'donor' else 'without a variant'}"


def _measure(ids: tuple[int, ...] | None, donors_are_clean: bool, work: Work) -> list[Json]:
    """Measure a batch. The first item's value also has each variant's firings in all of it."""
    reading, firings = Reading(work.data, ids or wanted_ids(work.data)), []
    found: list[Json] = [
        {"values": np.empty(len(item.kind)), "donor": np.nan} for item in work.items
    ]
    clean, team = dict[int, Floats](), team_of(work.model)

    def measure(runs: list[_Run]) -> None:
        try:
            values = reading.values([(x.prompt, x.logits, clean[x.prompt]) for x in runs], team)
        except EmberError as error:
            if len(runs) == 1:
                raise EmberError(f"{_named(runs[0], work.items)}: {error}") from error
            for run in runs:  # This finds the run that is at fault.
                measure([run])
            raise
        for (prompt, _, place), value in zip(runs, values, strict=True):
            own: Any = found[prompt] if isinstance(place, str) else found[prompt]["values"]
            own[place] = value

    for first, recipe in work.prepared:
        variants, donor_logits = recipe(work.model, reading, work.experiment)
        clean |= enumerate(donor_logits if donors_are_clean else ())
        waiting: list[_Run] = []
        runs = reading.runs(work.model, work.prompts, variants, work.experiment)
        for prompt, variant, logits, _ in runs:
            if variant is None:
                clean.setdefault(prompt, logits)
            else:
                work.advance(1)
            waiting.append(_Run(prompt, logits, "baseline" if variant is None else first + variant))
            is_full = not surely_fits((len(waiting) + 1) * logits.nbytes)
            if is_full or len(waiting) == _MEASURED_RUNS:
                measure(waiting)
                waiting = []
        measure(waiting + [_Run(*each, "donor") for each in enumerate(donor_logits or ())])
        firings += [each.firings for each in variants if isinstance(each, Job.Part)]
    return [own | {"firings": [] if number else firings} for number, own in enumerate(found)]


def _recipes(variants: Variants, items: list[Item]) -> list[tuple[int, Recipe]]:
    numbers, own = [item.number for item in items], items[0].kind
    step = variants.most_together(numbers)
    return [(at, variants.recipe(numbers, own[at : at + step])) for at in range(0, len(own), step)]


def _items(
    model: Model,
    prompts: Ids,
    measures: list[Measure],
    variants: Variants,
    wanted: NDArray[np.bool_] | None,
) -> Iterator[Item]:
    width = width_at(model, site_of(measures))
    cache, n_logits = cache_bytes(model), len(wanted_ids(measures) or ()) or width
    for first in range(0, len(variants), _ITEM_VARIANTS):
        some = range(len(variants))[first : first + _ITEM_VARIANTS]
        held = site_bytes(model, variants.held_sites(some))
        for number, (ids, measure) in enumerate(zip(prompts, measures, strict=True)):
            own = some if wanted is None else [each for each in some if wanted[number, each]]
            n_rows = len(ids) + len(measure.continuation)
            # The values and the logits are those of the prompt, of its donor and of a variant.
            n_bytes = cache(n_rows) + 3 * (held(n_rows) + 4 * measure.n_rows * n_logits)
            if own:
                yield Item(number, ids, n_bytes, measure, own, len(own), is_counted=own[0] == 0)


def measure_variants(
    run: Runner,
    prompts: Ids,
    measures: list[Measure],
    variants: Variants,
    wanted: NDArray[np.bool_] | None = None,
    is_aside: bool = False,
) -> Measured:
    """Measure each prompt under each variant. Where `wanted` is False, the value is NaN."""
    if not is_aside:
        run.begin(prompts, run.answers)
    state: Json = {"values": run.full((len(prompts), len(variants)), np.nan)}
    state |= {name: run.full([len(prompts)], np.nan) for name in ("baseline", "donors")}
    state["firings"] = [[0] * len(job.firings) for job in run.variant_jobs]

    def keep(number: int, own: Sequence[int], value: Json) -> None:
        state["values"][number, own] = value["values"]
        state["baseline"][number], state["donors"][number] = value["baseline"], value["donor"]
        for index, firings in zip(own, value["firings"], strict=False):
            state["firings"][index] = added(state["firings"][index], firings)

    for number, own, value in _of_version_1(run, prompts, measures, variants):
        wanted = np.ones(state["values"].shape, bool) if wanted is None else wanted
        wanted[number, own] = False
        keep(number, own, value)
    all_ids = wanted_ids(measures)
    ids = all_ids if all_ids and len(all_ids) <= _FEW_IDS else None
    compute = partial(_measure, ids, variants.donors_are_clean)
    prepare = partial(_recipes, variants)
    stage = Stage(compute, "sweeping", "run", _BATCH_ROWS, is_aside=is_aside, prepare=prepare)
    items = list(_items(run.model, prompts, measures, variants, wanted))
    for item, value in run.each(stage, items, state):
        keep(item.number, item.kind, value)
    for job, firings in zip(run.variant_jobs, state.pop("firings"), strict=True):
        job.add(firings)
    return Measured(**state)


def _of_version_1(
    run: Runner, prompts: Ids, measures: list[Measure], variants: Variants
) -> Iterator[tuple[int, range, Json]]:
    """The prompts, variants and values that a checkpoint from ember 0.6.0 or earlier has."""

    def identity() -> str:
        model, key = run.model, run.options.get("checkpoint_key")
        built_in = [repr(each) for each in measures if not isinstance(each, OfFunction)]
        hashed: list[object] = [model.sha256, model.arithmetic, describe_prompts(prompts), built_in]
        hashed += [variants.describe(), run.job.describe(), repr(key)]
        hashed += [adapter.fingerprint for adapter in model.adapters]
        hashed += [sae.sha256 for sae in model.saes]
        jobs = run.job, *run.variant_jobs
        is_alike = all(job.was_read_alike(prompts, run.answers) for job in jobs)
        return digest(hashed if is_alike else [*hashed, READING_VERSION])

    for shard in run.checkpoint.shards(identity) if run.checkpoint else ():
        first_prompt, _, first = map(int, re.findall(r"\d+", shard["shard"]))
        if first == 0:
            run.job.add(shard["background_firings"])
        for at, values in enumerate(shard["values"]):
            value = {"values": values, "baseline": shard["baseline"][at]}
            value["donor"] = shard["donors"][at] if shard["donors"] else np.nan
            value["firings"] = [] if at else shard["firings"]
            yield first_prompt + at, range(first, first + len(values)), value
