"""Finds a coder's file of weights, in a folder or on the hub, and reads it by its format."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ember.errors import EmberError, as_path
from ember.formats import hub
from ember.formats.hub_names import HubName, parse_name
from ember.formats.sae import circuit_tracer, gemma_scope, saelens, sparsify
from ember.formats.sae.circuit_tracer import CONFIG
from ember.formats.sae.coder import Coder, Training
from ember.formats.sae.stored import StoredArrays


class Format(NamedTuple):
    name: str
    #: The file of settings beside the weights.
    settings: str | None
    read: Callable[[StoredArrays], tuple[Coder, Training]]


#: By the name of the file of weights.
FORMATS = {
    "sae_weights.safetensors": Format("SAELens", "cfg.json", saelens.read),
    "sae.safetensors": Format("sparsify", "cfg.json", sparsify.read),
    "params.safetensors": Format("Gemma Scope 2", "config.json", gemma_scope.read_second),
    "params.npz": Format("Gemma Scope", None, gemma_scope.read_first),
}
#: In the name of a file or folder, this stands for a layer's number.
ANY_LAYER = "*"
#: The same, for the files of a set of transcoders that share one folder.
MEMBERS = {
    "layer_*.safetensors": Format("circuit-tracer", CONFIG, circuit_tracer.read_per_layer),
    "W_enc_*.safetensors": Format("circuit-tracer", CONFIG, circuit_tracer.read_cross_layer),
    "params_layer_*.safetensors": Format(
        "Gemma Scope 2", "config.json", gemma_scope.read_cross_layer
    ),
}
DECODERS = "W_dec_*.safetensors"
#: The file of weights, in a set with a folder for each layer.
IN_LAYER_FOLDER = "params.safetensors"
YAML = (".yaml", ".yml")
_NAMES = ", ".join([*FORMATS, *MEMBERS])
_PICKLES = (".pt", ".pth", ".pkl", ".bin", ".ckpt")
_NO_PICKLES = "ember never unpickles, since that can run code: save it as safetensors with SAELens"


def format_of(name: str) -> Format | None:
    """By the name of the file of weights."""
    pattern = re.sub(r"(?<=_)(0|[1-9][0-9]{0,2})(?=\.)", ANY_LAYER, name)
    return FORMATS.get(name) or (MEMBERS.get(pattern) if pattern != name else None)


def layer_globs(pattern: str) -> list[str]:
    """Globs in which ANY_LAYER matches only a number. On the hub, * would match folders too."""
    parts = [glob.escape(part) for part in pattern.split(ANY_LAYER)]
    numbers = "[0-9]", "[1-9][0-9]", "[1-9][0-9][0-9]"
    return list(dict.fromkeys(number.join(parts) for number in numbers))


def locate(source: str | os.PathLike[str]) -> Path:
    """The source on this machine, after any download.

    Links are not followed: the names in the path may say where the coder belongs.
    """
    path = Path(os.path.abspath(as_path(source)))  # noqa: PTH100 (Path's own would keep "..")
    if os.path.isdir(path):  # noqa: PTH112 (Path's own raises on a name that is too long)
        return path
    if path.suffix in _PICKLES:
        raise EmberError(f"{source} is a pickle. {_NO_PICKLES}")
    if os.path.isfile(path) or (ANY_LAYER in path.name and os.path.isdir(path.parent)):  # noqa: PTH112, PTH113
        return path
    if not isinstance(source, str) or (name := parse_name(source)) is None:
        raise EmberError(f"{source} is neither a folder nor a hub name such as owner/repo:folder")
    return _downloaded(name)


def find_weights(source: str | os.PathLike[str]) -> Path:
    """The file of weights of one coder."""
    if (path := locate(source)).is_dir():
        return _in_folder(path)
    if not format_of(path.name):
        raise EmberError(f"{source} is no SAE that ember reads: its weights are one of {_NAMES}")
    return path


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
    """A set is always looked up, since the cache may hold only some of its layers."""
    named = PurePosixPath(name.file or "")
    form, is_pattern = format_of(named.name), ANY_LAYER in named.name
    folder = named.parent if form or named.suffix in YAML else named
    wanted = {named.name: form} if form else FORMATS
    for weights, each in wanted.items():
        path = hub.cached(name._replace(file=str(folder / weights)))
        if path and all(x.exists() for x in files_of(path, each)):
            return path
    if not form:
        wanted = {IN_LAYER_FOLDER: FORMATS[IN_LAYER_FOLDER]} if is_pattern else FORMATS | MEMBERS
    files = [x for weights, each in wanted.items() for x in files_of(Path(folder, weights), each)]
    files.append(Path(named if named.suffix in YAML else folder.parent / sparsify.RUN_SETTINGS))
    patterns = [each for file in dict.fromkeys(files) for each in layer_globs(file.as_posix())]
    local = hub.download_matching(name.repo, patterns, name.revision)
    signs = (x for weights in [*wanted, CONFIG] for x in layer_globs(str(folder / weights)))
    is_one_file = form or named.suffix in YAML
    if not ((local / named).exists() if is_one_file else any(any(local.glob(x)) for x in signs)):
        raise EmberError(
            f"{name} holds none of {', '.join(wanted)}. Name the SAE's own folder, as in "
            f"{name.repo}:FOLDER, or the folders of a set with {ANY_LAYER} for the layer"
        )
    return local / named


def files_of(weights: Path, form: Format) -> list[Path]:
    """A coder's weights, any decoder that lies apart, and its settings."""
    beside = (
        circuit_tracer.decoder_beside(weights),
        weights.with_name(form.settings or weights.name),
    )
    return list(dict.fromkeys([weights, *beside]))
