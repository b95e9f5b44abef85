"""Finds the GGUF file that a model argument means, fetching or converting it if need be."""

import os
import sys
from pathlib import Path

from ember.errors import EmberError
from ember.formats import hub
from ember.formats.gguf_reader import part_names


def cache_folder() -> Path:
    """Where converted models are kept."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("EMBER_CACHE") or Path(base, "ember")).expanduser()


def find_model(source: str | os.PathLike[str]) -> Path:
    """An existing path always wins, and only a string can name something on the hub."""
    if not isinstance(source, str | os.PathLike):
        raise EmberError(f"a model is a path or a hub id, not {source!r}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises on "~nobody")
    if os.path.isdir(path):  # noqa: PTH112 (Path's own raises on a name that is too long)
        raise EmberError(f"{path} is a folder; make a GGUF file from it with `ember convert`")
    if not isinstance(source, str) or os.path.lexists(path):
        return path
    repo, colon, name = source.partition(":")
    if not hub.is_repo_id(repo):
        return path
    if not colon:
        return _converted(repo)
    if not name.lower().endswith(".gguf"):
        raise EmberError(f"{source} does not name a file: write owner/repo:file.gguf")
    first, *_ = (hub.download(repo, part) for part in part_names(name))
    return first


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def find_projector(
    named: str | os.PathLike[str] | None, source: str | os.PathLike[str], model: Path
) -> Path | None:
    """The one that is named, or else the one that was converted with a hub model."""
    if named is not None:
        found = find_model(named)
        return projector_beside(found) if found == _cached(named) else found
    is_converted = model == _cached(source) and projector_beside(model).exists()
    return projector_beside(model) if is_converted else None


def _cached(repo: object) -> Path:
    return cache_folder() / str(repo) / f"{str(repo).partition('/')[2]}-Q8_0.gguf"


def _converted(repo: str) -> Path:
    path = _cached(repo)
    if not path.exists():
        from ember.formats.convert import convert, convert_projector, find_checkpoint, has_projector

        checkpoint = find_checkpoint(repo)
        print(f"ember: converting {repo} to Q8_0, once, into {path}", file=sys.stderr)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EmberError(
                f"cannot create {path.parent}: {error.strerror}; set EMBER_CACHE to another folder"
            ) from error
        if has_projector(checkpoint):  # First, so that a model that is there always has it.
            convert_projector(checkpoint, projector_beside(path), "q8_0")
        convert(checkpoint, path, "q8_0")
    return path
