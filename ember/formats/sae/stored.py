"""The arrays of a .safetensors, .npz or .pt file, left in its mapping. No pickle is run."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.mapped_file import MappedFile, Stamp, sha256_of
from ember.formats.sae.coder import Matrix
from ember.formats.safetensors_reader import safetensors_in
from ember.formats.tensors import TENSOR_TYPES, Floats, Tensor

_TYPES = {kind.name: kind for kind in TENSOR_TYPES.values() if not kind.quantized}
_NUMPY_NAMES = {"<f4": "F32", "<f2": "F16", "<f8": "F64"}
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the two fields that follow it.


def widened(tensor: Tensor, rows: slice | list[int] = slice(None)) -> Floats:
    """Some rows as a new float32 array. A vector is one row."""
    return Matrix(tensor, transposed=True).of_inputs(rows)


class StoredArrays:
    """Each array is taken once, with its shape checked, so that any left over can be refused."""

    def __init__(self, path: Path) -> None:
        self.path, self.files, self._left = path, list[MappedFile](), dict[str, Tensor]()
        #: Settings that are stored as tensors, such as the k of top-k.
        self._integers: dict[str, list[int]] = {}
        #: The matrices that torch stored column by column. `_left` has their transposes.
        self._by_column: set[str] = set()
        self.add(path)

    def add(self, path: Path) -> None:
        """Take in the arrays of a further file."""
        if path.suffix == ".pt":
            file, found = self._of_torch(path)
        else:
            file = MappedFile(path, is_gguf=False)
            found = self._of_npz(file) if path.suffix == ".npz" else self._of_safetensors(file)
        self.files.append(file)
        if twice := self._left.keys() & {tensor.name for tensor in found}:
            raise self.error(f"tensor {min(twice)!r} is also in {path.name}")
        self._left |= {tensor.name: tensor for tensor in found}

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return tuple(file.stamp for file in self.files)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def __iter__(self) -> Iterator[str]:
        return iter(self._left)

    def error(self, problem: str) -> EmberError:
        return EmberError(f"{self.path}: {problem}")

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self.files)

    def take(self, name: str, *shape: int | None) -> Tensor:
        """Take the tensor of this name and shape. None in `shape` stands for any size."""
        if name not in self._left:
            raise self.error(f"tensor {name!r} is missing")
        tensor = self._left.pop(name)
        own = tensor.shape[:: -1 if name in self._by_column else 1]
        sizes = zip(shape, own, strict=False)
        if len(shape) != len(own) or any(a not in (None, b) for a, b in sizes):
            expected = ", ".join(str(size or "any") for size in shape)
            raise self.error(f"tensor {name!r} has the shape {own}, not ({expected})")
        return tensor

    def matrix(self, name: str, rows: int | None, columns: int | None) -> Matrix:
        """Take a matrix with a row for each output, as in torch's Linear. Else use its `T`."""
        return Matrix(self.take(name, rows, columns), transposed=name in self._by_column)

    def vector(self, name: str, *size: int) -> Floats:
        """Take a vector as float32. Without a size, the tensor is one number."""
        [values] = widened(self.take(name, *size))
        if np.isnan(values).any():
            raise self.error(f"tensor {name!r} holds NaN")
        return np.asarray(values)

    def integer(self, name: str) -> int | None:
        """The first of a tensor of whole numbers, if there is such a tensor."""
        return next(iter(self._integers.pop(name, ())), None)

    def require_all_taken(self, architecture: str) -> None:
        if left := [*self._left, *self._integers]:
            raise self.error(f"tensor {min(left)!r} is no part of {architecture}")

    def _tensor(
        self, name: str, kind: str, shape: tuple[int, ...], data: NDArray[np.uint8]
    ) -> Tensor:
        if kind == "F64":
            kind, data = "F32", data.view("<f8").astype("<f4").view(np.uint8)
        if kind not in _TYPES:
            raise self.error(f"tensor {name!r} has the unsupported type {kind}")
        if not data.size or data.size != math.prod(shape) * _TYPES[kind].block_bytes:
            raise self.error(f"tensor {name!r} of the shape {shape} has {data.size} bytes")
        return Tensor(name, _TYPES[kind], shape, data.reshape(math.prod(shape[:-1]), -1))

    def _of_safetensors(self, file: MappedFile) -> list[Tensor]:
        found = []
        for name, kind, shape, data in safetensors_in(file):
            if (name, kind, shape) == ("k", "I64", ()):
                self._integers[name] = [int.from_bytes(data.tobytes(), "little", signed=True)]
            else:
                found.append(self._tensor(name, kind, shape, data))
        return found

    def _of_torch(self, path: Path) -> tuple[MappedFile, list[Tensor]]:
        from ember.formats.torch_file import TorchFile, TorchTensor

        saved, found = TorchFile(path), []
        if not isinstance(saved.value, dict):
            raise self.error("it holds no state dict, of tensors by their names")
        for name, tensor in saved.value.items():
            if not isinstance(name, str) or not isinstance(tensor, TorchTensor):
                raise self.error(
                    f"its {name!r:.100} is no tensor: save only the SAE's state_dict()"
                )
            if (values := tensor.array).dtype.kind == "i":
                self._integers[name] = values.ravel().tolist()
                continue
            if values.ndim == 2 and values.flags.f_contiguous and not values.flags.c_contiguous:
                values = values.T
                self._by_column.add(name)
            data = values.ravel().view(np.uint8)
            found.append(self._tensor(name, tensor.kind, values.shape, data))
        return saved.file, found

    def _of_npz(self, file: MappedFile) -> list[Tensor]:
        try:
            with zipfile.ZipFile(file.path) as archive:
                return [self._member(file, archive, member) for member in archive.infolist()]
        except (
            OSError,
            EOFError,
            ValueError,
            RuntimeError,
            struct.error,
            zlib.error,
            zipfile.BadZipFile,
        ) as error:
            raise EmberError(f"cannot read {self.path}: {error}") from error

    def _member(
        self, mapped: MappedFile, archive: zipfile.ZipFile, member: zipfile.ZipInfo
    ) -> Tensor:
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as file:
            is_first_version = npy.read_magic(file) == (1, 0)
            read: Any = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, by_column, dtype = read(file)
            if dtype.str not in _NUMPY_NAMES:
                raise self.error(f"tensor {name!r} has the unsupported type {dtype}")
            if member.compress_type == zipfile.ZIP_STORED:
                lengths = _ZIP_HEADER.unpack_from(mapped.data, member.header_offset)
                start = member.header_offset + _ZIP_HEADER.size + sum(lengths)
                whole = np.frombuffer(mapped.data, np.uint8)
                data = whole[start + file.tell() : start + member.file_size]
            else:
                data = np.frombuffer(file.read(), np.uint8)
        if by_column:
            data = data.view(dtype).reshape(shape, order="F").ravel().view(np.uint8)
        return self._tensor(name, _NUMPY_NAMES[dtype.str], shape, data)
