"""A run manifest as a file: written whole, and checked against its schema when read."""

from __future__ import annotations

import copy
import json
import os
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ember.errors import EmberError, as_path
from ember.formats.json_files import read_json, start_of, write_json
from ember.formats.recorded_paths import RecordedPath, with_relative_paths
from ember.records.documents import locate_files, named_files, with_checksum

SCHEMA_VERSION = 2
SCHEMA_PATH = Path(__file__).with_name("manifest.schema.json")

_EXTRACTION = "an extraction, which `ember validate-run` checks"
# ember's other JSON files, by keys that only they have.
_OTHER_KINDS = {
    "artifact_kind tensor_contract": f"the manifest of {_EXTRACTION}",
    "status sample_count": f"a report on {_EXTRACTION}",
    "samples.jsonl": f"the checksums of {_EXTRACTION}",
    "run_manifest": "the sidecar of a dump, which holds its run's manifest under run_manifest",
    "records observation_only": "a file of activation statistics",
    "traceEvents": "a trace",
    "general.architecture": "a model's metadata",
    "mean_kl reference": "a report of `ember compare`",
    "median_ns": "a report of `ember bench-decode`",
    "perplexity scored": "the result of `ember score`",
    "stop_reason timings": "a completion, as --json prints it",
    "schema_version model precision": "the result of a research job, such as a sweep",
}


@dataclass(frozen=True)
class Manifest:
    """A record of what a run was and what it computed, from which `ember replay` repeats it.

    A call with `record=True` gives its result one.

    Attributes:
        data: The JSON object. It holds no code, and loading it runs none. Its paths are from the
            folder of the manifest's file, or from the working folder until it is saved.
    """

    data: dict[str, Any] = field(repr=False)
    # Where each file is on this machine, by its path and hash in `data`.
    _files: dict[tuple[str, str], Path] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        try:
            model, result = self.data["model"], self.data["result"]
            return (
                f"<ember.Manifest of {model['architecture']} {model['sha256'][:12]}, "
                f"{len(result['prompt_token_ids'])} token(s) read and "
                f"{len(result['generated_token_ids'])} generated>"
            )
        except (KeyError, TypeError):  # Anything can be given as `data`.
            return "<ember.Manifest, incomplete>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the manifest as JSON. Its paths become relative to the file's folder.

        Args:
            path: The file. It appears whole or not at all.
        """
        document = with_relative_paths(located_data(self), as_path(path).parent)
        if "command_argv" in document:  # Version 1 held any secret that was typed there.
            document["command_argv"] = []
        write_json(as_path(path), holding(self, with_checksum(document)).data, sort_keys=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Manifest:
        """Read a manifest, and check it against its JSON Schema.

        Args:
            path: A file that `save` or `--write-run-manifest` wrote.

        Returns:
            The manifest.

        Raises:
            EmberError: If the file is damaged, newer or of another kind. The message names the
                field at fault.
        """
        if os.path.isdir(path := as_path(path)):  # noqa: PTH112 (Path's own raises on a long name)
            is_run = (path / "manifest.json").exists()
            raise _other_kind(path, _EXTRACTION if is_run else "a folder")
        if (start := start_of(path)).startswith(b"GGUF"):
            raise _other_kind(path, "a GGUF file")
        if start.startswith(b"[") and b'"op_kind"' in start:
            raise _other_kind(path, "a trace")
        data = read_json(path)
        check_manifest(data, str(path))
        locate_files(data, path.parent)
        return holding(cls({}), data)


def holding(manifest: Manifest, document: dict[str, Any]) -> Manifest:
    """Give a manifest a document whose paths know their files. Its `data` gets plain text."""
    for each in named_files(document):
        if isinstance(path := each["path"], RecordedPath):
            each["path"] = str(path)
            manifest._files[str(path), each["sha256"]] = path.file
    manifest.data.update(document)
    return manifest


def located_data(manifest: Manifest) -> dict[str, Any]:
    """A copy of a manifest's `data` whose paths know their files."""
    document = copy.deepcopy(manifest.data)
    for each in named_files(document):
        if file := manifest._files.get((each["path"], each.get("sha256", ""))):
            each["path"] = RecordedPath(each["path"]).at(file)
    return document


def _other_kind(source: object, kind: str) -> EmberError:
    return EmberError(
        f"{source} is {kind}. A run manifest is needed, which --write-run-manifest or record=True "
        "makes"
    )


def check_manifest(data: dict[str, Any], source: str) -> None:
    import jsonschema  # 0.1 s, which only readers of manifests should pay.

    if not isinstance(data, dict):
        raise EmberError(f"{source} must hold a dict, not {data!r:.60}")
    if not data.keys() & {"execution", "runtime", "compiler", "command_argv"}:
        kinds = (kind for keys, kind in _OTHER_KINDS.items() if data.keys() >= {*keys.split()})
        raise _other_kind(source, next(kinds, "JSON of another kind"))
    version = data.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise EmberError(
            f"{source}: schema_version is {version}, but this ember reads up to "
            f"{SCHEMA_VERSION}: upgrade ember"
        )
    is_from_0_1 = "compiler" in data and "ember_version" not in str(data.get("runtime"))
    if is_from_0_1 and "result" not in data:
        raise EmberError(f"{source}: result is missing: ember 0.1's manifests cannot be replayed")
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA_PATH.read_bytes()))
    for error in validator.iter_errors(data):
        where = error.json_path.removeprefix("$").removeprefix(".") or "the top level"
        problem = error.message.replace(repr(error.instance), reprlib.repr(error.instance))
        raise EmberError(f"{source} is damaged at {where}: {problem}")
