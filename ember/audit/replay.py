"""Runs a manifest again, and says where the two runs part."""

import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

from ember.api.load import load
from ember.api.loading import GpuLayers
from ember.api.media_records import place_rows, stored_rows
from ember.api.model import Model, parts_of
from ember.api.projector import MediumRows
from ember.api.prompts import check_prompt
from ember.audit.recorded_adapters import other_adapters, with_recorded_adapters
from ember.convert.sources import find_cached, find_model, hub_name, projector_beside, source_of
from ember.errors import EmberError, as_path, is_many, warn, whole_number
from ember.experiments.lineup import AnyExperiment, rebuild_lineup
from ember.formats.json_files import Json
from ember.formats.sae.sae import SAE
from ember.media.audio import Audio
from ember.media.image import Image
from ember.media.medium import Medium
from ember.provenance.manifest import Manifest, check_manifest
from ember.row_tokens import RowSource
from ember.text.continuation import NOT_VALID
from ember.text.sampling import rebuild_chain
from ember.text.tokenizer import by_rules
from ember.version import ARITHMETIC_VERSION

StrPath = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Replay:
    """True if everything agreed. Otherwise `causes` says what differs, the likeliest cause first.

    `step` and `site` are where the computed values first differ, if they do. Step 0 is the prefill.
    `notes` has differences that decide nothing, such as in the metadata of a model's file.
    """

    causes: list[str]
    step: int | None = None
    site: str | None = None
    steps_checked: int = 0
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok


