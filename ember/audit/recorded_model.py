"""Opens the model that a manifest or a result file describes, and says how another one differs.

Both kinds of file have the sections `model`, `tokenizer`, `runtime`, `adapters` and `saes`.
"""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from ember.api.load import load
from ember.api.loading import GpuLayers
from ember.api.model import Model, parts_of
from ember.audit.recorded_adapters import other_adapters, with_recorded_adapters
from ember.backends.protocol import Precision
from ember.convert.sources import find_cached, find_model, hub_name, projector_beside, source_of
from ember.errors import EmberError, warn
from ember.formats.json_files import Json
from ember.formats.sae.sae import SAE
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
    folder: Path,
    check: Callable[[Model], None] = lambda model: None,
) -> Model:
    """The `given` model, or else the recorded one, with the recorded adapters and SAEs.

    `folder` holds the record, and may hold its files too. `check` sees the model before anything
    is added to it. A model that is already loaded keeps its own adapters, and any SAEs.
    """
    if isinstance(given, Model):
        _refuse_options(opening)
        check(model := given)
    else:
        check(model := _loaded(recorded, given, opening, folder))
        adapters = recorded.get("adapters", [])
        model = with_recorded_adapters(model, adapters, opening.adapters, folder)
    model = _by_tokenizer_rules(model, recorded["tokenizer"].get("rules_version", 1))
    return model if model.saes else _with_saes(model, recorded.get("saes", []), folder)


def _refuse_options(opening: Opening) -> None:
    if opening.adapters is not None:
        raise EmberError("this model is already loaded: give adapters to its with_adapter")
    if opening.n_gpu_layers is not None or opening.device is not None:
        raise EmberError("this model is already loaded: give n_gpu_layers and device to ember.load")
    if any(each is not None for each in (opening.tokenizer, opening.mmproj, opening.type)):
        warn("a loaded model is used as it is: give tokenizer, mmproj and type to ember.load")


def _loaded(recorded: Json, source: StrPath | None, opening: Opening, folder: Path) -> Model:
    tokenizer, mmproj, runtime = opening.tokenizer, opening.mmproj, recorded["runtime"]
    if source is None:
        source = find_file(recorded["model"], "model", "model", folder)
    source, recorded_type = _as_recorded(source, recorded["model"])
    type = recorded_type if opening.type is None else opening.type
    find_model(source, type)  # A conversion brings the projector, which is looked for next.
    if tokenizer is None and recorded["tokenizer"]["path"] is not None:
        tokenizer = find_file(recorded["tokenizer"], "tokenizer", "tokenizer", folder)
    if "projector" in recorded:
        if mmproj is None:
            mmproj = find_file(recorded["projector"], "projector", "mmproj", folder)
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


def other_files(recorded: Json, model: Model) -> tuple[list[str], int]:
    """How the model's files differ from the recorded ones, and how many of these are harmless.

    The harmless differences come first. They are in the metadata alone.
    """
    actual = parts_of(model).identity.description
    causes = list(_other_model(recorded["model"], actual))
    n_harmless = len(causes) if _differs_only_in_metadata(recorded["model"], actual) else 0
    causes += other_adapters(recorded.get("adapters", []), model)
    causes += _other_saes(recorded.get("saes", []), model)
    return causes, n_harmless


def _by_tokenizer_rules(model: Model, version: int) -> Model:
    """The same model, with the end tokens and the encoding that the recording ember had."""
    reader = copy.copy(parts_of(model).reader)
    reader.given_tokenizer = by_rules(model.tokenizer, version)
    return Model(dataclasses.replace(parts_of(model), reader=reader))


def _with_saes(model: Model, described: list[Json], folder: Path) -> Model:
    """Each is at its recorded path, or in a folder of the same name beside the record."""
    parts = parts_of(model)
    for each in described:
        path = Path(each["path"])
        candidates = folder / path, folder / path.parent.name / path.name
        if (found := next(filter(os.path.isfile, candidates), None)) is None:
            raise EmberError(
                f"the SAE {path} is not on this machine: put its folder beside the file, or "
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


def find_file(described: Json, what: str, flag: str, folder: Path) -> Path:
    """Only ever a local file: a manifest cannot start a download."""
    path, origin = Path(described["path"]), described.get("hub")
    candidates, advice = [folder / path, folder / path.name], f"name the file with --{flag}"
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


def other_engine(runtime: Json, model: Model) -> Iterator[str]:
    """How a model that was loaded by the caller computes otherwise than the recorded one."""
    long_rope = True if "long_rope" in model.arithmetic else None
    own = {"backend": model.backend, "precision": model.precision, "long_rope": long_rope}
    for key, value in own.items():
        if runtime.get(key) != value:
            yield f"runtime.{key} is {runtime.get(key)!r} in the file, but {value!r} in this model"
