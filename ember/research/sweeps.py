"""The sweep: a metric for each of many variants on each of many prompts."""

import hashlib
import json
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model
from ember.errors import as_path
from ember.experiments import AnyExperiment, Job
from ember.formats.json_files import Json
from ember.readings import READING_VERSION
from ember.research.arrays import Doubles, Floats
from ember.research.checkpoint import Checkpoint
from ember.research.cluster import Scheduler, run_shards
from ember.research.measures import Measure, OfFunction, Reading, wanted_ids
from ember.research.metrics import AnyMetric, answered, measures_for, name_of
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups

# A shard is some prompts with some variants. Its prompts run once for all its variants, and a
# kill loses at most one shard.
_SHARD_ROWS, _SHARD_VARIANTS = 40, 512
_FEW_IDS = 256  # Up to this many, all shards share one output head, which is compiled once.


class Options(TypedDict, total=False):
    """How any sweep is run. None of these changes a result."""

    scheduler: Scheduler | None
    progress: bool
    checkpoint: str | os.PathLike[str] | None
    checkpoint_key: str | None


class SampleOptions(Options, total=False):
    """A replay's. Only the cells that `sample` marks, in the shape of the values, are computed."""

    sample: NDArray[np.bool_]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Finding):
    """The result of `sweep`.

    Attributes:
        metric: The metric's name.
        values: The metric, [prompts, variants].
        baseline: The metric without a variant, [prompts].
    """

    metric: str
    values: Doubles = field(repr=False)
    baseline: Doubles

    @property
    def change(self) -> Doubles:
        """[variants]: the mean over the prompts of the metric minus its baseline."""
        mean: Doubles = (self.values - self.baseline[:, None]).mean(axis=0)
        return mean


class Built(NamedTuple):
    """A shard's variants. They may copy values from other prompts' runs, which are the donors."""

    variants: Sequence[AnyExperiment]
    donor_logits: list[Floats] | None = None


#: Makes a shard's variants where the shard runs, given the experiment in the background.
Recipe = Callable[[Model, Reading, AnyExperiment], Built]


class Variants(ABC):
    """A sweep's variants, which are made a shard at a time."""

    #: Whether `kl_divergence` compares with the donors' logits, and not with the prompts' own.
    donors_are_clean = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def recipe(self, prompts: range, variants: Sequence[int]) -> Recipe: ...

    @abstractmethod
    def describe(self) -> object:
        """The variants as JSON."""

    def most_together(self, prompts: range) -> int:
        """How many of them a shard of these prompts has room for."""
        return len(self)

    def marked(self, cells: NDArray[np.bool_]) -> list[int]:
        """The variants that `cells` marks. It has the shape of one prompt's part of the result."""
        numbers: list[int] = np.flatnonzero(cells).tolist()
        return numbers

    def jobs(self) -> Sequence[Job]:
        """One for each variant, if they are a user's experiments."""
        return ()


class _Listed(Variants):
    def __init__(self, model: Model, variants: Iterable[AnyExperiment]) -> None:
        if not isinstance(variants, Iterable) or isinstance(variants, str | dict):
            raise EmberError(f"variants must be a list of experiments, not {variants!r:.100}")
        self.experiments, self._jobs = list(variants), []
        for index, variant in enumerate(self.experiments):
            try:
                self._jobs.append(Job(model, variant))
            except EmberError as error:
                raise EmberError(f"variants[{index}]: {error}") from error
        if not self._jobs:
            raise EmberError("variants must hold at least one experiment")

    def __len__(self) -> int:
        return len(self._jobs)

    def jobs(self) -> Sequence[Job]:
        return self._jobs

    def recipe(self, prompts: range, variants: Sequence[int]) -> Recipe:
        return partial(_as_they_are, [self._jobs[index].part(prompts) for index in variants])

    def describe(self) -> object:
        return [digest(job.describe()) for job in self._jobs]


def _as_they_are(variants: Sequence[AnyExperiment], *_: object) -> Built:
    return Built(variants)


def digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def describe_prompts(prompts: Iterable[list[int]]) -> list[list[int | str]]:
    """The ids of an image are placeholders, and pickling one gives its row."""
    return [
        [t if type(t) is int else hashlib.sha256(pickle.dumps(t, 5)).hexdigest() for t in prompt]
        for prompt in prompts
    ]


