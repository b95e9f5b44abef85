"""Finds a lens's file, in a folder or on the hub."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ember.errors import EmberError, as_path
from ember.formats import hub
from ember.formats.hub_names import HubName, parse_any_name
from ember.formats.json_files import start_of
from ember.formats.lenses.files import TUNED_SETTINGS, TUNED_WEIGHTS

_TUNED_SPACE = "AlignmentResearch/tuned-lens"  # tuned-lens itself names it without "spaces/".
_SUFFIXES = (".pt", ".pth", ".json")


def find_lens(source: str | os.PathLike[str]) -> Path:
    """Find a lens's file. Links are not followed: its name may say which model it is for."""
    path = Path(os.path.abspath(os.path.expanduser(as_path(source))))  # noqa: PTH100, PTH111
    if os.path.isdir(path):  # noqa: PTH112 (Path's own raises on a name that is too long)
        saved = (x for x in path.glob("*.json") if b'"fit_lens"' in start_of(x))
        every = (*path.rglob("*.pt"), *saved)
        return path / _only_lens(source, (str(x.relative_to(path)) for x in every))
    if os.path.exists(path):  # noqa: PTH110
        return path.with_name(TUNED_WEIGHTS) if path.name == TUNED_SETTINGS else path
    name = parse_any_name(source) if isinstance(source, str) else None
    if name is None or name.repo.endswith(_SUFFIXES):
        raise EmberError(
            f"{source} is no file or folder, nor a hub name such as owner/repo:lens.pt"
        )
    return _downloaded(
        name._replace(repo=f"spaces/{name.repo}") if name.repo == _TUNED_SPACE else name
    )


def _only_lens(where: object, files: Iterable[str]) -> str:
    if len(found := sorted(files)) == 1:
        return found[0]
    if TUNED_WEIGHTS in found:  # A tuned lens's training may leave snapshots in its folder.
        return TUNED_WEIGHTS
    if found:
        raise EmberError(
            f"{where} holds several lenses or .pt files. Name one of {', '.join(found):.3000}"
        )
    raise EmberError(f"{where} holds no lens: no .pt file, and no .json file of fit_lens")


def _downloaded(name: HubName) -> Path:
    file = PurePosixPath(name.file or "")
    if file.name == TUNED_SETTINGS:
        file = file.with_name(TUNED_WEIGHTS)
    elif hub.cached(name._replace(file=str(file / TUNED_WEIGHTS))):
        file /= TUNED_WEIGHTS
    elif file.suffix not in _SUFFIXES:
        listed = (PurePosixPath(each) for each in hub.list_files(name) if each.endswith(".pt"))
        file /= _only_lens(name, (str(x.relative_to(file)) for x in listed if file in x.parents))
    path = hub.download(name.repo, str(file), name.revision)
    if file.name == TUNED_WEIGHTS:
        commit = (hub.origin_of(path) or name).revision
        hub.download(name.repo, str(file.with_name(TUNED_SETTINGS)), commit)
    return path
