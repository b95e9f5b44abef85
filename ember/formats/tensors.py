"""A tensor that lies in a mapped file, and the types that ember computes with."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ember.errors import EmberError

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]


def as_array(name: str, given: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """A caller's array, or nested lists as one."""
    try:
        return np.asarray(given, dtype)
    except (TypeError, ValueError):
        raise EmberError(
            f"{name} must be an array of numbers with rows of one length, not {given!r:.80}"
        ) from None


def widen(values: NDArray[Any]) -> Floats:
    """C-contiguous float32, copied only if need be. uint16 stands for the bits of BF16."""
    if values.dtype == np.uint16:
        bits = values.astype(np.uint32, order="C")
        bits <<= 16
        return bits.view(np.float32)
    return np.require(values, np.float32, ["C", "A"])


def read_npy(path: str | Path) -> Any:
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise EmberError(f"cannot read {path} as an NPY array: {error}") from error


class TensorType(NamedTuple):
    """One of GGUF's storage types. Blocks run along a tensor's last axis."""

    name: str
    id: int
    block_values: int
    block_bytes: int
    #: Whether simd/coded.h reads this type.
    coded: bool = False

    @property
    def grid(self) -> NDArray[np.uint16] | None:
        if not self.coded or self.name == "NVFP4":
            return None
        from ember.formats.grids import grid_of

        return grid_of(self.name)

    @property
    def quantized(self) -> bool:
        return self.block_values > 1


# Written out because importing `gguf` would add 0.1 s to every start. A test compares the two.
TENSOR_TYPES = {
    kind.id: kind
    for kind in (
        TensorType("F32", 0, 1, 4),
        TensorType("F16", 1, 1, 2),
        TensorType("BF16", 30, 1, 2),
        TensorType("Q8_0", 8, 32, 34),
        TensorType("Q4_0", 2, 32, 18),
        TensorType("Q4_1", 3, 32, 20),
        TensorType("Q5_0", 6, 32, 22),
        TensorType("Q5_1", 7, 32, 24),
        TensorType("Q4_K", 12, 256, 144),
        TensorType("Q5_K", 13, 256, 176),
        TensorType("Q6_K", 14, 256, 210),
        TensorType("Q2_K", 10, 256, 84),
        TensorType("Q3_K", 11, 256, 110),
        TensorType("IQ4_NL", 20, 32, 18),
        TensorType("IQ4_XS", 23, 256, 136),
        TensorType("MXFP4", 39, 32, 17),
        TensorType("IQ3_S", 21, 256, 110, coded=True),
        TensorType("IQ3_XXS", 18, 256, 98, coded=True),
        TensorType("IQ2_S", 22, 256, 82, coded=True),
        TensorType("IQ2_XS", 17, 256, 74, coded=True),
        TensorType("IQ2_XXS", 16, 256, 66, coded=True),
        TensorType("IQ1_S", 19, 256, 50, coded=True),
        TensorType("IQ1_M", 29, 256, 56, coded=True),
        TensorType("NVFP4", 40, 64, 36, coded=True),
    )
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is in NumPy's order, (out, in) for a matrix. `data` is [rows, bytes of a row]."""

    name: str
    type: TensorType
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    #: Where these rows start in the stored matrix.
    first_row: int = 0
    #: If these are some columns of a matrix: that matrix, which is what a kernel must be given.
    whole: Tensor | None = None
    first_column: int = 0
    #: For NVFP4: what multiplies each matrix of the stored tensor, and how many rows each has.
    scaled_by: tuple[Floats, int] | None = None

    @property
    def factors(self) -> Floats | None:
        """What multiplies the matrix that these rows start in, and then each later one."""
        if self.scaled_by is None:
            return None
        factors, n_rows = self.scaled_by
        return factors[self.first_row // n_rows :]

    def rows(self, start: int, stop: int) -> Tensor:
        """Some rows of a matrix, without a copy."""
        data, first_row = self.data[start:stop], self.first_row + start
        shape, whole = (len(data), self.shape[1]), self.whole and self.whole.rows(start, stop)
        return replace(self, shape=shape, data=data, first_row=first_row, whole=whole)

    def columns(self, start: int, stop: int) -> Tensor:
        """Some columns of a whole matrix of floats, without a copy."""
        data = self.data[:, start * self.type.block_bytes : stop * self.type.block_bytes]
        shape = len(data), stop - start
        return replace(self, shape=shape, data=data, whole=self, first_column=start)

    def vector(self) -> NDArray[np.float32]:
        """The values of a one-dimensional tensor, in place if they are stored as F32."""
        if self.type.name == "F32":
            return self.data.reshape(-1).view(np.float32)
        return self.dequantize(slice(None)).reshape(-1)

    def dequantize(self, rows: slice | NDArray[np.int32]) -> NDArray[np.float32]:
        """The chosen rows as floats, by the `gguf` package and not by ember's kernels."""
        import gguf

        with np.errstate(invalid="ignore"):  # A scale may be infinite.
            kind = gguf.GGMLQuantizationType(self.type.id)
            values: Floats = gguf.quants.dequantize(self.data[rows], kind)
        if self.scaled_by is not None:
            factors, n_rows = self.scaled_by
            matrices = (self.first_row + np.arange(len(self.data))[rows]) // n_rows
            values *= factors.take(matrices, mode="clip")[:, None]
        return values
