"""`replay`: computes a saved result or a recorded run again, and compares the bits."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember import Audio, EmberError, Image, Manifest, Model
from ember.audit.differences import Mismatch, Replay, count_numbers, differences, verdict
from ember.audit.loading import as_result, is_result, naming_file, read_record, result_in
from ember.audit.manifests import replay_manifest
from ember.audit.probes import replay_probe
from ember.audit.recomputing import (
    Code,
    check_code,
    code_of,
    computed_again,
    open_model,
    other_code,
    other_tokens,
)
from ember.audit.recorded_model import Opening, StrPath, other_arithmetic, other_engine, other_files
from ember.errors import as_path, whole_number
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.readings import as_recorded
from ember.records.documents import locate_files
from ember.records.manifest import check_manifest, located_data
from ember.records.result import Savable, added_since, axes_of, place_in, values_of
from ember.research.jobs.probe import Probe
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import JOBS

_MOST_SHOWN = 3  # A replay names at most this many of the fields that differ.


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
    progress: bool | None = None,
) -> Replay:
    """Compute a saved result or a recorded run again, and compare every bit. It saves nothing.

    Every file defaults to its recorded path, to where it was on this machine, or to one of the same
    name beside the record.

    Args:
        manifest: A result, a run's manifest, or the path of either.
        model: A loaded model, which brings its own adapters and settings, or a path or a hub name.
            A hub name without a revision means the recorded revision and `type`. For a probe,
            the directory of its extraction.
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
        seed: The seed of that draw. By default it is new each time, and `notes` reports it.
        progress: Whether to show a bar while a result is computed.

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
    drawn = None if sample is None else _Draw.of(sample, seed)
    runtime = found.origin.model.sections["runtime"]
    with naming_file(found.origin.path or "the result"), as_recorded(runtime):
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


class _Draw(NamedTuple):
    size: int
    seed: int

    @classmethod
    def of(cls, size: object, seed: object) -> "_Draw":
        seed = random.SystemRandom().randrange(10**6) if seed is None else seed
        return cls(whole_number("sample", size, 1), whole_number("seed", seed, 0))

    def drawn(self, result: Savable) -> tuple[NDArray[np.bool_] | None, list[str]]:
        """What to compute, on the axes along which the job has parts, and a note on that."""
        job, values = result.origin.job, values_of(result)
        if not (parts := JOBS[job].parts):
            return None, [f"this {job} cannot be computed in part, so all of it was checked"]
        key = next(key for key, axes in axes_of(result).items() if axes[: len(parts)] == parts)
        wanted = np.zeros(getattr(values[key], "shape", [len(values[key])])[: len(parts)], bool)
        size, unit = min(self.size, wanted.size), "cell" if len(parts) > 1 else parts[0]
        wanted.flat[random.Random(self.seed).sample(range(wanted.size), size)] = True
        note = f"{size:,} of the {wanted.size:,} {unit}s were drawn, with the seed {self.seed}"
        return wanted, [note]


def _only(result: Savable, wanted: NDArray[np.bool_] | None) -> Json:
    """A result's values, less what a sample leaves out. A drawn cell brings its baselines."""
    values, parts = values_of(result), JOBS[result.origin.job].parts
    if wanted is None:
        return values
    for key, axes in axes_of(result).items():
        if axes[0] == parts[0]:
            drawn = wanted.any(axis=tuple(i for i, axis in enumerate(parts) if axis not in axes))
            if isinstance(cells := values[key], list):
                values[key] = {int(place): cells[place] for place in np.flatnonzero(drawn)}
            else:
                left_out = ~drawn.reshape(drawn.shape + (1,) * (cells.ndim - drawn.ndim))
                values[key] = np.ma.array(cells, mask=np.broadcast_to(left_out, cells.shape))
    values.pop("verification", None)  # A verification follows from all the prompts together.
    return values


def _with_saved_chunks(again: Json, saved: Json) -> Json:
    """A run's chunks say how its prompt was given, so they can only be checked against its ids."""
    items: Any = saved.get("items", ())
    for place, item in items.items() if isinstance(items, dict) else enumerate(items):
        length, chunks = len(item["tokens"]), item.get("chunks")
        covered = [position for ends in chunks or () for position in range(*ends)[: length + 1]]
        # A BOS belongs to no chunk.
        if chunks is not None and covered in (list(range(length)), list(range(1, length))):
            again["items"][place]["chunks"] = chunks
    return again


def _other_values(found: list[Mismatch], result: Savable) -> Iterator[str]:
    for each in found[:_MOST_SHOWN]:
        yield each.told("file", place_in(result, each.field.removeprefix("values."), each.cell))
    if len(found) > _MOST_SHOWN:
        yield f"{len(found) - _MOST_SHOWN:,} more field(s) differ"


def _replay_result(
    result: Savable,
    given: Model | StrPath | None,
    opening: Opening,
    code: Code,
    sample: _Draw | None,
    progress: bool | None,
) -> Replay:
    origin = result.origin
    if isinstance(result, Probe):
        check_code(origin, code, "")
        return replay_probe(result, given)
    recorded = origin.model.describe()
    if cause := other_arithmetic(recorded["runtime"]):
        return Replay([f"{cause}. compare_results (--compare) measures how far the values moved"])
    check_code(origin, code, "replay({file}{code})")
    model = open_model(origin, given, opening)
    causes, harmless = other_files(recorded, model)
    causes += [*other_engine(recorded["runtime"], model), *other_tokens(origin, model)]
    was, now = recorded["tokenizer"], model.describe()["tokenizer"]
    if not (causes or harmless or was["path"] or now["path"]) and was["sha256"] != now["sha256"]:
        causes.append("tokenizer.sha256 is not that of the model's own vocabulary")
    is_another_model = bool(causes)
    wanted, notes = sample.drawn(result) if sample else (None, [])
    saved = _only(result, wanted)
    try:
        again = computed_again(origin, model, code, progress, wanted)
    except EmberError as error:
        if not is_another_model:
            raise
        return Replay([*harmless, *causes, f"it cannot compute the result: {error}"])
    computed = _with_saved_chunks(_only(again, wanted), saved) | dict.fromkeys(added_since(result))
    found = list(differences(saved, computed, "values"))
    causes += [each.told("file") for each in other_code(origin, code, again.origin)][:_MOST_SHOWN]
    causes += _other_values(found[:1] if is_another_model else found, result)
    if is_another_model and found:
        notes.append("compare_results (--compare) measures how far another model agrees")
    field = found[0].where if found else None
    outcome = Replay(causes, notes=notes, values_checked=count_numbers(saved), field=field)
    return verdict(outcome, harmless, origin.is_altered)
