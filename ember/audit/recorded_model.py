"""Opens the model that a manifest or a result file describes, and says how another one differs.

Both kinds of file have the sections `model`, `tokenizer`, `runtime`, `adapters` and `saes`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, cast

from ember.api.access import parts_of
from ember.api.adapters import read_adapter
from ember.api.load import load
from ember.api.loading import GpuLayers
from ember.api.model import Model
from ember.audit.recorded_adapters import other_adapters, with_recorded_adapters
from ember.audit.recorded_files import find_file, find_here
from ember.backends.protocol import Precision
from ember.convert.cache import projector_beside, with_hash
from ember.convert.sources import find_model, hub_name
from ember.errors import EmberError
from ember.formats.json_files import Json, json_line
from ember.formats.sae.sae import open_sae
from ember.readings import reading_version
from ember.records.exact_json import plain
from ember.records.identity import without_folders
from ember.text.tokenizer import by_rules
from ember.version import ARITHMETIC_VERSION

StrPath = str | os.PathLike[str]


class Opening(NamedTuple):
    """The arguments of a replay that say where the model's files are, and how to run it."""

    threads: int | None = None
    tokenizer: StrPath | None = None
    mmproj: StrPath | None = None
    n_gpu_layers: GpuLayers | None = None
    device: str | int | None = None
    type: str | None = None
    adapters: Sequence[StrPath] | None = None
    precision: Precision | None = None


def open_recorded(
    recorded: Json,
    given: Model | StrPath | None,
    opening: Opening,
    check: Callable[[Model], None] = lambda model: None,
) -> Model:
    """The `given` model, or else the recorded one, with the recorded adapters and SAEs.

    `check` sees the model before anything is added to it. A model that is already loaded keeps its
    own adapters, and any SAEs. Call this under `as_recorded`.
    """
    if isinstance(given, Model):
        _refuse_options(opening)
        check(model := under_this_reading(given))
    else:
        check(model := _loaded(recorded, given, opening))
        adapters = recorded.get("adapters", [])
        model = with_recorded_adapters(model, adapters, opening.adapters)
    model = _by_tokenizer_rules(model, recorded["tokenizer"])
    return model if model.saes else _with_saes(model, recorded.get("saes", []))


def _refuse_options(opening: Opening) -> None:
    if opening.adapters is not None:
        raise EmberError("this model is already loaded: give adapters to its with_adapter")
    if opening.n_gpu_layers is not None or opening.device is not None:
        raise EmberError("this model is already loaded: give n_gpu_layers and device to ember.load")
    if any(each is not None for each in (opening.tokenizer, opening.mmproj, opening.type)):
        raise EmberError(
            "this model is already loaded: give tokenizer, mmproj and type to ember.load"
        )


def under_this_reading(model: Model) -> Model:
    """The model, or its files opened again if their keys were read under another version."""
    old = parts_of(model)
    if old.identity.reading_version == reading_version():
        return model
    mmproj = old.projector.identity.path if old.projector else None
    parts = parts_of(load(old.identity.path, mmproj=mmproj, **cast(Any, old.options._asdict())))
    parts.reader.use(old.reader.given_tokenizer)
    for each in model.adapters:
        parts = parts.with_adapter(read_adapter(each.path, each.strength, parts.backend.plan))
    return Model(parts.with_saes([open_sae(x.path, **x.reopening._asdict()) for x in model.saes]))


def _loaded(recorded: Json, source: StrPath | None, opening: Opening) -> Model:
    tokenizer, mmproj, runtime = opening.tokenizer, opening.mmproj, recorded["runtime"]
    if source is None:
        source = find_file(recorded["model"], "model", "model")
    source, recorded_type = _as_recorded(source, recorded["model"], opening.type)
    type = recorded_type if opening.type is None else opening.type
    find_model(source, type)  # A conversion brings the projector, which is looked for next.
    if tokenizer is None and recorded["tokenizer"]["path"] is not None:
        tokenizer = find_file(recorded["tokenizer"], "tokenizer", "tokenizer")
    if "projector" in recorded:
        if mmproj is None:
            mmproj = find_file(recorded["projector"], "projector", "mmproj")
        named, named_type = _as_recorded(mmproj, recorded["projector"])
        mmproj = projector_beside(find_model(named, named_type)) if named_type else named
    return load(
        source,
        opening.threads,
        opening.precision or runtime["precision"],
        runtime["backend"],
        type=cast(Any, type),
        tokenizer=tokenizer,
        mmproj=mmproj,
        n_gpu_layers=opening.n_gpu_layers,
        device=opening.device,
        long_rope="long_rope" in runtime,
    )


def other_arithmetic(runtime: Json) -> str | None:
    """Why this ember cannot give the recorded bits, if it cannot."""
    if runtime["arithmetic_version"] == ARITHMETIC_VERSION:
        return None
    return (
        f"another arithmetic version: the run used {runtime['arithmetic_version']} (ember "
        f"{runtime['ember_version']}), and this ember computes {ARITHMETIC_VERSION}"
    )


