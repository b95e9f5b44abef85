"""A sweep's finished shards in a file, so that the same call can go on after a kill."""

import json
import os
import sys
import zlib
from pathlib import Path

from ember import EmberError
from ember.formats.json_files import Json
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

_FORMAT, _VERSION = "ember.sweep-checkpoint", 1


class Checkpoint:
    """JSON Lines: a header with the hash of the `job`, and then one line for each shard."""

    def __init__(self, path: Path, job: str, reuse: bool) -> None:
        self._path = path if path.exists() else check_suffix(path, ".jsonl")
        header = {"format": _FORMAT, "format_version": _VERSION, "job": job}
        #: By the shard's name.
        self.finished = {each["shard"]: each for each in self._read(header) if reuse}
        if self.finished:
            print(f"ember: {len(self.finished)} shard(s) are reused from {path}", file=sys.stderr)
        with whole_file(path) as draft:  # Without any line that a kill cut short.
            draft.write_text("".join(map(_line, [header, *self.finished.values()])))

    def _read(self, header: Json) -> list[Json]:
        try:
            first, *others = self._path.read_bytes().split(b"\n")
        except FileNotFoundError:
            return []
        except OSError as error:
            raise EmberError(f"cannot read {self._path}: {error.strerror}") from error
        if not first and not others:
            return []
        found = _parsed(first) or {}
        if found.get("format") != _FORMAT:
            raise EmberError(f"{self._path} is not a sweep's checkpoint: choose another name")
        if (version := found.get("format_version")) != _VERSION:
            raise EmberError(
                f"{self._path} has format_version {version}; this ember reads {_VERSION}"
            )
        if found != header:
            raise EmberError(
                f"{self._path} is of a sweep with another model, or other prompts, variants or "
                "settings, or of edits that an older ember read in another way: delete it or "
                "choose another name"
            )
        return list(filter(None, map(_parsed, others)))

    def add(self, shard: Json) -> None:
        try:
            with self._path.open("a") as file:
                file.write(_line(shard))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise EmberError(f"cannot write {self._path}: {error.strerror}") from error


def _checksum(record: Json) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _line(record: Json) -> str:
    """Python writes a float so that it reads back with the same bits."""
    return json.dumps(record | {"crc32": _checksum(record)}) + "\n"


def _parsed(line: bytes) -> Json | None:
    """None for a line that is cut short or damaged."""
    try:
        record: Json = dict(json.loads(line))
    except (TypeError, ValueError):
        return None
    checksum = record.pop("crc32", None)
    return record if checksum == _checksum(record) else None
