"""How far a job has come, in a file, so that the same call can go on after a kill."""

import json
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ember import EmberError
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix
from ember.records.exact_json import plain, read_array

_FORMAT, _VERSION = "ember.sweep-checkpoint", 2
_JOBS_OF_VERSION_1 = ("sweep", "patch_sweep", "ablation_sweep", "path_patch")
_WRITING_SHARE = 0.02  # Writing checkpoints takes at most this share of a job's time.


class CheckpointFile:
    """JSON Lines: a header with the job's hash, and a line for each stage that has begun.

    A stage's line has the number of items that are done, and what the job has made of them.
    """

    def __init__(self, path: Path, job: str, identity: str, reuse: bool) -> None:
        self._path = path if path.exists() else check_suffix(path, ".jsonl")
        self._header = {"format": _FORMAT, "format_version": _VERSION, "job": identity}
        #: The hash in a file of version 1, which is left as it is until the sweep has checked that.
        self._unchecked: str | None = None
        lines = self._read(job)
        self._shards = [line for line in lines if "shard" in line and reuse]
        self._stages = {line["stage"]: line for line in lines if "stage" in line and reuse}
        self._due = 0.0
        self._write()  # This refuses a file that cannot be written before any work is done.

    def _read(self, job: str) -> list[Json]:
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
            raise EmberError(f"{self._path} is not a job's checkpoint: choose another name")
        if (version := found.get("format_version")) not in (1, _VERSION):
            raise EmberError(
                f"{self._path} has format_version {version}; this ember reads up to {_VERSION}"
            )
        if version == 1 and job in _JOBS_OF_VERSION_1:
            self._unchecked = found["job"]
        elif found != self._header:
            raise self._of_another_job()
        return list(filter(None, map(_parsed, others)))

    def _of_another_job(self) -> EmberError:
        return EmberError(
            f"{self._path} is of a job with another model, or other prompts, variants or settings, "
            "or of edits that an older ember read in another way: delete it or choose another name"
        )

    def shards(self, identity: Callable[[], str]) -> list[Json]:
        """The shards that version 1 stored of a sweep, whose hash was then `identity()`."""
        if self._unchecked is not None and self._unchecked != identity():
            raise self._of_another_job()
        self._unchecked = None
        if self._shards:
            print(
                f"ember: {len(self._shards)} shard(s) are reused from {self._path}", file=sys.stderr
            )
        return self._shards

    def stage(self, number: int, unit: str) -> Json | None:
        """What was last stored of a stage."""
        if (line := self._stages.get(number)) is None:
            return None
        print(f"ember: {line['steps']:,} {unit}(s) are reused from {self._path}", file=sys.stderr)
        return line | {"state": _with_arrays(line["state"])}

    def store(self, stage: Json, now: bool) -> None:
        """Unless `now`, the stage is stored only as often as takes little of the job's time."""
        if now or time.monotonic() >= self._due:
            started = time.monotonic()
            self._stages[stage["stage"]] = plain(stage)
            self._write()
            self._due = started + (time.monotonic() - started) / _WRITING_SHARE

    def _write(self) -> None:
        if self._unchecked is None:
            with whole_file(self._path) as draft, draft.open("w") as file:
                file.writelines(map(_line, [self._header, *self._shards, *self._stages.values()]))


def _with_arrays(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_with_arrays, value)) if isinstance(value, list) else value
    return read_array(value) if "dtype" in value else {k: _with_arrays(x) for k, x in value.items()}


def digest(described: object) -> str:
    return hex_sha256(json.dumps(described).encode())


def describe_prompts(prompts: Iterable[list[int]]) -> list[list[int | str]]:
    """The prompts for a hash. An image's ids are placeholders, and pickling one gives its row."""
    return [
        [t if type(t) is int else hex_sha256(pickle.dumps(t, 5)) for t in prompt]
        for prompt in prompts
    ]


def _checksum(record: Json) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _line(record: Json) -> str:
    return json.dumps(record | {"crc32": _checksum(record)}) + "\n"


def _parsed(line: bytes) -> Json | None:
    """A line's record, or None if the line is cut short or damaged."""
    try:
        record: Json = dict(json.loads(line))
    except (TypeError, ValueError):
        return None
    checksum = record.pop("crc32", None)
    return record if checksum == _checksum(record) else None
