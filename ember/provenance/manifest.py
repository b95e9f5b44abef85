"""A run manifest as a file: written whole, and checked against its schema when read."""

from __future__ import annotations

import json
import os
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ember.errors import EmberError, as_path
from ember.formats.json_files import read_json, write_json

SCHEMA_VERSION = 1
SCHEMA_PATH = Path(__file__).parents[1] / "audit" / "manifest.schema.json"


@dataclass(frozen=True)
class Manifest:
    """What a run was and what it computed. `data` is the JSON object, and is only ever data."""

    data: dict[str, Any] = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(as_path(path), self.data, sort_keys=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Manifest:
        """Read a manifest. An error names the field at fault."""
        data = read_json(as_path(path))
        check_manifest(data, str(path))
        return cls(data)


def check_manifest(data: dict[str, Any], source: str) -> None:
    import jsonschema  # 0.1 s, which only readers of manifests should pay.

    version = data.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise EmberError(
            f"{source}: schema_version is {version}, but this ember reads up to "
            f"{SCHEMA_VERSION}: upgrade ember"
        )
    if (
        "result" not in data
        and "compiler" in data
        and "ember_version" not in str(data.get("runtime"))
    ):
        raise EmberError(f"{source}: result is missing: ember 0.1's manifests cannot be replayed")
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA_PATH.read_bytes()))
    for error in validator.iter_errors(data):
        where = error.json_path.removeprefix("$").removeprefix(".") or "the top level"
        problem = error.message.replace(repr(error.instance), reprlib.repr(error.instance))
        raise EmberError(f"{source} is damaged at {where}: {problem}")
