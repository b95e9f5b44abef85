"""`replay`: computes a saved result or a recorded run again, and compares the bits."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ember import Audio, EmberError, Image, Manifest, Model
from ember.api.batches import item_values
from ember.audit.recorded_model import (
    Opening,
    StrPath,
    open_recorded,
    other_arithmetic,
    other_engine,
    other_files,
)
from ember.audit.replay import Replay, replay_manifest
from ember.errors import as_path, is_many, whole_number
from ember.experiments import AnyExperiment
from ember.experiments.patch import with_used_rows
from ember.experiments.snapshot import Snapshot
from ember.formats.json_files import Json
from ember.readings import as_recorded
from ember.records.documents import ALTERED, locate_files
from ember.records.manifest import check_manifest, located_data
from ember.records.models import vocabulary_sha256
from ember.records.origin import Origin, Savable, values_of
from ember.research.findings.axes import place_of
from ember.research.findings.differences import Difference, count_numbers, differences
from ember.research.findings.loading import as_result, is_result, naming, read_record, result_in
from ember.research.findings.recomputing import BATCHES, SWEEPS, Code, Recomputation, check_code
from ember.research.metrics import AnyMetric

_MOST_SHOWN = 3  # Of the fields that differ.


def replay(
    manifest: Manifest | Savable | StrPath,
    model: Model | StrPath | None = None,
    *,
    threads: int | None = None,
    tokenizer: StrPath | None = None,
    experiment: AnyExperiment = None,
    mmproj: StrPath | None = None,
    media: Sequence[Image | Audio | StrPath] | None = None,
    n_gpu_layers: int | Literal["auto"] | None = None,
    device: str | int | None = None,
    type: str | None = None,
    adapters: Sequence[StrPath] | None = None,
    metric: AnyMetric | None = None,
    variants: Iterable[AnyExperiment] | None = None,
    sample: int | None = None,
    seed: int | None = None,
    progress: bool = False,
) -> Replay:
    """Compute a saved result or a recorded run again, and compare every bit. It saves nothing.

    Every file defaults to its recorded path, to where it was on this machine, or to one of the same
    name beside the record.

    Args:
        manifest: A result, a run's manifest, or the path of either.
        model: A loaded model, which brings its own adapters and settings, or a path or a hub name.
            A hub name without a revision means the recorded revision and `type`.
        threads: For a model that is not yet loaded. It changes no bit.
        tokenizer: Where the tokenizer.json is now, if one was used.
        experiment: The whole experiment, if any of it is a hook or a class of your own.
        mmproj: For a manifest, where the projector is now.
        media: For a manifest, each image or clip. Those that came from memory must be passed.
        n_gpu_layers: As in `ember.load`. Without it, the replay runs on the CPU.
        device: As in `ember.load`.
        type: What a hub checkpoint is converted to.
        adapters: Where each LoRA adapter is now. The strengths are the recorded ones.
        metric: For a result, the metric, if it is a function of your own.
        variants: For an own sweep, all the variants, if any has code of your own.
        sample: Compute only this many cells of a sweep, items of a batch, or prompts of an
            attribution, drawn at random. Other results are computed whole.
        seed: Of that draw. By default it is new each time, and `notes` reports it.
        progress: Show a bar while a result is computed.

    Returns:
        A `Replay`, which is true if everything agreed, and otherwise says what differs.
    """
    opening = Opening(threads, tokenizer, mmproj, n_gpu_layers, device, type, adapters)
    found = _record_in(manifest)
    if not isinstance(found, Savable):
        for name, value in {"metric": metric, "variants": variants, "sample": sample}.items():
            if value is not None:
                raise EmberError(f"{name} goes with a saved result, but this is a run's manifest")
        with as_recorded(found["runtime"]):
            return replay_manifest(found, model, opening, experiment, media)
    if mmproj is not None or media is not None:
        raise EmberError("a result holds the rows of its images and clips: give no mmproj or media")
    if sample is None and seed is not None:
        raise EmberError("seed goes with sample, the number of cells to draw")
    drawn = None if sample is None else _Sample.of(sample, seed)
    runtime = found.origin.model.sections["runtime"]
    with naming(found.origin.path or "the result"), as_recorded(runtime):
        code = code_of(metric, experiment, variants)
        return _replay_result(found, model, opening, code, drawn, progress)


def _record_in(given: object) -> Savable | Json:
    """A result, or a checked manifest's data."""
    if isinstance(given, Manifest):
        check_manifest(given.data, "the manifest")
        return located_data(given)
    if not isinstance(given, str | os.PathLike):
        return as_result(given)
    document = read_record(path := as_path(given))
    if is_result(document):
        return result_in(document, path)
    check_manifest(document, str(path))
    locate_files(document, path.parent)
    return document


