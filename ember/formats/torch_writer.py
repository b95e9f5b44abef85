"""Writes plain data and float32 arrays as `torch.save` does, without torch."""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix
from ember.formats.tensors import Floats

_ALIGNMENT = 64
_HEADER_BYTES = 30 + 20 + 4  # A member's own header, its zip64 field, and the padding's field.


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _called(name: bytes, *arguments: bytes) -> bytes:
    return pickle.GLOBAL + name + _tuple(*arguments) + pickle.REDUCE


def _pickled(value: Any, storages: list[Floats]) -> bytes:
    """Each array is appended to `storages`, and the pickle refers to its number there."""

    def each(*values: object) -> list[bytes]:
        return [_pickled(item, storages) for item in values]

    if isinstance(value, dict):
        items = each(*(part for pair in value.items() for part in pair))
        return pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS
    if isinstance(value, list):
        return pickle.EMPTY_LIST + pickle.MARK + b"".join(each(*value)) + pickle.APPENDS
    if isinstance(value, np.ndarray):
        kind, key = pickle.GLOBAL + b"torch\nFloatStorage\n", str(len(storages))
        storages.append(array := np.ascontiguousarray(value, "<f4"))
        storage = _tuple(*each("storage"), kind, *each(key, "cpu", array.size)) + pickle.BINPERSID
        strides = tuple(stride // array.itemsize for stride in array.strides)
        view, hooks = each(0, array.shape, strides, False), _called(b"collections\nOrderedDict\n")
        return _called(b"torch._utils\n_rebuild_tensor_v2\n", storage, *view, hooks)
    return pickle.dumps(value, 2)[2:-1]  # The slice drops the pickle's PROTO and STOP.


def write_torch(path: Path, value: object) -> None:
    """`value` is dicts and lists of numbers, texts and arrays. Its bytes are always the same."""
    storages: list[Floats] = []
    pickled = pickle.PROTO + b"\x02" + _pickled(value, storages) + pickle.STOP
    members: dict[str, Any] = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    members |= {f"data/{key}": array.data.cast("B") for key, array in enumerate(storages)}
    with (
        whole_file(check_suffix(path, ".pt")) as draft,
        draft.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for name, data in members.items():
            member = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(member.filename)) % _ALIGNMENT
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as out:
                out.write(data)
