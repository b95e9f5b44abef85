"""Finds the GGUF file that a model argument means, fetching or converting it if need be."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from ember.errors import EmberError, as_path, one_of
from ember.formats import hub
from ember.formats.hub_names import HubName, parse_name
from ember.formats.json_files import Json, read_json, write_json
from ember.models import check_model_header

TYPES = ("f32", "f16", "bf16", "q8_0")
_DEFAULT_TYPE = "q8_0"

Source = str | os.PathLike[str]


def hub_name(source: object) -> HubName | None:
    """An existing path always wins, and only a string can name something on the hub."""
    return parse_name(source) if isinstance(source, str) and not os.path.lexists(source) else None


def is_checkpoint(source: object) -> bool:
    """Whether this is a hub model that must be converted."""
    return (name := hub_name(source)) is not None and name.file is None


def find_model(source: Source, type: str | None = None, projector: bool = False) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise EmberError(f"a model is a path or a hub id, not {source!r:.200}")
    if type is not None:
        one_of("type", type := type.lower() if isinstance(type, str) else type, TYPES)
        if not is_checkpoint(source):
            raise EmberError(
                f"type (--type) says how to convert a hub checkpoint, but {source} is not one: "
                "a GGUF file runs as it is stored"
            )
    if name := hub_name(source):
        if name.file:
            from ember.models.projectors import check_projector_header

            check = check_projector_header if projector else check_model_header
            return hub.download_gguf(name, check, projector)
        return _converted(name, type or _DEFAULT_TYPE)
    path = Path(os.path.expanduser(as_path(source)))  # noqa: PTH111 (Path's raises on "~nobody")
    if os.path.isdir(path):  # noqa: PTH112 (Path's own raises on a name that is too long)
        if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
            raise EmberError(f"{path} is an adapter: give it to with_adapter, or with --lora")
        raise EmberError(f"{path} is a folder; make a GGUF file from it with `ember convert`")
    return path


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def find_projector(named: Source | None, source: Source, model: Path) -> Path | None:
    """The one that is named, or else the one that was converted with a hub model."""
    if named is None:
        is_converted = is_checkpoint(source) and projector_beside(model).exists()
        return projector_beside(model) if is_converted else None
    if not is_checkpoint(named):
        return find_model(named, projector=True)
    return projector_beside(model if named == source else find_model(named))


def describe_origin(path: Path, sha256: str) -> Json | None:
    """A manifest's `hub`: the repository and commit, and the file or the type of conversion."""
    if name := hub.origin_of(path):
        return name._asdict()
    noted = _note_on(path)
    return noted.get("hub") if noted.get("sha256") == sha256 else None


def source_of(origin: Json) -> tuple[str, str | None]:
    """The `source` and the `type` that load what `describe_origin` described."""
    name = HubName(origin["repo"], origin["revision"], origin.get("file"))
    return str(name), origin.get("type")


def find_cached(origin: Json) -> Path | None:
    """What `describe_origin` described, if this machine has it. Nothing is downloaded."""
    source, type = source_of(origin)
    if (name := parse_name(source)) is None:
        return None
    return hub.cached(name) if name.file else _earlier(name, type or _DEFAULT_TYPE)


def _cached(name: HubName, type: str) -> Path:
    folder = name.repo + (f"@{quote(name.revision, safe='')}" if name.revision else "")
    return hub.cache_folder() / folder / f"{name.repo.partition('/')[2]}-{type.upper()}.gguf"


def _note_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _note_on(path: Path) -> Json:
    """The record of where a conversion came from. Empty for those of 0.4.0, which wrote none."""
    with suppress(EmberError):
        return read_json(_note_path(path))
    return {}


def _commit_of(path: Path) -> str | None:
    return _note_on(path).get("hub", {}).get("revision") if path.exists() else None


def _earlier(name: HubName, type: str) -> Path | None:
    """An earlier conversion under this name, or of this commit under a branch's or tag's name."""
    if (path := _cached(name, type)).exists():
        return path
    others = path.parent.parent.glob(f"*/{path.name}") if name.revision else ()
    return next((other for other in sorted(others) if _commit_of(other) == name.revision), None)


def _converted(name: HubName, type: str) -> Path:
    if earlier := _earlier(name, type):
        return earlier
    from ember.convert.checkpoint import find_checkpoint
    from ember.convert.projector import convert_projector, has_projector
    from ember.convert.writer import convert

    # All types under one name are of one commit, so that they differ in nothing else.
    commit = next(filter(None, (_commit_of(_cached(name, each)) for each in TYPES)), None)
    checkpoint = find_checkpoint(str(name._replace(revision=commit or name.revision)))
    path, origin = _cached(name, type), hub.origin_of(checkpoint.folder)
    print(f"ember: converting {name} to {type.upper()}, once, into {path}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EmberError(
            f"cannot create {path.parent}: {error.strerror}; set EMBER_CACHE to another folder"
        ) from error
    written = [path]
    if has_projector(checkpoint):  # First, so that a model that is there always has it.
        written.append(projector_beside(path))
        convert_projector(checkpoint, projector_beside(path), type)
    convert(checkpoint, path, type)
    if origin is not None:
        described = {"repo": name.repo, "revision": origin.revision, "type": type}
        for each in written:
            with each.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            write_json(_note_path(each), {"hub": described, "sha256": sha256})
    return path
