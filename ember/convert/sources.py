"""Finds the GGUF file that a model argument means, fetching or converting it if need be.

The modules for the hub and the cache are imported late, since a local GGUF file needs neither.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ember.errors import EmberError, as_path, one_of
from ember.formats.json_files import Json
from ember.models import check_model_header
from ember.readings import is_first_reading

if TYPE_CHECKING:
    from ember.formats.hub_names import HubName

#: "auto" keeps each matrix in the type that it was published in.
TYPES = ("auto", "f32", "f16", "bf16", "q8_0")

Source = str | os.PathLike[str]


def hub_name(source: object) -> HubName | None:
    """An existing path always wins, and only a string can name something on the hub."""
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    from ember.formats.hub_names import parse_name

    return parse_name(source)


def _local(source: Source) -> Path:
    return Path(os.path.expanduser(as_path(source)))  # noqa: PTH111 (Path's raises on "~nobody")


def is_checkpoint(source: object) -> bool:
    """Whether this must be converted: a folder, or a repository that is not one of GGUF files."""
    if name := hub_name(source):
        from ember.formats import hub

        return name.file is None or (name.file.lower() in TYPES and hub.is_only_checkpoint(name))
    return isinstance(source, str | os.PathLike) and os.path.isdir(_local(source))  # noqa: PTH112


def find_model(source: Source, type: str | None = None, projector: bool = False) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise EmberError(f"a model is a path or a hub id, not {source!r:.200}")
    if type is not None:
        one_of("type", type := type.lower() if isinstance(type, str) else type, TYPES)
    name = hub_name(source)
    if is_checkpoint(source):
        from ember.convert import cache

        if name and name.file:
            if type not in (None, tag := name.file.lower()):
                raise EmberError(f"{name} and type (--type) {type} disagree: give one of them")
            name, type = name._replace(file=None), tag
        default = "q8_0" if name and is_first_reading() else "auto"
        return cache.converted(name or _local(source), type or default)
    if type not in (None, "auto"):
        raise EmberError(
            f"type (--type) says how to convert a checkpoint, but {source} is not one: "
            "a GGUF file runs as it is stored"
        )
    if name is None:
        return _local(source)
    from ember.formats import hub
    from ember.models.projectors import check_projector_header

    check = check_projector_header if projector else check_model_header
    return hub.download_gguf(name, check, projector)


def find_projector(named: Source | None, source: Source, model: Path) -> Path | None:
    """The one that is named, or else the one that was converted with a checkpoint."""
    if not is_checkpoint(source if named is None else named):
        return None if named is None else find_model(named, projector=True)
    from ember.convert.cache import projector_beside

    if named is None:
        return projector_beside(model) if projector_beside(model).exists() else None
    return projector_beside(model if named == source else find_model(named))


def describe_origin(path: Path, sha256: str) -> Json | None:
    """A manifest's `hub`: the repository and commit, and the file or the type of conversion."""
    from ember.convert import cache
    from ember.formats import hub

    if name := hub.origin_of(path):
        return name._asdict()
    noted = cache.note_on(path)
    return noted.get("hub") if noted.get("sha256") == sha256 else None


def source_of(origin: Json) -> tuple[str, str | None]:
    """The `source` and the `type` that load what `describe_origin` described."""
    from ember.formats.hub_names import HubName

    name = HubName(origin["repo"], origin["revision"], origin.get("file"))
    return str(name), origin.get("type")


def find_recorded(described: Json, is_projector: bool) -> Path | None:
    """The file of a record's `model` or `projector` section, if a cache has it.

    If the very conversion is gone, this converter's may do: the caller compares the tensors.
    """
    from ember.convert import cache
    from ember.formats import hub
    from ember.formats.hub_names import parse_name

    source, type = source_of(described["hub"])
    if (name := parse_name(source)) is None:
        return None
    if name.file:
        return hub.cached(name)
    if exact := cache.with_hash(name.repo, described["sha256"]):
        return exact
    model = cache.current(name, type or "auto")
    return model and (cache.projector_beside(model) if is_projector else model)