def replay(
    manifest: Manifest | StrPath,
    model: Model | StrPath | None = None,
    *,
    threads: int | None = None,
    tokenizer: StrPath | None = None,
    experiment: AnyExperiment = None,
    mmproj: StrPath | None = None,
    media: Sequence[Medium | StrPath] | None = None,
    n_gpu_layers: GpuLayers | None = None,
    device: str | int | None = None,
    type: str | None = None,
    adapters: Sequence[StrPath] | None = None,
) -> Replay:
    """Repeat a recorded run, writing nothing, and compare every hash.

    Every file defaults to its recorded path, or to one of the same name beside the manifest. An
    experiment that is not built in must be passed, and so must `media` that came from memory.
    A hub name without a revision, given as `model`, means the recorded revision and `type`.
    The replay runs on the CPU unless `n_gpu_layers` is given, wherever the recorded run did.
    `adapters` says where each of the run's LoRA adapters is now. A loaded `model` brings its own.
    """
    if media is not None:
        media = list(media) if is_many(media) else [cast(Medium, media)]
    folder = Path()
    if isinstance(manifest, Manifest):
        check_manifest(manifest.data, "the manifest")
    else:
        folder, manifest = as_path(manifest).parent, Manifest.load(manifest)
    recorded, runtime = manifest.data, manifest.data["runtime"]
    if runtime["arithmetic_version"] != ARITHMETIC_VERSION:
        return Replay(
            [
                f"another arithmetic version: the run used {runtime['arithmetic_version']} (ember "
                f"{runtime['ember_version']}), and this ember computes {ARITHMETIC_VERSION}"
            ]
        )
    if experiment is None and "experiment" in recorded["execution"]:
        experiment = rebuild_lineup(recorded["execution"]["experiment"])
    if not isinstance(model, Model):
        if model is None:
            model = _find(recorded["model"], "model", "model", folder)
        model, recorded_type = _as_recorded(model, recorded["model"])
        type = recorded_type if type is None else type
        find_model(model, type)  # A conversion brings the projector, which is looked for next.
        if tokenizer is None and recorded["tokenizer"]["path"] is not None:
            tokenizer = _find(recorded["tokenizer"], "tokenizer", "tokenizer", folder)
        if "projector" in recorded:
            if mmproj is None:
                mmproj = _find(recorded["projector"], "projector", "mmproj", folder)
            named, named_type = _as_recorded(mmproj, recorded["projector"])
            mmproj = projector_beside(find_model(named, named_type)) if named_type else named
        engine = runtime["precision"], runtime["backend"]
        model = load(
            model,
            threads,
            *engine,
            type=cast(Any, type),
            tokenizer=tokenizer,
            mmproj=mmproj,
            n_gpu_layers=n_gpu_layers,
            device=device,
            long_rope="long_rope" in runtime,
        )
        model = with_recorded_adapters(model, recorded.get("adapters", []), adapters, folder)
    elif adapters is not None:
        raise EmberError("this model is already loaded: give adapters to its with_adapter")
    elif n_gpu_layers is not None or device is not None:
        raise EmberError("this model is already loaded: give n_gpu_layers and device to ember.load")
    elif any(each is not None for each in (tokenizer, mmproj, type)):
        warn("a loaded model is used as it is: give tokenizer, mmproj and type to ember.load")

    model = _by_tokenizer_rules(model, recorded["tokenizer"].get("rules_version", 1))
    if not model.saes:
        model = _with_saes(model, recorded.get("saes", []), folder)
    actual = parts_of(model).identity.description
    causes = list(_other_model(recorded["model"], actual))
    n_of_metadata = len(causes) if _differs_only_in_metadata(recorded["model"], actual) else 0
    causes += other_adapters(recorded.get("adapters", []), model)
    causes += _other_saes(recorded.get("saes", []), model)
    sources = _row_sources(recorded, model, media, folder)
    try:
        again = _run_again(recorded, model, experiment, sources).data
    except EmberError as error:
        if not causes:
            raise
        return Replay([*causes, f"it cannot repeat the run: {error}"])
    of_tokenizer = list(_differing(recorded, again, "tokenizer.sha256"))
    causes += [*of_tokenizer, *_other_prompt(recorded, model)]
    if n_of_metadata and of_tokenizer and again["tokenizer"]["path"] is None:
        n_of_metadata = len(causes)  # The vocabulary is metadata, and the recorded ids were run.
    causes += _other_settings(recorded, again)
    causes += _other_media(recorded, again)
    steps = recorded["result"]["steps"], again["result"]["steps"]
    step, site = _first_difference(*steps)
    if step is not None:
        where = f"step {step} ({steps[1][step]['phase']})"
        layer = "the logits" if site == "after_logits" else f"layer {str(site).partition(':')[0]}"
        causes.append(f"the first difference is in {where}, at {layer} ({site})")
    else:
        causes += _other_results(recorded, again)
    if len(causes) > n_of_metadata:  # By itself, another version is no fault.
        causes += _differing(recorded, again, "execution.llguidance_version")
    n_steps = min(map(len, steps))
    if len(causes) == n_of_metadata:
        return Replay([], steps_checked=n_steps, notes=causes)
    return Replay(causes, step, site, n_steps)


def _by_tokenizer_rules(model: Model, version: int) -> Model:
    """The same model, with the end tokens and the encoding that the recording ember had."""
    reader = copy.copy(parts_of(model).reader)
    reader.given_tokenizer = by_rules(model.tokenizer, version)
    return Model(dataclasses.replace(parts_of(model), reader=reader))


def _with_saes(model: Model, described: list[Json], folder: Path) -> Model:
    """Each is at its recorded path, or in a folder of the same name beside the manifest."""
    parts = parts_of(model)
    for each in described:
        path = Path(each["path"])
        candidates = path, folder / path.parent.name / path.name
        if (found := next(filter(os.path.isfile, candidates), None)) is None:
            raise EmberError(
                f"the SAE {path} is not on this machine: put its folder beside the manifest, or "
                "give research.replay a spliced model"
            )
        parts = parts.with_sae(SAE.load(found, **each["options"]))
    return Model(parts)


def _other_saes(described: list[Json], model: Model) -> Iterator[str]:
    if len(described) != len(model.saes):
        yield f"the run had {len(described)} SAE(s), but this model has {len(model.saes)}"
    for each, sae in zip(described, model.saes, strict=False):
        if each["sha256"] != sae.sha256:
            yield f"another SAE: {sae.path} has other weights or settings than {each['path']} had"


