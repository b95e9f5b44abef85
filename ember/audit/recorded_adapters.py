"""Finds the LoRA adapters of a recorded run again, and says how a model's own differ from them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from ember.api.access import parts_of
from ember.api.adapters import find_adapter, read_adapter
from ember.api.model import Model
from ember.audit.recorded_files import find_here
from ember.convert.sources import Source, hub_name
from ember.errors import EmberError, is_many
from ember.formats.json_files import Json


def with_recorded_adapters(
    model: Model, described: list[Json], given: Sequence[Source] | None
) -> Model:
    """Adds each adapter at its recorded strength. An Ollama model may have the first already."""
    own = [(each.sha256, each.strength) for each in model.adapters]
    if own == [(each["sha256"], each["strength"]) for each in described[: len(own)]]:
        described = described[len(own) :]
    if given is None:
        given = [_found(each) for each in described]
    sources = list(given) if is_many(given) else [cast(Source, given)]
    if len(sources) != len(described):
        raise EmberError(f"the run had {len(described)} adapter(s), but {len(sources)} are given")
    parts = parts_of(model)
    for source, each in zip(sources, described, strict=True):
        path = find_adapter(_at_recorded_revision(source, each), model.info.architecture)
        parts = parts.with_adapter(read_adapter(path, float(each["strength"]), parts.backend.plan))
    return Model(parts)


def _found(described: Json) -> Path:
    if found := find_here(described):
        return found
    fetch = f", or fetch it with --lora {described['hub_name']}" if "hub_name" in described else ""
    raise EmberError(
        f"the adapter {described['path']} is not on this machine: name it with --lora{fetch}"
    )


def _at_recorded_revision(source: Source, described: Json) -> Source:
    name, origin = hub_name(source), hub_name(described.get("hub_name"))
    if name is None or origin is None or name.repo != origin.repo:
        return source
    return str(
        name._replace(revision=name.revision or origin.revision, file=name.file or origin.file)
    )


def other_adapters(described: list[Json], model: Model) -> Iterator[str]:
    if len(described) != len(model.adapters):
        yield f"the run had {len(described)} adapter(s), but this model has {len(model.adapters)}"
    for was, adapter in zip(described, model.adapters, strict=False):
        for key in ("sha256", "config_sha256", "strength"):
            if was[key] != (now := getattr(adapter, key)):
                yield f"another adapter: its {key} was {was[key]}, but {adapter.path} has {now}"
