"""How a record names a file without giving away the user's folders, and how it is found again.

A saved record has the path from its own folder. Where that would spell a home or a user's name,
or the whole way from the root, it has only `.../name`. Ember's cache, which is not shared with the
record, notes where each file was. So a record that is moved alone still finds its files.
"""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, Self, TypeVar

from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256

_WEIGHTS = (".safetensors", ".npz", ".pt")  # All such files have the same few names.
CHECKPOINTS = "checkpoints"
_IN_CHECKPOINTS = re.compile(r"final\.safetensors|ae_\d+\.pt")

AnyPath = TypeVar("AnyPath", bound=PurePath)


class RecordedPath(str):
    """Text that is safe to write. `file` is where the file is on this machine."""

    file: Path

    def at(self, file: str | os.PathLike[str]) -> Self:
        self.file = _direct(file) if ".." in (file := Path(file).absolute()).parts else file
        return self


def folder_of(weights: AnyPath) -> AnyPath:
    """The folder with the settings. Some trainers keep the weights in one of their own in it."""
    is_apart = weights.parent.name == CHECKPOINTS and _IN_CHECKPOINTS.fullmatch(weights.name)
    return weights.parent.parent if is_apart else weights.parent


def _with_folder(path: Path) -> Path:
    return path.relative_to(folder_of(path).parent)


def recorded_path(path: str | os.PathLike[str]) -> RecordedPath:
    """What any description of a file holds in place of `str(path)`."""
    path = Path(path)
    has_folder = path.suffix in _WEIGHTS and not _names_the_user(folder_of(path).name)
    return RecordedPath(Path("...", _with_folder(path) if has_folder else path.name)).at(path)


def _direct(file: Path) -> Path:
    """The file itself may be a link, whose name is the one that counts."""
    return Path(os.path.realpath(file.parent), file.name)


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 (Path's own raises if there is none)


def _names_the_user(text: str) -> bool:
    names = filter(None, (_home().name, os.environ.get("USER"), os.environ.get("LOGNAME")))
    return any(re.search(rf"(?i)(?<![a-z]){re.escape(name)}(?![a-z])", text) for name in names)


def _from_folder(file: Path, folder: Path) -> str:
    from ember.formats import hub

    if not file.is_relative_to(folder):  # A link within the folder is kept.
        file = _direct(file)
    relative = Path(os.path.relpath(file, folder))
    turn = Path(os.path.normpath(folder.joinpath(*[".."] * relative.parts.count(".."))))
    passes_homes = turn != folder and turn in _home().resolve().parents
    is_private = passes_homes or _names_the_user(str(relative.parent))
    is_cached = hub.origin_of(file) or file.is_relative_to(hub.cache_folder().resolve())
    return str(recorded_path(file) if is_private or is_cached else relative)


def with_relative_paths(value: Any, folder: Path) -> Any:
    """A copy of a record, to be written into `folder`."""
    if isinstance(value, RecordedPath):
        return RecordedPath(_from_folder(value.file, folder.resolve())).at(value.file)
    if isinstance(value, list):
        return [with_relative_paths(item, folder) for item in value]
    if not isinstance(value, dict):
        return value
    copied = {key: with_relative_paths(item, folder) for key, item in value.items()}
    if isinstance(path := copied.get("path"), RecordedPath) and "sha256" in copied:
        # The note may be there already, or the cache may not be writable.
        with suppress(OSError, ValueError):
            link = _notes_on(copied) / _stamp(path.file)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.file)
    return copied


def _notes_on(described: Json) -> Path:
    """Each note is a link to a file that a record described by this path and hash."""
    from ember.formats import hub

    key = ascii((described["path"], described["sha256"]))
    return hub.cache_folder() / ".places" / hex_sha256(key.encode())


def _stamp(file: Path) -> str:
    return hex_sha256(b"%d %b" % (file.stat().st_mtime_ns, bytes(file)))[:16]


def _noted(described: Json) -> list[Path]:
    """The files that have not been written to since come first."""
    links = filter(os.path.exists, sorted(_notes_on(described).glob("*")))
    links_in_order = sorted(links, key=lambda link: link.name != _stamp(link.readlink()))
    return [link.readlink() for link in links_in_order]


def located(described: Json, folder: Path) -> RecordedPath:
    """The `path` of a file that a record in `folder` describes by that and its `sha256`.

    If the file is nowhere to be found, then `file` is where the record says that it is.
    """
    from ember.formats.ollama_store import blobs_with_hash

    path = Path(described["path"])
    first = getattr(described["path"], "file", folder / path)
    beside = folder / path.name, folder / _with_folder(path)
    places = first, *_noted(described), *beside, path, *blobs_with_hash(described["sha256"])
    return RecordedPath(described["path"]).at(next(filter(os.path.exists, places), first))