def code_of(
    metric: AnyMetric | None, experiment: AnyExperiment, variants: Iterable[AnyExperiment] | None
) -> Code:
    if variants is not None and not is_many(variants):
        raise EmberError(f"variants must be a list of experiments, not {variants!r:.100}")
    return Code(metric, experiment, None if variants is None else list(variants))


class _Sample(NamedTuple):
    size: int
    seed: int

    @classmethod
    def of(cls, size: object, seed: object) -> "_Sample":
        seed = random.SystemRandom().randrange(10**6) if seed is None else seed
        return cls(whole_number("sample", size, 1), whole_number("seed", seed, 0))

    def among(self, population: int) -> list[int]:
        drawn = random.Random(self.seed).sample(range(population), min(self.size, population))
        return sorted(drawn)

    def note(self, population: int, unit: str) -> str:
        size = min(self.size, population)
        return f"{size:,} of the {population:,} {unit} were drawn, with the seed {self.seed}"


class _Computed(NamedTuple):
    """The saved values that were computed again, and what came out. A batch has no `origin`."""

    saved: Json
    again: Json
    origin: Origin | None
    notes: list[str]


def _covers(chunks: list[list[int]], length: int) -> bool:
    """A run's chunks say how its prompt was given, so they can only be checked against its ids."""
    covered = [position for ends in chunks for position in range(*ends)[: length + 1]]
    return covered in (list(range(length)), list(range(1, length)))  # A BOS belongs to none.


def _batch(job: Recomputation, saved: Json, sample: _Sample | None) -> _Computed:
    n_items = len(saved["items"])
    places = sample.among(n_items) if sample else range(n_items)
    again = dict(zip(places, map(item_values, job.items(places)), strict=True))
    kept = {place: saved["items"][place] for place in places}
    for place, item in kept.items():
        if "chunks" in item and _covers(item["chunks"], len(item["tokens"])):
            again[place]["chunks"] = item["chunks"]
    notes = [sample.note(n_items, "items")] if sample else []
    return _Computed({"items": kept}, {"items": again}, None, notes)


def _some_cells(job: Recomputation, saved: Json, sample: _Sample) -> _Computed:
    """The baselines of the prompts that are drawn come with them, and are compared too."""
    chosen = np.zeros(saved["values"].shape, bool)
    chosen.flat[sample.among(chosen.size)] = True
    again = job.whole(sample=chosen)
    prompts = chosen.reshape(len(chosen), -1).any(axis=1)
    masked = {
        name: np.ma.array(cells, mask=~chosen if name == "values" else ~prompts)
        for name, cells in saved.items()
        if isinstance(cells, np.ndarray)
    }
    notes = [sample.note(chosen.size, "cells")]
    return _Computed(saved | masked, values_of(again), again.origin, notes)


def _some_prompts(job: Recomputation, saved: Json, n_prompts: int, sample: _Sample) -> _Computed:
    """Every array of these jobs has the prompts first."""
    numbers = sample.among(n_prompts)
    computed, masked, again = values_of(job.some_prompts(numbers)), {}, {}
    # A sweep by position takes its `columns` and `positions` from the first prompt.
    not_computed = {"verification"} if 0 in numbers else {"verification", "columns", "positions"}
    for name, cells in saved.items():
        if isinstance(cells, np.ndarray):
            left_out = np.ones(cells.shape, bool)
            left_out[numbers] = False
            masked[name], again[name] = np.ma.array(cells, mask=left_out), computed[name]
            if computed[name].shape[1:] == cells.shape[1:]:  # Otherwise the shapes are reported.
                again[name] = np.zeros_like(cells)
                again[name][numbers] = computed[name]
        elif name not in not_computed:
            masked[name], again[name] = cells, computed[name]
    return _Computed(masked, again, None, [sample.note(n_prompts, "prompts")])


def _compute(job: Recomputation, origin: Origin, saved: Json, sample: _Sample | None) -> _Computed:
    name = origin.job
    if name in BATCHES:
        return _batch(job, saved, sample)
    if sample and name in SWEEPS:
        return _some_cells(job, saved, sample)
    if sample and job.splits_by_prompt:
        return _some_prompts(job, saved, origin.n_prompts, sample)
    again = job.whole()
    notes = [f"this {name} cannot be computed in part, so all of it was checked"] if sample else []
    return _Computed(saved, values_of(again), again.origin, notes)


