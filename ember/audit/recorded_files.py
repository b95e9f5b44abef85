"""Finds the files that a record names. It looks only on this machine, and downloads nothing."""

import os
from collections.abc import Iterator
from pathlib import Path

from ember.convert.sources import find_recorded, hub_name, source_of
from ember.errors import EmberError
from ember.formats import hub
from ember.formats.json_files import Json
from ember.formats.lora.peft_config import CONFIG_NAME
from ember.formats.recorded_paths import located


def _in_caches(described: Json, is_projector: bool) -> Iterator[Path]:
    if "hub" in described and (cached := find_recorded(described, is_projector)):
        yield cached
    if name := hub_name(described.get("hub_name")):
        if name.file and (cached := hub.cached(name)):
            yield cached
        if cached := hub.cached(name._replace(file=str(Path(name.file or "", CONFIG_NAME)))):
            yield cached.parent


def find_here(described: Json, is_projector: bool = False) -> Path | None:
    """The caches come first, since the recorded path may hold a later conversion by now."""
    places = *_in_caches(described, is_projector), located(described, Path()).file
    return next(filter(os.path.exists, places), None)


def find_file(described: Json, what: str, flag: str) -> Path:
    """`what` is the file's key in the record, and `flag` the option that can name it."""
    if found := find_here(described, what == "projector"):
        return found
    advice = f"name the file with --{flag}"
    if origin := described.get("hub"):
        advice += f", or fetch it with --{flag} {source_of(origin)[0]}"
    if name := described.get("ollama_name"):
        advice += f", or fetch it with `ollama pull {name}`, unless that name has moved on"
    raise EmberError(f"{what}.path, {described['path']}, is not on this machine: {advice}")