def answers_of(measures: list[Measure]) -> list[tuple[int, ...]]:
    """The tokens that are read after each prompt."""
    return [each.continuation for each in measures]


class _Shard(NamedTuple):
    numbers: range
    variants: Sequence[int]
    prompts: list[list[int]]
    reading: Reading
    recipe: Recipe
    background: Job.Part
    donors_are_clean: bool

    @property
    def name(self) -> str:
        return f"prompts {self.numbers[0]}-{self.numbers[-1]}, variants from {self.variants[0]}"


class Measured(NamedTuple):
    """`values` is [prompts, variants]. The others are the metric of each prompt and its donor."""

    values: Doubles
    baseline: Doubles
    donors: Doubles


def _run_shard(tick: Callable[[int], object] | None, model: Model, shard: _Shard) -> Json:
    reading, n_prompts = shard.reading, len(shard.prompts)
    variants, donor_logits = shard.recipe(model, reading, shard.background)
    values, baseline = np.empty((n_prompts, len(variants))), [0.0] * n_prompts
    clean = list(donor_logits or ()) if shard.donors_are_clean else []

    def measured(prompt: int, logits: Floats, what: str) -> float:
        try:
            return reading.value(prompt, logits, clean[prompt])
        except EmberError as error:
            raise EmberError(f"prompt {shard.numbers[prompt]}, {what}: {error}") from error

    for prompt, variant, logits, _ in reading.runs(
        model, shard.prompts, variants, shard.background
    ):
        if variant is None:
            if not shard.donors_are_clean:
                clean.append(logits)
            baseline[prompt] = measured(prompt, logits, "without a variant")
            continue
        values[prompt, variant] = measured(prompt, logits, f"variant {shard.variants[variant]}")
        if tick:
            tick(1)
    return {
        "shard": shard.name,
        "values": values.tolist(),
        "baseline": baseline,
        "donors": [measured(i, each, "its donor") for i, each in enumerate(donor_logits or ())],
        "background_firings": shard.background.firings,
        "firings": [each.firings for each in variants if isinstance(each, Job.Part)],
    }


def _assignments(
    model: Model, prompts: list[list[int]], variants: Variants, sample: NDArray[np.bool_] | None
) -> Iterator[tuple[range, Sequence[int]]]:
    """Groups of prompts, each with the variants to run on it."""
    if sample is None:
        for numbers in groups(model, prompts, _SHARD_ROWS):
            yield numbers, range(len(variants))
        return
    for number, cells in enumerate(sample):
        if cells.any():  # A feature that is never active is no variant, but needs the baseline.
            yield range(number, number + 1), variants.marked(cells) or [0]


def _shards(
    model: Model,
    prompts: list[list[int]],
    measures: list[Measure],
    variants: Variants,
    background: Job,
    sample: NDArray[np.bool_] | None,
) -> Iterator[_Shard]:
    all_ids = wanted_ids(measures)
    for numbers, wanted in _assignments(model, prompts, variants, sample):
        own = slice(numbers.start, numbers.stop)
        ids = all_ids if all_ids and len(all_ids) <= _FEW_IDS else wanted_ids(measures[own])
        together = min(_SHARD_VARIANTS, variants.most_together(numbers))
        for first in range(0, len(wanted), together):
            some = wanted[first : first + together]
            yield _Shard(
                numbers,
                some,
                prompts[own],
                Reading(measures[own], ids),
                variants.recipe(numbers, some),
                background.part(numbers),
                variants.donors_are_clean,
            )


