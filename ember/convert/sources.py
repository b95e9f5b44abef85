"""Finds the GGUF file that a model argument means, fetching or converting it if need be.

The modules for the hub, Ollama and the cache are imported late: a local GGUF file needs none.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ember.errors import EmberError, as_path, one_of
from ember.formats.gguf_reader import open_gguf
from ember.formats.json_files import Json
from ember.models import check_model_header
from ember.readings import is_first_reading

if TYPE_CHECKING:
    from ember.formats.hub_names import HubName
    from ember.formats.ollama_store import OllamaName, Pulled

#: "auto" keeps each matrix in the type that it was published in.
TYPES = ("auto", "f32", "f16", "bf16", "q8_0")

_FILES = (".gguf", ".safetensors", ".bin", ".json")
# After a repository's name comes a quantization, a type or a file.
_HUB_TAG = r"(?i)(UD-|i1-)?([IT]?Q|B?FP?|MXFP|NVFP)\d\w*|auto|.+\.gguf"

Source = str | os.PathLike[str]


def hub_name(source: object) -> HubName | None:
    """The name on the hub, if `source` is one. Only a string can be, and an existing path wins."""
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    from ember.formats.hub_names import parse_name
    from ember.formats.ollama_store import SCHEME

    return None if source.startswith(SCHEME) else parse_name(source)


def from_ollama(source: object) -> Pulled | None:
    """The model that Ollama has pulled, if `source` means one. A path or the hub comes first."""
    if not isinstance(source, str) or os.path.lexists(source):
        return None
    from ember.formats import ollama_store as store

    if (name := store.parse_name(source)) is None:
        return None
    if source.startswith(store.SCHEME):
        return store.open_pulled(name)
    if source.lower().endswith(_FILES) and ":" not in source:  # A file that is missing.
        return None
    on_hub = hub_name(source)
    if store.manifests_of(name):
        return None if on_hub and _means_the_hub(source, on_hub, name) else store.open_pulled(name)
    if on_hub:
        is_mistyped = _has_ollamas_form(source, on_hub) and bool(store.other_tags(name))
    else:
        is_mistyped = "/" not in source and (":" in source or store.is_in_use())
    if is_mistyped:
        raise EmberError(
            f"cannot read {source}: No such file or directory. {store.not_pulled(name)}"
        )
    return None


def _has_ollamas_form(source: str, name: HubName) -> bool:
    """Whether the name has a tag such as `latest` or `8b-q4_K_M` that ember has never fetched."""
    from ember.formats import hub

    has_own_tag = name.file is not None and not re.fullmatch(_HUB_TAG, name.file)
    return has_own_tag and source.count("/") == 1 and not hub.was_fetched(name)


def _means_the_hub(source: str, name: HubName, pulled: OllamaName) -> bool:
    """Whether a name that Ollama has too means the hub. One that could be either is refused.

    The name may be private, so the hub hears of it only if it begins with the hub's own address.
    """
    from ember.formats import hub

    if hub.was_fetched(name):
        return True
    if _has_ollamas_form(source, name):
        return False
    doubt = "could name one on huggingface.co"
    if source.count("/") == 2:  # Ollama has a GGUF file of that very repository.
        try:
            if name.file or not hub.has_checkpoint(name):
                return False
            doubt = "a checkpoint on huggingface.co"
        except EmberError:
            doubt = "may be a checkpoint on huggingface.co, which gives no answer"
    raise EmberError(
        f"{source} is a model that Ollama has pulled, and {doubt}: write ollama://{pulled} or "
        f"https://huggingface.co/{name}"
    )


def _local(source: Source) -> Path:
    return Path(os.path.expanduser(as_path(source)))  # noqa: PTH111 (Path's raises on "~nobody")


def is_checkpoint(source: object) -> bool:
    """Whether this must be converted: a folder, or a repository that is not one of GGUF files."""
    if from_ollama(source):
        return False
    if name := hub_name(source):
        from ember.formats import hub

        return name.file is None or (name.file.lower() in TYPES and hub.is_only_checkpoint(name))
    return isinstance(source, str | os.PathLike) and os.path.isdir(_local(source))  # noqa: PTH112


def find_model(source: Source, type: str | None = None, projector: bool = False) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":
        raise EmberError(f"a model is a path or a hub id, not {source!r:.200}")
    pulled = from_ollama(source)
    try:
        return _found(source, type, projector, pulled)
    except EmberError as error:
        from ember.formats.ollama_store import other_tags, parse_name

        is_a_name = isinstance(source, str) and not (pulled or os.path.lexists(source))
        if not (is_a_name and (name := parse_name(str(source))) and (tags := other_tags(name))):
            raise
        raise EmberError(f"{error}. Ollama has pulled {', '.join(tags)}") from error


def _found(source: Source, type: str | None, projector: bool, pulled: Pulled | None) -> Path:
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
    if pulled and projector and not pulled.projectors:
        raise EmberError(f"Ollama's {pulled.chats.name} has no projector in a file of its own")
    if pulled:
        return pulled.projectors[0] if projector else pulled.model
    if name is None:
        return _local(source)
    from ember.formats import hub
    from ember.models.projectors import check_projector_header

    check = check_projector_header if projector else check_model_header
    return hub.download_gguf(name, check, projector)


def find_projector(named: Source | None, source: Source, model: Path) -> Path | None:
    """The projector that is named, or else the one that was converted or pulled with the model."""
    if named is None and (pulled := from_ollama(source)):
        return next(filter(_is_known_projector, pulled.projectors), None)
    if not is_checkpoint(source if named is None else named):
        return None if named is None else find_model(named, projector=True)
    from ember.convert.cache import projector_beside

    if named is None:
        return projector_beside(model) if projector_beside(model).exists() else None
    return projector_beside(model if named == source else find_model(named))


def _is_known_projector(path: Path) -> bool:
    """Whether ember can run this projector. Without it text still runs, and an image is refused."""
    from ember.models.projectors import check_projector_header

    file = open_gguf(path)
    with suppress(EmberError):
        check_projector_header(file)
        return True
    return False


def describe_origin(path: Path, sha256: str) -> Json | None:
    """A manifest's `hub`: the repository and commit, and the file or the type of conversion."""
    from ember.convert import cache
    from ember.formats import hub

    if name := hub.origin_of(path):
        return name._asdict()
    noted = cache.note_on(path)
    return noted.get("hub") if noted.get("sha256") == sha256 else None


def ollama_name(path: Path) -> str | None:
    """A record's `ollama_name`, if the file lies in Ollama's folder."""
    from ember.formats.ollama_store import name_of

    return name_of(path)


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
