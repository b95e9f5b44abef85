"""Finds a coder's file of weights, in a folder or on the hub, and reads it by its format."""

import glob
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ember.errors import EmberError, as_path
from ember.formats import hub
from ember.formats.hub_names import HubName, parse_name
from ember.formats.sae import gemma_scope, saelens, sparsify
from ember.formats.sae.coder import Coder, Training
from ember.formats.sae.stored import StoredArrays


class Format(NamedTuple):
    name: str
    #: The file that must lie beside the weights.
    settings: str | None
    read: Callable[[StoredArrays], tuple[Coder, Training]]


#: By the name of the file of weights.
FORMATS = {
    "sae_weights.safetensors": Format("SAELens", "cfg.json", saelens.read),
    "sae.safetensors": Format("sparsify", "cfg.json", sparsify.read),
    "params.safetensors": Format("Gemma Scope 2", "config.json", gemma_scope.read_second),
    "params.npz": Format("Gemma Scope", None, gemma_scope.read_first),
}
_NAMES = ", ".join(FORMATS)
_PICKLES = (".pt", ".pth", ".pkl", ".bin", ".ckpt")
_NO_PICKLES = "ember never unpickles, since that can run code: save it as safetensors with SAELens"


def find_weights(source: str | os.PathLike[str]) -> Path:
    """Links are not followed: the names in the path may say where the coder belongs."""
    path = Path(os.path.abspath(as_path(source)))  # noqa: PTH100 (Path's own would keep "..")
    if os.path.isdir(path):  # noqa: PTH112 (Path's own raises on a name that is too long)
        return _in_folder(path)
    if path.suffix in _PICKLES:
        raise EmberError(f"{source} is a pickle. {_NO_PICKLES}")
    if os.path.isfile(path):  # noqa: PTH113
        if path.name not in FORMATS:
            raise EmberError(
                f"{source} is no SAE that ember reads: its weights are one of {_NAMES}"
            )
        return path
    if not isinstance(source, str) or (name := parse_name(source)) is None:
        raise EmberError(f"{source} is neither a folder nor a hub name such as owner/repo:folder")
    return _downloaded(name)


def _in_folder(folder: Path) -> Path:
    found = [folder / name for name in FORMATS if (folder / name).exists()]
    if len(found) == 1:
        return found[0]
    if found:
        raise EmberError(f"{folder} holds both {found[0].name} and {found[1].name}: name one")
    inside = sorted(path.parent.name for name in FORMATS for path in folder.glob(f"*/{name}"))
    if inside:
        raise EmberError(f"{folder} holds SAEs in folders. Name one of {', '.join(inside):.600}")
    if any(path.suffix in _PICKLES for path in folder.glob("*")):
        raise EmberError(f"{folder} holds only pickled weights. {_NO_PICKLES}")
    raise EmberError(f"{folder} holds no SAE: it has none of {_NAMES}")


def _downloaded(name: HubName) -> Path:
    folder, wanted = PurePosixPath(name.file or ""), FORMATS
    if folder.name in FORMATS:
        folder, wanted = folder.parent, {folder.name: FORMATS[folder.name]}
    for weights, form in wanted.items():
        path = hub.cached(name._replace(file=str(folder / weights)))
        if path and path.with_name(form.settings or weights).exists():
            return path
    files = [*wanted, *(form.settings for form in wanted.values() if form.settings)]
    patterns = [glob.escape(str(folder / file)) for file in files]
    patterns.append(glob.escape(str(folder.parent / sparsify.RUN_SETTINGS)))
    local = hub.download_matching(name.repo, patterns, name.revision) / folder
    if not any((local / weights).exists() for weights in wanted):
        raise EmberError(
            f"{name} holds none of {', '.join(wanted)}. Name the SAE's own folder, as in "
            f"{name.repo}:FOLDER"
        )
    return _in_folder(local) if len(wanted) > 1 else local / min(wanted)