def _checkpoint(
    model: Model,
    prompts: list[list[int]],
    measures: list[Measure],
    variants: Variants,
    background: Job,
    options: Options,
) -> Checkpoint | None:
    path, key = options.get("checkpoint"), options.get("checkpoint_key")
    if path is None:
        if key is not None:
            raise EmberError("checkpoint_key needs checkpoint, the file's path")
        return None
    described, jobs = variants.describe(), [background, *variants.jobs()]
    # A measure's repr is part of the checkpoint's hash: changing it would orphan stored ones.
    built_in = [repr(each) for each in measures if not isinstance(each, OfFunction)]
    if key is None and (any(job.has_user_code for job in jobs) or len(built_in) < len(measures)):
        raise EmberError(
            "a checkpoint cannot tell whether your own functions or classes have changed. Give "
            "checkpoint_key, any text that you change whenever they do"
        )
    hashed = [model.sha256, model.arithmetic, describe_prompts(prompts), built_in, described]
    hashed += [background.describe(), repr(key)]
    hashed += [adapter.fingerprint for adapter in model.adapters]
    hashed += [sae.sha256 for sae in model.saes]
    if not all(job.was_read_alike(prompts, answers_of(measures)) for job in jobs):
        hashed.append(READING_VERSION)
    # An observer would miss the shards that are skipped.
    return Checkpoint(as_path(path), digest(hashed), reuse=not any(job.observers for job in jobs))


def measure_variants(
    model: Model,
    prompts: list[list[int]],
    measures: list[Measure],
    variants: Variants,
    experiment: AnyExperiment,
    options: Options,
) -> Measured:
    if unknown := options.keys() - SampleOptions.__annotations__.keys():
        raise TypeError(f"a sweep got an unexpected keyword argument {min(unknown)!r}")
    background, scheduler = Job(model, experiment), options.get("scheduler")
    answers, jobs = answers_of(measures), variants.jobs()
    for job in (background, *jobs):
        if scheduler is not None:
            job.require_every_batch_here("scheduler=")
        job.begin(prompts, answers)
    checkpoint = _checkpoint(model, prompts, measures, variants, background, options)
    sample = cast(SampleOptions, options).get("sample")
    values = np.full((len(prompts), len(variants)), np.nan)
    result = Measured(values, np.full(len(prompts), np.nan), np.full(len(prompts), np.nan))

    def keep(shard: _Shard, found: Json) -> None:
        rows = slice(shard.numbers.start, shard.numbers.stop)
        result.values[rows, list(shard.variants)] = found["values"]
        result.baseline[rows], result.donors[rows] = found["baseline"], found["donors"] or np.nan
        for index, firings in zip(shard.variants, found["firings"], strict=False):
            jobs[index].add(firings)
        if shard.variants[0] == 0:  # Later shards of these prompts repeat the baseline.
            background.add(found["background_firings"])

    with progress_bar(options.get("progress", False), "sweeping", result.values.size, "run") as bar:

        def missing() -> Iterator[_Shard]:
            for shard in _shards(model, prompts, measures, variants, background, sample):
                if checkpoint and shard.name in checkpoint.finished:
                    keep(shard, checkpoint.finished[shard.name])
                    bar.update(len(shard.numbers) * len(shard.variants))
                else:
                    yield shard

        work = partial(_run_shard, bar.update if scheduler is None else None)
        for shard, found in run_shards(model, work, missing(), scheduler):
            keep(shard, found)
            if checkpoint:
                checkpoint.add(found)
            if scheduler is not None:
                bar.update(len(shard.numbers) * len(shard.variants))
    for job in (background, *jobs):
        job.finish(sum(map(len, [*prompts, *answers])))
    return result


def sweep(
    model: Model,
    prompts: Prompts,
    variants: Iterable[AnyExperiment],
    metric: AnyMetric,
    experiment: AnyExperiment = None,
    **options: Unpack[Options],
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
        **options: `progress=True` shows a bar, and `scheduler` is a Dask cluster. With
            `checkpoint`, a path, the same call goes on after a kill. A sweep with any code of your
            own then needs `checkpoint_key`, any text that you change whenever that code does.

    Returns:
        A `Sweep`, whose `values` are [prompts, variants].
    """
    ids, metric = answered(model, prompts, metric)
    measures, listed = measures_for(model, metric, ids), _Listed(model, variants)
    values, baseline, _ = measure_variants(model, ids, measures, listed, experiment, options)
    result = Sweep(name_of(metric), values, baseline)
    return recorded(
        result,
        model,
        "sweep",
        {"prompts": ids},
        {},
        metric=describe_metric(result.metric, measures),
        experiment=experiment,
        variants=listed.experiments,
    )