def open_model(
    origin: Origin,
    model: Model | StrPath | None,
    opening: Opening,
    check: Callable[[Model], None] = lambda model: None,
) -> Model:
    recorded = origin.model.describe()
    opened = open_recorded(recorded, model, opening, check)
    return opened if "saes" in recorded else opened.unspliced()  # Unedited, they change no bit.


def other_tokens(origin: Origin, model: Model) -> Iterator[str]:
    """Whether the recorded ids mean something else to this model."""
    recorded, shown = origin.model.describe()["tokenizer"], set(origin.spellings.known)
    if recorded["sha256"] != model.describe()["tokenizer"]["sha256"]:
        # Converters spell special tokens differently, so skip those in no prompt or answer.
        shown &= set(model.tokenizer.ordinary_ids())
    ids = sorted(origin.mentioned_ids() | shown)
    both = origin.token_bytes(ids), model.tokenizer.token_bytes(ids)
    for token, old, new in zip(ids, *both, strict=True):
        if old != new:
            old_text, new_text = (each.decode(errors="backslashreplace") for each in (old, new))
            yield f"another tokenizer: the id {token} was {old_text!r}, and is now {new_text!r}"
            return
    if recorded["vocabulary_sha256"] != vocabulary_sha256(model.tokenizer):
        yield "another tokenizer: its ordinary tokens do not have tokenizer.vocabulary_sha256"


def other_code(origin: Origin, code: Code, again: Origin | None) -> Iterator[Difference]:
    """Whether what was passed in, or derived from the settings, is what the result records."""
    arguments = origin.arguments
    assert arguments is not None
    if code.experiment is not None:
        steps = with_used_rows(arguments.experiment.describe())
        yield from differences(steps, Snapshot.of(code.experiment).describe(), "experiment")
    if code.variants is not None:
        recorded = [with_used_rows(variant.describe()) for variant in arguments.variants or ()]
        passed = [Snapshot.of(variant).describe() for variant in code.variants]
        yield from differences(recorded, passed, "variants")
    if again and again.arguments:
        yield from differences(arguments.metrics, again.arguments.metrics, "metrics")
        yield from differences(origin.prompts, again.prompts, "prompts")


def _told(found: Difference, place: str = "") -> str:
    where = f"{found.where} ({place})" if place else found.where
    told = f"{where} is {found.saved!r:.200} in the file, but {found.again!r:.200} in the replay"
    return told if found.n_cells == 1 else f"{told} ({found.n_cells:,} cells differ)"


def _other_values(found: list[Difference], origin: Origin, saved: Json) -> Iterator[str]:
    for each in found[:_MOST_SHOWN]:
        yield _told(each, place_of(each.field.removeprefix("values."), each.cell, origin, saved))
    if len(found) > _MOST_SHOWN:
        yield f"{len(found) - _MOST_SHOWN:,} more field(s) differ"


def _replay_result(
    result: Savable,
    given: Model | StrPath | None,
    opening: Opening,
    code: Code,
    sample: _Sample | None,
    progress: bool,
) -> Replay:
    origin, saved = result.origin, values_of(result)
    recorded = origin.model.describe()
    if cause := other_arithmetic(recorded["runtime"]):
        return Replay([f"{cause}. compare_results (--compare) measures how far the values moved"])
    check_code(origin, code, "replay({file}{code})")
    model = open_model(origin, given, opening)
    causes, n_harmless = other_files(recorded, model)
    causes += [*other_engine(recorded["runtime"], model), *other_tokens(origin, model)]
    was, now = recorded["tokenizer"], model.describe()["tokenizer"]
    if not (causes or was["path"] or now["path"]) and was["sha256"] != now["sha256"]:
        causes.append("tokenizer.sha256 is not that of the model's own vocabulary")
    is_another_model = len(causes) > n_harmless
    try:
        job = Recomputation(origin, model, code, progress)
        computed = _compute(job, origin, saved, sample)
    except EmberError as error:
        if not is_another_model:
            raise
        return Replay([*causes, f"it cannot compute the result: {error}"])
    found = list(differences(computed.saved, computed.again, "values"))
    remarks = [_told(each) for each in other_code(origin, code, computed.origin)][:_MOST_SHOWN]
    notes, n_checked = computed.notes, count_numbers(computed.saved)
    if not found and not is_another_model and not remarks:
        if origin.is_altered:
            return Replay([ALTERED], notes=causes + notes, values_checked=n_checked)
        return Replay([], notes=causes + notes, values_checked=n_checked)
    causes += [*remarks, *_other_values(found[:1] if is_another_model else found, origin, saved)]
    if is_another_model and found:
        notes = [*notes, "compare_results (--compare) measures how far another model agrees"]
    field = found[0].where if found else None
    return Replay(causes, notes=notes, values_checked=n_checked, field=field)
