"""What manifests and result files have in common: a checksum, and the files that they name."""

import hashlib
import math
from pathlib import Path
from typing import Any

from ember.formats.json_files import Json
from ember.formats.recorded_paths import located
from ember.records.exact_json import compact_pieces

#: These keys describe the machine or the time. A replay checks every other.
UNCHECKED = frozenset(
    {
        *("created_at_unix", "prefill_seconds", "decode_seconds"),
        *("ember_version", "source", "compiler", "cpu_level", "cpu_features_detected", "device"),
        *("threads", "rayon_current_num_threads", "rayon_num_threads_env", "path"),
    }
)
#: The settings that describe a file.
NAMED_IN_SETTINGS = ("corpus", "extraction", "lens")
CHECKSUM = "content_sha256"
ALTERED = f"the record has been changed since it was made: it does not have its {CHECKSUM}"


def _canonical(value: Any) -> Any:
    """A form of the value that stays the same however a JSON tool writes it, as 1 for 1.0."""
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items() if key not in UNCHECKED}
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else None
    return value


def _checksum_of(document: Json) -> str:
    """The checksum catches what a replay cannot, such as a changed stop string that never came."""
    content = _canonical({key: value for key, value in document.items() if key != CHECKSUM})
    running = hashlib.sha256()
    for piece in compact_pieces(content):
        running.update(piece.encode())
    return running.hexdigest()


def with_checksum(document: Json) -> Json:
    return document | {CHECKSUM: _checksum_of(document)}


def is_altered(document: Json) -> bool:
    """Files of version 1 have no checksum."""
    return CHECKSUM in document and document[CHECKSUM] != _checksum_of(document)


def named_files(document: Json) -> list[Json]:
    """The parts of a document that have a file's `path` and `sha256`."""
    named = [document.get("model"), document.get("tokenizer"), document.get("projector")]
    named += [*document.get("adapters", ()), *document.get("saes", ())]
    named += document.get("execution", {}).get("media", ())
    named += map(document.get("settings", {}).get, NAMED_IN_SETTINGS)
    return [each for each in named if each and each.get("path") is not None]


def locate_files(document: Json, folder: Path) -> None:
    """Make each path in a document from `folder` know its file. It has passed its schema."""
    for each in named_files(document):
        each["path"] = located(each, folder)
