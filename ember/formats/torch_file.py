"""Reads what `torch.save` wrote, without torch. The tensors stay in the file's mapping.

Such a file is a zip of a pickle, `data.pkl`, and of raw storages, of which a tensor is a view.
"""

import math
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard, cast

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, naming
from ember.formats.mapped_file import MappedFile, what_starts_with
from ember.formats.pickled_data import Known, Name, plain_data
from ember.formats.tensors import Floats, widen

#: For each class of storage: its type's name, as safetensors has it, and how NumPy views it.
_STORAGES = {
    "torch.DoubleStorage": ("F64", "<f8"),
    "torch.FloatStorage": ("F32", "<f4"),
    "torch.HalfStorage": ("F16", "<f2"),
    "torch.BFloat16Storage": ("BF16", "<u2"),
    "torch.LongStorage": ("I64", "<i8"),
    "torch.IntStorage": ("I32", "<i4"),
    "torch.ShortStorage": ("I16", "<i2"),
    "torch.CharStorage": ("I8", "i1"),
    "torch.ByteStorage": ("U8", "u1"),
    "torch.BoolStorage": ("BOOL", "?"),
}
_MEMBER_HEADER = struct.Struct("<4s22xHH")  # Ends with the lengths of the two fields that follow.
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MOST_AXES = 32
_MOST_REPEATED = 1 << 20  # Values of a tensor that is larger than its storage, as after `expand`.


@dataclass(frozen=True, eq=False)
class TorchTensor:
    """`array` is a read-only view of the file, with the tensor's strides. For BF16 it has the bits.

    `kind` is F64, F32, F16, BF16, I64, I32, I16, I8, U8 or BOOL.
    """

    kind: str
    array: NDArray[Any]

    def floats(self) -> Floats:
        """Contiguous float32. The values are copied only if the file has them otherwise."""
        with np.errstate(over="ignore", invalid="ignore"):
            return widen(self.array)


@dataclass(frozen=True, eq=False)
class _Storage:
    kind: str
    values: NDArray[Any]


def _are_whole(values: object) -> TypeGuard[tuple[int, ...]]:
    return isinstance(values, tuple) and all(type(each) is int for each in values)


def _tensor(arguments: tuple[Any, ...]) -> TorchTensor:
    if len(arguments) not in (6, 7) or not isinstance(arguments[0], _Storage):
        raise EmberError("a tensor is not made of a storage, an offset, a shape and strides")
    storage, offset, shape, strides = arguments[:4]
    if any(isinstance(each, tuple) and len(each) > _MOST_AXES for each in (shape, strides)):
        raise EmberError(f"a tensor has more than {_MOST_AXES} axes")
    if not all(map(_are_whole, [(offset,), shape, strides])) or len(shape) != len(strides):
        raise EmberError("a tensor's offset, shape and strides are not whole numbers that agree")
    what = f"a tensor of the shape {shape}, with the strides {strides} and the offset {offset},"
    if min((offset, *shape, *strides)) < 0:
        raise EmberError(f"{what} has a negative size, stride or offset")
    if arguments[6:] and arguments[6]:
        raise EmberError(f"{what} is a negated view: save its resolve_neg()")
    values = storage.values
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and last >= len(values):
        raise EmberError(f"{what} reaches outside its storage of {len(values):,} values")
    if math.prod(filter(None, shape)) > max(len(values), _MOST_REPEATED):
        raise EmberError(f"{what} is far larger than its storage of {len(values):,} values")
    # The stride of an axis without a second entry is never used, and so it may be anything.
    in_bytes = [
        values.itemsize * stride if size > 1 and all(shape) else 0
        for size, stride in zip(shape, strides, strict=True)
    ]
    view = np.lib.stride_tricks.as_strided(values[offset:], shape, in_bytes, writeable=False)
    return TorchTensor(storage.kind, view)


def _parameter(arguments: tuple[Any, ...]) -> TorchTensor:
    if len(arguments) != 3 or not isinstance(tensor := arguments[0], TorchTensor):
        raise EmberError("a Parameter is not made of a tensor")
    return tensor