def _find(described: Json, what: str, flag: str, folder: Path) -> Path:
    """Only ever a local file: a manifest cannot start a download."""
    path, origin = Path(described["path"]), described.get("hub")
    candidates, advice = [path, folder / path.name], f"name the file with --{flag}"
    if origin and what in ("model", "projector"):
        advice += f", or fetch it with --{flag} {source_of(origin)[0]}"
        if cached := find_cached(origin):  # First: the path may hold a later conversion by now.
            converted_with_model = what == "projector" and "type" in origin
            candidates.insert(0, projector_beside(cached) if converted_with_model else cached)
    for candidate in candidates:
        if os.path.isfile(candidate):  # noqa: PTH113 (Path's own raises on a name that is too long)
            return candidate
    raise EmberError(f"{what}.path, {path}, is not on this machine: {advice}")


def _as_recorded(source: StrPath, described: Json) -> tuple[StrPath, str | None]:
    """The source and the type to load. The run's own repository is read at the run's revision."""
    name, origin = hub_name(source), described.get("hub")
    if name is None or origin is None or name.repo != origin["repo"]:
        return source, None
    name = name._replace(revision=name.revision or origin["revision"])
    if name.file is None and "file" in origin:
        name = name._replace(file=origin["file"])
    return str(name), None if name.file else origin.get("type")


def _row_sources(
    recorded: Json, model: Model, media: Sequence[Medium | StrPath] | None, folder: Path
) -> list[RowSource]:
    entries, sources = recorded["execution"].get("media", []), list[RowSource]()
    n_media = sum(entry["kind"] != "rows" for entry in entries)
    if media is not None and len(media) != n_media:
        raise EmberError(f"the run had {n_media} image(s) or clip(s), but {len(media)} are given")
    given = iter(media or ())
    for entry in entries:
        if entry["kind"] == "rows":
            sources.append(stored_rows(entry))
            continue
        if (projector := parts_of(model).projector) is None:
            raise EmberError("the run had a projector, but this model was loaded without mmproj")
        if (medium := next(given, None)) is None:
            if entry["path"] is None:
                raise EmberError(f"the run's {entry['kind']} came from memory: pass media=[...]")
            medium = _find(entry, "execution.media", "media", folder)
        if not isinstance(medium, Medium):
            tiles = bool(entry["options"].get("tiles"))
            medium = Image(medium, tiles) if entry["kind"] == "image" else Audio(medium)
        model.tokenize(medium)  # Checks that the projector is for this kind.
        sources.append(MediumRows(medium, projector))
    return sources


