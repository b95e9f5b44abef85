"""Reads a GGUF file's header, checking every length against the file's size.

`gguf.GGUFReader` takes 11 to 38 seconds on real vocabularies, which is why this exists.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ember._strings import walk
from ember.errors import EmberError
from ember.formats.mapped_file import MappedFile
from ember.formats.metadata import KeyValue, Metadata
from ember.formats.tensors import TENSOR_TYPES, Tensor, TensorType

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

# These limits bound the time and memory that a damaged file can take. Real files have up to some
# 60 keys, 2,000 tensors, 1,300,000 array entries and 16 MB of header.
_MAX_KEYS = _MAX_TENSORS = 1 << 14
_MAX_NAME_BYTES = 1 << 10
_MAX_ENTRIES = 1 << 23  # This counts all arrays together.
_MAX_HEADER_BYTES = 1 << 27


class EndsInHeader(EmberError):
    """More of the file is needed to read its header."""


class Record(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self.file, self.data, self.path, self.at = file, file.data, file.path, len("GGUF")
        self._entries_left = _MAX_ENTRIES

    def damaged(self, problem: str) -> EmberError:
        return EmberError(f"{self.path} is damaged: {problem}")

    def skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise EndsInHeader(f"{self.path} is truncated or damaged: it ends inside its header")
        if self.at > _MAX_HEADER_BYTES:
            raise self.damaged(f"its header is longer than the limit of {_MAX_HEADER_BYTES} bytes")
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > limit:
            raise self.damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def name(self) -> str:
        start = self.skip(self.count("bytes in a name", _MAX_NAME_BYTES))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, key: str) -> KeyValue:
        kind = self.scalar("I")
        if kind == _STRING:
            text = self._strings(1)
            return lambda: text()[0]
        if kind != _ARRAY:
            number: float = self.scalar(self._code(kind, key))
            return number
        kind = self.scalar("I")
        code = "" if kind == _STRING else self._code(kind, key)
        count = self.count(f"entries in {key!r}", self._entries_left)
        self._entries_left -= count
        return self._numbers(np.dtype("<" + code), count) if code else self._strings(count)

    def _code(self, kind: int, key: str) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"key {key!r} has the unknown value type {kind}")
        return _SCALARS[kind]

    def _numbers(self, dtype: np.dtype[Any], count: int) -> Callable[[], list[object]]:
        file, start = self.file, self.skip(count * dtype.itemsize)

        @cache
        def decode() -> list[object]:
            file.require_unchanged()
            numbers: list[object] = np.frombuffer(file.data, dtype, count, start).tolist()
            file.require_unchanged()
            return numbers

        return decode

    def _strings(self, count: int) -> Callable[[], list[object]]:
        file, start = self.file, self.at
        end = walk(file.data, start, count)
        self.skip(end - start if end >= 0 else len(file.data))

        def decode() -> list[object]:
            file.require_unchanged()
            strings: list[object] = []
            walk(file.data, start, count, strings)
            file.require_unchanged()
            return strings

        return decode

    def record(self) -> Record:
        name, rank = self.name(), self.scalar("I")
        if not 1 <= rank <= 4:
            raise self.damaged(f"tensor {name!r} has {rank} dimensions")
        shape = tuple(reversed([self.scalar("Q") for _ in range(rank)]))
        return Record(name, shape, self.scalar("I"), self.scalar("Q"))


@dataclass(frozen=True)
class GGUFFile:
    """An open file, or the first part of a split one."""

    path: Path
    metadata: Metadata
    _records: list[Record]
    _header: _Cursor

    @cached_property
    def mappings(self) -> list[MappedFile]:
        """The mapping of each part. It stays the same if its path comes to name another file."""
        return [part._header.file for part in (self, *self._later_parts)]

    def require_unchanged(self) -> None:
        for mapping in self.mappings:
            mapping.require_unchanged()

    @cached_property
    def records(self) -> dict[str, Record]:
        """What the header says of this part's tensors. Nothing of it has been checked."""
        return {record.name: record for record in self._records}

    def edited(self, metadata: Metadata, renamed: Callable[[str], str | None]) -> GGUFFile:
        """The same bytes with other keys and names. A tensor that is renamed to None is hidden."""
        records = [x._replace(name=name) for x in self._records if (name := renamed(x.name))]
        return replace(self, metadata=metadata, _records=records)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name, those of a split file's later parts included."""
        tensors: dict[str, Tensor] = {}
        for part in (self, *self._later_parts):
            for tensor in part._own_tensors():
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise part._header.damaged(f"tensor {tensor.name!r} appears twice")
        expected = self.metadata.integer("split.tensors.count", len(tensors), minimum=0)
        if expected != len(tensors):
            raise self._header.damaged(f"its parts hold {len(tensors)} tensors, not {expected}")
        if any(tensor.type.name == "NVFP4" for tensor in tensors.values()):
            from ember.formats.nvfp4 import with_factors

            return with_factors(tensors, self.path)
        return tensors

    @cached_property
    def _later_parts(self) -> list[GGUFFile]:
        parts, tensors_left = [], _MAX_TENSORS - len(self._records)
        paths = part_names(self.path.name)
        count = max(1, self.metadata.integer("split.count", 1, minimum=0))
        if count > 1 and len(paths) != count:
            raise EmberError(
                f"{self.path} is the first of {count} parts, so its name must end in "
                f"-00001-of-{count:05}.gguf for the others to be found"
            )
        for number in range(1, count):
            part = read_header(MappedFile(self.path.with_name(paths[number])), tensors_left)
            tensors_left -= len(part._records)
            if (part.metadata.get("split.no"), part.metadata.get("split.count")) != (number, count):
                raise EmberError(f"{part.path} is not part {number + 1} of {count}")
            parts.append(part)
        return parts

    def _own_tensors(self) -> list[Tensor]:
        alignment = self.metadata.integer("general.alignment", 32)
        if alignment & (alignment - 1):
            raise self.metadata.error("general.alignment", f"is {alignment}, not a power of two")
        data_start = -(-self._header.at // alignment) * alignment
        records = sorted(self._records, key=lambda record: record.offset)
        tensors = [self._tensor(record, data_start, alignment) for record in records]
        for (first, tensor), (second, _) in pairwise(zip(records, tensors, strict=True)):
            if first.offset + tensor.data.size > second.offset:
                raise self._header.damaged(f"tensors {first.name!r} and {second.name!r} overlap")
        return tensors

    def require_known_types(self) -> None:
        """Refuse any tensor of this part whose type ember lacks. Only the header is needed."""
        for record in self._records:
            self._type_of(record)

    def _type_of(self, record: Record) -> TensorType:
        name, _, type_id, _ = record
        if type_id not in TENSOR_TYPES:
            known = ", ".join(kind.name for kind in TENSOR_TYPES.values())
            raise EmberError(
                f"{self.path}: tensor {name!r} has the unsupported type {_type_name(type_id)} "
                f"(ember reads {known})"
            )
        return TENSOR_TYPES[type_id]

    def _tensor(self, record: Record, data_start: int, alignment: int) -> Tensor:
        (name, shape, _, offset), kind = record, self._type_of(record)
        if 0 in shape or shape[-1] % kind.block_values:
            raise self._header.damaged(f"{kind.name} tensor {name!r} cannot have shape {shape}")
        if offset % alignment:
            raise self._header.damaged(f"tensor {name!r} is not aligned")
        n_rows, row_bytes = math.prod(shape[:-1]), shape[-1] // kind.block_values * kind.block_bytes
        start, mapping = data_start + offset, self._header.data
        end = start + n_rows * row_bytes
        if end > len(mapping):
            raise EmberError(
                f"{self.path} is truncated: tensor {name!r} ends at byte {end}, "
                f"but the file has {len(mapping)}"
            )
        data = np.frombuffer(mapping, np.uint8, end - start, start)
        return Tensor(name, kind, shape, data.reshape(n_rows, row_bytes))


def _type_name(type_id: int) -> str:
    import gguf

    names = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
    return names.get(type_id, str(type_id))


def part_names(name: str) -> list[str]:
    """The names of all parts of a split file, given the first. Any other name stands alone."""
    match = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", name)
    if not match or int(match[2]) < 2:
        return [name]
    return [f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf" for n in range(int(match[2]))]


def read_header(file: MappedFile, most_tensors: int = _MAX_TENSORS) -> GGUFFile:
    """Read the header of a whole file, or of any part of a split one, and nothing past it."""
    cursor, path = _Cursor(file), file.path
    version = cursor.scalar("I")
    if version not in (2, 3):
        raise EmberError(f"{path} has GGUF version {version}; ember reads little-endian 2 and 3")
    n_tensors = cursor.count("tensors", most_tensors)
    values: dict[str, KeyValue] = {}
    for _ in range(cursor.count("keys", _MAX_KEYS)):
        key = cursor.name()
        if key in values:
            raise cursor.damaged(f"key {key!r} appears twice")
        values[key] = cursor.value(key)
    records = [cursor.record() for _ in range(n_tensors)]
    return GGUFFile(path, Metadata(values, str(path)), records, cursor)


def open_gguf(path: Path) -> GGUFFile:
    """Open a file, or the first part of a split one. Tensors are checked when first asked for."""
    file = read_header(MappedFile(path))
    if number := file.metadata.integer("split.no", 0, minimum=0):
        raise EmberError(f"{path} is part {number + 1} of a split file: open the first, -00001-of-")
    return file