def _ordered_dict(arguments: tuple[Any, ...]) -> dict[Any, Any]:
    if arguments:
        raise EmberError("an OrderedDict has arguments, which torch.save never gives one")
    return {}


_KNOWN: Known = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "collections.OrderedDict": _ordered_dict,
    **dict.fromkeys(_STORAGES),
}


def _members_of(file: MappedFile) -> dict[str, zipfile.ZipInfo]:
    """The zip's members, by their names inside its one folder."""
    if not (start := file.data[:64]).startswith(_ZIP_MAGIC):
        if _OLD_MAGIC in start:
            raise EmberError(
                "it has the format of torch before 1.6, which is no zip: save it again"
            )
        raise EmberError(f"it is not a file from torch.save: {what_starts_with(start)}")
    try:
        listed = zipfile.ZipFile(cast(Any, file.data)).infolist()
    except (zipfile.BadZipFile, ValueError, OverflowError, OSError, NotImplementedError) as error:
        raise EmberError(f"its zip is cut short or damaged: {error!s:.200}") from error
    for each in listed:
        if each.compress_type != zipfile.ZIP_STORED or each.flag_bits & 1:
            raise EmberError(
                f"its member {each.filename!r:.200} is compressed or encrypted, which torch.save "
                "never does: save it again"
            )
    if sum(each.file_size for each in listed) > len(file.data):
        raise EmberError("its zip is damaged: the members are larger than the file")
    members = {each.filename.partition("/")[2]: each for each in listed}
    if "data.pkl" not in members:
        raise EmberError("it is a zip, but not one from torch.save: it has no data.pkl")
    if len(members) < len(listed):
        raise EmberError("its zip is damaged: two members have one name")
    return members


class TorchFile:
    """A `.pt` file. Opening it checks all of its structure, and each storage's checksum.

    Attributes:
        value: What was saved: dicts, lists, tuples, numbers and texts, with a `TorchTensor` for
            each tensor or Parameter.
        file: The mapping. Call its `require_unchanged` after reading a tensor.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, MappedFile(path, is_gguf=False)
        self._checked: dict[str, NDArray[np.uint8]] = {}
        with naming(f"cannot read {path}"):
            self._members = _members_of(self.file)
            if "byteorder" in self._members and self._bytes("byteorder").tobytes() != b"little":
                raise EmberError("it is from a big-endian machine, and only little-endian is read")
            pickled = self._bytes("data.pkl").tobytes()
            self.value = plain_data(pickled, _KNOWN, self._storage, TorchTensor)
        self.file.require_unchanged()

    def _bytes(self, name: str) -> NDArray[np.uint8]:
        if name in self._checked:
            return self._checked[name]
        what, data = f"its member {name!r:.100}", self.file.data
        if (member := self._members.get(name)) is None:
            raise EmberError(f"{what} is missing")
        if not 0 <= member.header_offset <= len(data) - _MEMBER_HEADER.size:
            raise EmberError(f"{what} lies outside the file")
        magic, *lengths = _MEMBER_HEADER.unpack_from(data, member.header_offset)
        start = member.header_offset + _MEMBER_HEADER.size + sum(lengths)
        if magic != _ZIP_MAGIC or start + member.file_size > len(data):
            raise EmberError(f"{what} is not where the zip's directory has it")
        found = np.frombuffer(data, np.uint8, member.file_size, start)
        if member.CRC and zlib.crc32(found.data) != member.CRC:  # torch can be told to write 0.
            raise EmberError(f"{what} is damaged: it does not have its checksum")
        self._checked[name] = found
        return found

    def _storage(self, reference: object) -> _Storage:
        match reference:
            case ("storage", Name(text), str(key), _, int(count)) if text in _STORAGES:
                (kind, dtype), data = _STORAGES[text], self._bytes(f"data/{key}")
                if len(data) != count * np.dtype(dtype).itemsize:
                    raise EmberError(f"a storage of {count:,} {kind} has {len(data):,} bytes")
                return _Storage(kind, data.view(dtype))
        raise EmberError("its pickle refers to something that is no storage")