def other_files(recorded: Json, model: Model) -> tuple[list[str], list[str]]:
    """How the model's files differ from the recorded ones: the causes, and harmless differences.

    A difference is harmless if it is in the metadata alone, as when a later ember converts the same
    checkpoint and writes another key.
    """
    was, actual = recorded["model"], parts_of(model).identity.description
    causes, harmless = list[str](), list[str]()
    if was["sha256"] == actual["sha256"]:
        causes += _misdescribed(was, actual | {"info": asdict(model.info)}, "model")
    else:
        another = (
            f"another model file: model.sha256 is {was['sha256']}, but {actual['path'].file} has "
            f"{actual['sha256']}"
        )
        if tensors := _other_keys(_checksums(was), _checksums(actual)):
            more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
            causes.append(f"{another}; it differs in tensor {tensors[0]}{more}")
        elif keys := ", ".join(_other_keys(was["gguf_metadata"], actual["gguf_metadata"])):
            harmless.append(f"{another}; no tensor differs, but the metadata does, in {keys:.300}")
        else:
            causes.append(f"{another}; no tensor differs")
    causes += other_adapters(recorded.get("adapters", []), model)
    causes += _other_saes(recorded.get("saes", []), model)
    return causes, harmless


def _by_tokenizer_rules(model: Model, described: Json) -> Model:
    """The same model, with the end tokens, the encoding and the BOS of the recorded one."""
    parts, tokenizer = parts_of(model), by_rules(model.tokenizer, described.get("rules_version", 1))
    reader = parts.reader.with_tokenizer(tokenizer).with_bos(described.get("bos"))
    return Model(replace(parts, reader=reader))


def _with_saes(model: Model, described: list[Json]) -> Model:
    saes = []
    for each in described:
        if (found := find_here(each)) is None:
            raise EmberError(
                f"the SAE {each['path']} is not on this machine: put its folder beside the file, "
                "or give research.replay a spliced model"
            )
        saes.append(open_sae(found, **each["options"]))
    return Model(parts_of(model).with_saes(saes))


def _other_saes(described: list[Json], model: Model) -> Iterator[str]:
    if len(described) != len(model.saes):
        yield f"the run had {len(described)} SAE(s), but this model has {len(model.saes)}"
    for number, (each, sae) in enumerate(zip(described, model.saes, strict=False)):
        if each["sha256"] != sae.sha256:
            yield f"another SAE: {sae.path} has other weights or settings than {each['path']} had"
        else:
            yield from _misdescribed(each, sae.describe(), f"saes[{number}]")


def _misdescribed(recorded: Json, actual: Json, field: str) -> Iterator[str]:
    """Yields where a record is wrong about the file with its hash. Only the way to it may vary."""
    reached_by = {"path", "hub", "hub_name", "ollama_name", "neuronpedia_id", "options"}
    for key in sorted(recorded.keys() - reached_by):
        was, now = recorded[key], actual.get(key)
        if keys := _other_keys(was, now) if isinstance(now, dict) else []:
            yield f"{field}.{key} is damaged at {keys[0]}"
        elif not isinstance(now, dict) and was != now:
            yield f"{field}.{key} is {was!r:.200} in the record, but the file has {now!r:.200}"


def _other_keys(was: Json, now: Json) -> list[str]:
    """A number that is not finite is null in a manifest, and a word in a result."""
    was = without_folders(was)
    return [
        key
        for key in now | was
        if key not in was.keys() & now.keys()
        or (was[key] != plain(now[key]) and json_line(was[key]) != json_line(now[key]))
    ]


def _as_recorded(
    source: StrPath, described: Json, type: str | None = None
) -> tuple[StrPath, str | None]:
    """The source and the type to load. The run's own repository is read at the run's revision."""
    name, origin = hub_name(source), described.get("hub")
    if name and not (name.file or type) and (made := with_hash(name.repo, described["sha256"])):
        return made, None  # An earlier converter's file may differ from this one's.
    if name is None or origin is None or name.repo != origin["repo"]:
        return source, None
    name = name._replace(revision=name.revision or origin["revision"])
    if name.file is None and "file" in origin:
        name = name._replace(file=origin["file"])
    return str(name), None if name.file else origin.get("type")


def _checksums(described: Json) -> Json:
    checksums: Json = described["tensor_crc32"] | described.get("factor_crc32", {})
    return checksums


def other_engine(runtime: Json, model: Model) -> Iterator[str]:
    """How a model that was loaded by the caller computes otherwise than the recorded one."""
    long_rope = True if "long_rope" in model.arithmetic else None
    own = {"backend": model.backend, "precision": model.precision, "long_rope": long_rope}
    for key, value in own.items():
        if runtime.get(key) != value:
            yield f"runtime.{key} is {runtime.get(key)!r} in the file, but {value!r} in this model"
