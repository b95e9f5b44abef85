"""Finds the files of a set of transcoders, and checks that they make one whole set."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs

from ember.errors import EmberError
from ember.formats.hub_names import parse_name
from ember.formats.sae import gemma_scope
from ember.formats.sae.circuit_tracer import CONFIG, require_activation, training_of
from ember.formats.sae.coder import Coder, Training, layer_in
from ember.formats.sae.finding import (
    ANY_LAYER,
    DECODERS,
    FORMATS,
    IN_LAYER_FOLDER,
    MEMBERS,
    YAML,
    find_weights,
    layer_globs,
)
from ember.formats.sae.settings import StoredSettings

_KINDS = {"transcoder_set": False, "cross_layer_transcoder": True}


class Listing(NamedTuple):
    #: The folder or the file of settings, for messages.
    path: Path
    #: The file of weights of each layer.
    members: list[Path]
    #: circuit-tracer's settings, which may be empty.
    settings: StoredSettings
    #: Whether the settings call the set cross-layer, or None if they do not say.
    is_cross_layer: bool | None


def find_set(path: Path) -> Listing | None:
    """The set whose folder, file of settings or layers' folders `path` names, or else None."""
    is_settings = path.suffix in YAML and path.is_file()
    is_pattern = ANY_LAYER in path.name and not path.exists()
    is_folder = path.is_dir() and not any((path / name).exists() for name in FORMATS)
    if not (is_settings or is_pattern or is_folder):
        return None
    settings = StoredSettings.read_if_there(path if is_settings else path / CONFIG)
    folder = path if is_folder else path.parent
    kind = settings.if_stated("model_kind", _KINDS)
    if is_pattern:
        members = _in_order(path, _matching(folder, f"{path.name}/{IN_LAYER_FOLDER}"))
    elif (entries := settings.get(list, "transcoders")) is not None:
        members = [_listed(settings, folder, *each) for each in enumerate(entries)]
    else:
        members = _in_folder(folder)
    if members:
        return Listing(path, members, settings, _KINDS.get(kind or ""))
    if is_folder and not kind:
        return None
    raise EmberError(f"{path} has no layer's transcoder: they are in {', '.join(MEMBERS)}")


def in_set(
    listing: Listing, layer: int, coder: Coder, own: Training, given: tuple[str | None, str | None]
) -> Training:
    """What a member's own files say, with any sites that only the set's settings have.

    `given` are the sites at which the caller has it read and write.
    """
    path, settings = listing.members[layer], listing.settings
    named = own.site or (None if path.name in FORMATS else path.name)
    if named and layer_in(named) != layer:
        raise EmberError(
            f"{listing.path} lacks layer {layer}, or has its layers out of order: {path} is in "
            f"that place, and is of layer {layer_in(named)}"
        )
    require_activation(settings, coder, path)
    listed = training_of(settings, layer)
    if listed.hook and not own.site:
        own = replace(own, hook=listed.hook, site=listed.site, is_listed=True)
    if listed.output_hook and not own.output_site:
        own = replace(own, output_hook=listed.output_hook, output_site=listed.output_site)
        own = replace(own, is_module_output=listed.is_module_output, is_listed=True)
    for option, chosen, site, hook, other in (
        ("site", given[0], own.site, listed.hook, listed.site),
        ("output_site", given[1], own.output_site, listed.output_hook, listed.output_site),
    ):
        if chosen:
            continue
        if not site:
            cause = f"ember has no site for {hook!r}" if hook else f"no {CONFIG} names its hooks"
            raise EmberError(
                f"{listing.path}: {cause}. Say where the set reads and writes, as in "
                "site='mlp_input', output_site='after_mlp'"
            )
        if hook and site != other:
            raise settings.error(f"it names {hook}, but {path} is for {site}: give {option}")
    return own


def require_one_set(listing: Listing, members: list[Training]) -> None:
    size, *others = sorted({each.set_layers for each in members})
    if others:
        raise EmberError(f"{listing.path} mixes sets: its decoders are for other numbers of layers")
    if listing.is_cross_layer not in (None, size > 0):
        kind = "cross-layer" if size else "per-layer"
        raise listing.settings.error(f"its model_kind is not that of its files, which are {kind}")
    if missing := missing_layers(range(len(members)), size):
        raise EmberError(
            f"{listing.path} is a cross-layer set of {size} layers that lacks {missing}"
        )


def missing_layers(layers: Collection[int], n_layers: int) -> str:
    """For a message, the layers below `n_layers` that are not among `layers`."""
    missing = [str(layer) for layer in range(n_layers) if layer not in layers]
    return f"layer{'s' * (len(missing) > 1)} {', '.join(missing):.300}" if missing else ""


def _matching(folder: Path, pattern: str) -> dict[int, Path]:
    found = (path for each in layer_globs(pattern) for path in folder.glob(each))
    return {layer_in(str(path.relative_to(folder))): path for path in found}


def _in_order(source: Path, found: dict[int, Path], others: Iterable[int] = ()) -> list[Path]:
    """`others` are layers that something else shows the set to have."""
    if missing := missing_layers(found, max([*found, *others], default=-1) + 1):
        raise EmberError(f"{source} is a set of transcoders that lacks {missing}")
    return [found[layer] for layer in sorted(found)]


def _in_folder(folder: Path) -> list[Path]:
    layouts = {name: found for name in MEMBERS if (found := _matching(folder, name))}
    if len(layouts) > 1:
        raise EmberError(f"{folder} holds several sets, {' and '.join(layouts)}: part them")
    [found] = layouts.values() or [_by_folder(folder)]
    return _in_order(folder, found, _matching(folder, DECODERS))


def _by_folder(folder: Path) -> dict[int, Path]:
    """Gemma Scope 2 keeps the layers of all its widths and sparsities side by side."""
    inside = folder.glob(f"layer_[0-9]*/{IN_LAYER_FOLDER}")
    names = (path.parent.name for path in inside if gemma_scope.is_transcoder_at(path))
    patterns = sorted({re.sub(r"\d+", ANY_LAYER, name, count=1) for name in names})
    if len(patterns) > 1:
        raise EmberError(
            f"{folder} holds several sets of transcoders. Name one of {', '.join(patterns):.600}, "
            f"with the {ANY_LAYER} for the whole set or a number for one layer"
        )
    return _matching(folder, f"{patterns[0]}/{IN_LAYER_FOLDER}") if patterns else {}


def _listed(settings: StoredSettings, folder: Path, layer: int, entry: object) -> Path:
    if not isinstance(entry, str):
        raise settings.error(f"transcoders must be paths, but layer {layer} has {entry!r:.100}")
    try:
        address, _, query = entry.partition("?")
        if entry.startswith("hf://") and (name := parse_name(address)):
            [revision, *_] = parse_qs(query).get("revision") or [name.revision or ""]
            return find_weights(str(name._replace(revision=revision or None)))
        # circuit-tracer itself reads a relative path from the working directory.
        if found := next(filter(Path.exists, (folder / entry, Path(entry))), None):
            return find_weights(found)
    except (EmberError, OSError) as error:
        raise settings.error(f"the transcoder of layer {layer}: {error}") from error
    raise settings.error(f"the transcoder of layer {layer}, {entry}, is missing")
