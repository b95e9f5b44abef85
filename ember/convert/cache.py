"""Keeps the GGUF files that checkpoints were converted to, each with a note on its origin.

A file is never converted over. A later converter writes beside it, so that a result which was made
on the earlier file can still be replayed.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ember.convert.inputs import inputs_in
from ember.errors import EmberError
from ember.formats import hub
from ember.formats.hub_names import HubName
from ember.formats.json_files import Json, read_json, write_json
from ember.formats.mapped_file import hex_sha256, sha256_at

if TYPE_CHECKING:
    from ember.convert.checkpoint import Checkpoint

#: Raise it whenever a checkpoint would give other bytes than before, or would now be refused.
CONVERTER_VERSION = 2


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def note_on(path: Path) -> Json:
    """The record of where a conversion came from. Empty for those of 0.4.0, which wrote none."""
    with suppress(EmberError):
        return read_json(_note_path(path))
    return {}


def current(source: HubName | Path, type: str) -> Path | None:
    """This converter's file of a hub checkpoint or a folder, if there is one."""
    for home in _homes(source):
        published = (note["published"] for note in _noted(home) if "published" in note)
        if (path := _path(home, next(published, type) if type == "auto" else type)).exists():
            return path
    return None


def converted(source: HubName | Path, type: str) -> Path:
    """The `current` file, which is made if it is missing."""
    if path := current(source, type):
        return path
    from ember.convert.checkpoint import find_checkpoint

    home = _home(source)
    if isinstance(source, Path):
        return _convert(find_checkpoint(str(source)), home, type, None)
    # All conversions under one name are of one commit, so that they differ in nothing else.
    commit = _commit_of(home) or source.revision
    try:
        checkpoint = find_checkpoint(str(source._replace(revision=commit)))
    except EmberError as error:
        held = ", ".join(str(path) for path in _files_in(home))
        raise EmberError(f"{error}. Converted earlier: {held}" if held else str(error)) from error
    return _convert(checkpoint, home, type, hub.origin_of(checkpoint.folder))


def with_hash(repo: str, sha256: str) -> Path | None:
    """The model or projector with this hash, of any revision, type and converter."""
    for home in _revisions(repo):
        for path in _files_in(home):
            if (note_on(path).get("sha256") or sha256_at(path)) == sha256:
                return path
    return None


def _home(source: HubName | Path) -> Path:
    """The folder of all of a checkpoint's conversions. A changed local checkpoint gets another."""
    if isinstance(source, HubName):
        revision = f"@{quote(source.revision, safe='')}" if source.revision else ""
        return hub.cache_folder() / f"{source.repo}{revision}"
    folder = source.resolve()
    stats = [(str(file), file.stat()) for file in inputs_in(folder)]
    stamps = [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]
    key = hex_sha256(repr(stamps).encode())[:16]
    return hub.cache_folder() / ".folders" / f"{folder.name}@{key}"


def _homes(source: HubName | Path) -> Iterator[Path]:
    """The source's own folder, and then any that hold its commit under a branch or a tag."""
    yield _home(source)
    if isinstance(source, HubName) and source.revision:
        yield from (home for home in _revisions(source.repo) if _commit_of(home) == source.revision)


def _revisions(repo: str) -> list[Path]:
    main = _home(HubName(repo))
    return [main, *sorted(main.parent.glob(f"{main.name}@*"))]


def _path(home: Path, type: str) -> Path:
    name = home.name.partition("@")[0]
    return home / f"v{CONVERTER_VERSION}" / f"{name}-{type.upper()}.gguf"


def _files_in(home: Path) -> list[Path]:
    """The first converter wrote into the folder itself, and each later one into a subfolder."""
    return sorted(home.rglob("*.gguf"))


def _note_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _noted(home: Path) -> Iterator[Json]:
    return map(note_on, _files_in(home))


def _commit_of(home: Path) -> str | None:
    return next((note["hub"]["revision"] for note in _noted(home) if "hub" in note), None)


def _convert(checkpoint: "Checkpoint", home: Path, type: str, origin: HubName | None) -> Path:
    from ember.convert.projector import convert_projector, has_projector
    from ember.convert.writer import convert, refuse_extras

    refuse_extras(checkpoint)
    type = checkpoint.resolve(type)
    path = _path(home, type)
    print(f"ember: converting {checkpoint.name} to GGUF, once, into {path}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EmberError(
            f"cannot create {path.parent}: {error.strerror}; set EMBER_CACHE to another folder"
        ) from error
    written = [path]
    if has_projector(checkpoint):  # It is written first, so that no model is left without it.
        written.append(projector_beside(path))
        convert_projector(checkpoint, projector_beside(path), type)
    convert(checkpoint, path, type)
    note: Json = {"published": checkpoint.resolve("auto")}
    if origin is not None:
        note["hub"] = {"repo": origin.repo, "revision": origin.revision, "type": type}
    for each in written:
        write_json(_note_path(each), note | {"sha256": sha256_at(each)})
    return path