def _run_again(
    recorded: Json, model: Model, experiment: AnyExperiment, sources: list[RowSource]
) -> Manifest:
    execution, field = recorded["execution"], "result.prompt_token_ids"
    try:
        info, sampler = model.info, None
        ids = check_prompt(recorded["result"]["prompt_token_ids"], info, 0, info.context_length)
        if execution["sampler"] is not None:
            field = "execution.sampler or execution.seed"
            sampler = rebuild_chain(
                execution["sampler"], whole_number("seed", execution["seed"], 0)
            )
    except EmberError as error:
        raise EmberError(f"{field} cannot be used: {error}") from error
    for entry, source in zip(execution.get("media", []), sources, strict=True):
        place_rows(ids, entry, source)
    if execution["mode"] == "run":
        manifest = model.run(ids, (), execution["logits"], experiment, record=True).manifest
    else:
        # One step more than was recorded is enough to show that the runs differ.
        limit = min(execution["max_tokens"], len(recorded["result"]["steps"]) + 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", NOT_VALID)  # The recorded run has said so.
            stop = execution["stop"]
            done = model.complete(ids, limit, sampler, stop, None, experiment, record=True)
        manifest = done.manifest
    assert manifest is not None
    return manifest


def _differs_only_in_metadata(recorded: Json, actual: Json) -> bool:
    """As when a later ember converts the same checkpoint, and writes another key."""
    same_tensors: bool = recorded["tensor_crc32"] == actual["tensor_crc32"]
    return same_tensors and recorded["gguf_metadata"] != actual["gguf_metadata"]


def _other_model(recorded: Json, actual: Json) -> Iterator[str]:
    old, new = recorded["tensor_crc32"], actual["tensor_crc32"]
    changed = [name for name in new | old if old.get(name) != new.get(name)]
    was, now = recorded["gguf_metadata"], actual["gguf_metadata"]
    keys = [key for key in now | was if was.get(key) != now.get(key)]
    tensors = "no tensor differs" + (
        f", but the metadata does, in {', '.join(keys):.300}" if keys else ""
    )
    if changed:
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        tensors = f"it differs in tensor {changed[0]}{more}"
    if recorded["sha256"] != actual["sha256"]:
        yield (
            f"another model file: model.sha256 is {recorded['sha256']}, but {actual['path']} has "
            f"{actual['sha256']}; {tensors}"
        )
    elif changed:
        yield f"model.tensor_crc32 is damaged at {changed[0]}"


def _differing(recorded: Json, again: Json, /, *fields: str) -> Iterator[str]:
    for field in fields:
        old: object = recorded
        new: object = again
        for key in field.split("."):
            old, new = (each.get(key) if isinstance(each, dict) else None for each in (old, new))
        if old != new:
            yield f"{field} is {old!r:.200} in the manifest, but {new!r:.200} in the replay"


def _other_settings(recorded: Json, again: Json) -> Iterator[str]:
    fields = ["runtime.backend", "runtime.precision", "runtime.long_rope", "projector.sha256"]
    fields += [f"execution.experiment.{key}" for key in ("name", "sites", "modifies_execution")]
    if again["execution"]["mode"] == "generate":  # What a reader sees must be what was run.
        fields += [f"execution.{key}" for key in ("temperature", "top_k", "top_p")]
    if again["execution"].get("experiment", {}).get("modifies_execution"):
        fields.append("execution.experiment.parameters")
    return _differing(recorded, again, *fields)


def _other_media(recorded: Json, again: Json) -> Iterator[str]:
    each = (manifest["execution"].get("media", []) for manifest in (recorded, again))
    for old, new in zip(*each, strict=False):
        if old.get("sha256") != new.get("sha256"):
            yield f"another {old['kind']}: {new['path'] or 'it'} lacks the SHA-256 {old['sha256']}"
        elif old.get("input_sha256") != new.get("input_sha256"):
            yield f"the same {old['kind']} was prepared differently, by other options or libraries"


def _other_prompt(recorded: Json, model: Model) -> Iterator[str]:
    text, ids = recorded["execution"]["prompt"], recorded["result"]["prompt_token_ids"]
    if text is not None and model.tokenize(text) != ids:
        yield "execution.prompt is not the text of result.prompt_token_ids"


def _first_difference(old: list[Json], new: list[Json]) -> tuple[int, str] | tuple[None, None]:
    for step, (was, now) in enumerate(zip(old, new, strict=False)):
        for layer, (a, b) in enumerate(zip_longest(was["layers_sha256"], now["layers_sha256"])):
            if a != b:
                return step, f"{layer}:after_layer"
        if was["logits_sha256"] != now["logits_sha256"]:
            return step, "after_logits"
    return None, None


def _other_results(recorded: Json, again: Json) -> Iterator[str]:
    old, new = (len(each["result"]["steps"]) for each in (recorded, again))
    if old != new:
        yield f"result.steps has {old} steps, but the replay took {new}"
    for i, pair in enumerate(
        zip(*(each["result"]["steps"] for each in (recorded, again)), strict=False)
    ):
        for difference in _differing(
            pair[0], pair[1], "phase", "start_position", "input_token_count"
        ):
            yield f"result.steps[{i}].{difference}"
    results = (f"result.{key}" for key in ("generated_token_ids", "text", "stop_reason"))
    counts = ["execution.experiment.intervention_count"]
    was, now = ("firings" in each["execution"].get("experiment", {}) for each in (recorded, again))
    # 0.4.0 did not count the firings of a subclass of Edits, and took it always to modify.
    if was or not now or recorded["execution"]["experiment"]["built_in"]:
        counts += ["execution.modified", "execution.experiment.firings"]
    yield from _differing(recorded, again, *results, *counts)
