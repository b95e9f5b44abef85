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


def _converted(repo: str) -> Path:
    path = cache_folder() / repo / f"{repo.partition('/')[2]}-Q8_0.gguf"
    if not path.exists():
        from ember.formats.convert import convert, find_checkpoint

        checkpoint = find_checkpoint(repo)
        print(f"ember: converting {repo} to Q8_0, once, into {path}", file=sys.stderr)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EmberError(
                f"cannot create {path.parent}: {error.strerror}; set EMBER_CACHE to another folder"
            ) from error
        convert(checkpoint, path, "q8_0")
    return path
