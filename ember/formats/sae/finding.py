"""Finds a coder's file of weights, in a folder or on the hub, and reads it by its format."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from ember.errors import EmberError, as_path, require_instance
from ember.formats import hub
from ember.formats.hub_names import HubName, parse_name
from ember.formats.recorded_paths import CHECKPOINTS, folder_of
from ember.formats.sae import (
    catalogue,
    circuit_tracer,
    dictionary_learning,
    gemma_scope,
    llama_scope,
    qwen_scope,
    saelens,
    sparsify,
)
from ember.formats.sae.circuit_tracer import CONFIG
from ember.formats.sae.coder import Coder, Training
from ember.formats.sae.stored import StoredArrays


class Format(NamedTuple):
    name: str
    #: The file of settings in the coder's folder.
    settings: str | None
    read: Callable[[StoredArrays], tuple[Coder, Training]]


_LLAMA_SCOPE = Format("Llama Scope", "hyperparams.json", llama_scope.read_first)
_DICTIONARY = Format("dictionary_learning", "config.json", dictionary_learning.read)
#: The formats, by a coder's file of weights. Of several, the settings that are there choose one.
FORMATS = {
    "sae_weights.safetensors": [
        Format("SAELens", "cfg.json", saelens.read),
        Format("Llama Scope", "config.json", llama_scope.read_second),
        _LLAMA_SCOPE,
    ],
    "sae.safetensors": [Format("sparsify", "cfg.json", sparsify.read)],
    "params.safetensors": [Format("Gemma Scope 2", "config.json", gemma_scope.read_second)],
    "params.npz": [Format("Gemma Scope", None, gemma_scope.read_first)],
    f"{CHECKPOINTS}/final.safetensors": [_LLAMA_SCOPE],
    "ae.pt": [_DICTIONARY],
}
#: In the name of a file or folder, this stands for a layer's number.
ANY_LAYER = "*"
#: The formats of a set of transcoders whose files share one folder, by the files' names.
MEMBERS = {
    "layer_*.safetensors": Format("circuit-tracer", CONFIG, circuit_tracer.read_per_layer),
    "W_enc_*.safetensors": Format("circuit-tracer", CONFIG, circuit_tracer.read_cross_layer),
    "params_layer_*.safetensors": Format(
        "Gemma Scope 2", "config.json", gemma_scope.read_cross_layer
    ),
}
#: The formats of coders that share a folder and are no set. The number is a layer or a step.
_NUMBERED = {
    "layer*.sae.pt": Format("Qwen-Scope", "config.json", qwen_scope.read),
    f"{CHECKPOINTS}/ae_*.pt": _DICTIONARY,
}
DECODERS = "W_dec_*.safetensors"
#: The file of weights, in a set with a folder for each layer.
IN_LAYER_FOLDER = "params.safetensors"
YAML = (".yaml", ".yml")
_NAMES = ", ".join([*FORMATS, *_NUMBERED, *MEMBERS])
_PICKLES = (".pt", ".pth", ".pkl", ".bin", ".ckpt")
_OTHER_PICKLE = (
    "Of pickles, ember reads only ae.pt from dictionary_learning and layerL.sae.pt from "
    "Qwen-Scope, and it never unpickles them: give the arrays to SAE.from_arrays"
)


def _formats_of(weights: PurePath) -> list[Format]:
    """The formats that a file of this name can have."""
    name = weights.relative_to(folder_of(weights)).as_posix()
    pattern = re.sub(r"(?<=[_r])(0|[1-9][0-9]{0,8})(?=\.)", ANY_LAYER, name)
    numbered = (MEMBERS | _NUMBERED).get(pattern) if pattern != name else None
    return [numbered] if numbered else FORMATS.get(name, [])


def format_at(weights: Path) -> Format:
    """The format of a file that `find_weights` or a set has given."""
    forms = _formats_of(weights)
    return next((form for form in forms if files_of(weights, form)[-1].exists()), forms[0])


def layer_globs(pattern: str) -> list[str]:
    """Globs in which ANY_LAYER matches only a number. On the hub, * would match folders too."""
    parts = [glob.escape(part) for part in pattern.split(ANY_LAYER)]
    numbers = "[0-9]", "[1-9][0-9]", "[1-9][0-9][0-9]"
    return list(dict.fromkeys(number.join(parts) for number in numbers))


def locate(source: str | os.PathLike[str], inside: str | None = None) -> Path:
    """The source on this machine, after any download. `inside` is a folder or a release's id.

    Links are not followed: the names in the path may say where the coder belongs.
    """
    if inside is not None:
        require_instance("sae_id", inside, str, "a folder, or an id of SAELens's")
    given = as_path(source) / (inside or "")
    # Path's own methods would keep "..", and raise on "~nobody".
    path = Path(os.path.abspath(os.path.expanduser(given)))  # noqa: PTH100, PTH111
    is_pattern = ANY_LAYER in path.name and os.path.isdir(path.parent)  # noqa: PTH112
    if is_pattern or os.path.exists(path):  # noqa: PTH110 (Path's own raises on a long name)
        return path
    if isinstance(source, str):
        text = f"{source}:{inside}" if inside else source
        if name := catalogue.hub_name(text) or parse_name(text):
            return _downloaded(name)
    raise EmberError(
        f"{given} is neither a folder nor a hub name such as owner/repo:folder, nor a release of "
        f"SAELens's with an id{catalogue.suggestion(str(source))}"
    )


def find_weights(source: str | os.PathLike[str]) -> Path:
    """The file of weights of one coder."""
    if (path := locate(source)).is_dir():
        return _in_folder(path)
    if _formats_of(path):
        return path
    if path.suffix in _PICKLES:
        raise EmberError(f"{source} is a pickle of no format that ember knows. {_OTHER_PICKLE}")
    raise EmberError(f"{source} is no SAE that ember reads: its weights are one of {_NAMES}")


def _in_folder(folder: Path) -> Path:
    found = [name for name in FORMATS if (folder / name).exists()]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise EmberError(f"{folder} holds both {found[0]} and {found[1]}: name one")
    inside = sorted(folder_of(path).name for name in FORMATS for path in folder.glob(f"*/{name}"))
    if inside:
        raise EmberError(f"{folder} holds SAEs in folders. Name one of {', '.join(inside):.600}")
    inside = sorted(str(x.relative_to(folder)) for name in _NUMBERED for x in folder.glob(name))
    if inside:
        raise EmberError(f"{folder} holds SAEs in files. Name one of {', '.join(inside):.600}")
    if any(path.suffix in _PICKLES for path in folder.glob("*")):
        raise EmberError(f"{folder} holds only pickled weights. {_OTHER_PICKLE}")
    raise EmberError(f"{folder} holds no SAE: it has none of {_NAMES}")


def _downloaded(name: HubName) -> Path:
    """Download a coder or a set. A set is always looked up: the cache may lack some layers."""
    named = PurePosixPath(name.file or "")
    forms, is_pattern = _formats_of(named), ANY_LAYER in named.name
    folder = folder_of(named) if forms or named.suffix in YAML else named
    wanted = {str(named.relative_to(folder)): forms} if forms else FORMATS
    for weights in wanted:
        path = hub.cached(name._replace(file=str(folder / weights)))
        if path and all(x.exists() for x in files_of(path, format_at(path))):
            return path
    if not forms:
        members = {weights: [form] for weights, form in MEMBERS.items()}
        wanted = {IN_LAYER_FOLDER: FORMATS[IN_LAYER_FOLDER]} if is_pattern else FORMATS | members
    pairs = ((Path(folder, weights), form) for weights, each in wanted.items() for form in each)
    files = [file for pair in pairs for file in files_of(*pair)]
    files.append(Path(named if named.suffix in YAML else folder.parent / sparsify.RUN_SETTINGS))
    patterns = [each for file in dict.fromkeys(files) for each in layer_globs(file.as_posix())]
    local = hub.download_matching(name.repo, patterns, name.revision)
    signs = (x for weights in [*wanted, CONFIG] for x in layer_globs(str(folder / weights)))
    if forms or named.suffix in YAML:
        if not (local / named).exists():
            raise EmberError(f"{name.repo} has no file {named}")
    elif not any(any(local.glob(x)) for x in signs):
        if named.suffix in _PICKLES:  # Some published folders are named so.
            raise EmberError(f"{name} is no folder of an SAE. {_OTHER_PICKLE}")
        raise EmberError(
            f"{name} holds none of {', '.join(wanted)}. Name the SAE's own folder, as in "
            f"{name.repo}:FOLDER, or its file, such as Qwen-Scope's layer0.sae.pt, or the folders "
            f"of a set with {ANY_LAYER} for the layer"
        )
    return local / named


def files_of(weights: Path, form: Format) -> list[Path]:
    """A coder's weights, any decoder that lies apart, and last any settings."""
    files = [weights, circuit_tracer.decoder_beside(weights)]
    if form.settings:
        files.append(folder_of(weights) / form.settings)
    return list(dict.fromkeys(files))
