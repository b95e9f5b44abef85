"""Copies of quantized matrices in the order in which the matmul reads them."""

import numpy as np
from numpy.typing import NDArray

from ember.backends.capacity import require_memory
from ember.backends.cpu.memory import GROUP, side_by_side
from ember.formats.tensors import Tensor

Packed = dict[Tensor, NDArray[np.uint8]]

_ROWS_AT_ONCE = 16 * GROUP  # So few rows stay in the CPU's cache while they are transposed.


def packed_copies(weights: list[Tensor]) -> Packed:
    """A packed copy of each quantized matrix, unless it is coded: decoding is then its cost.

    All lie in one allocation, in the order of their use. So they can have huge pages, and a
    prefetch past the end of one matrix reaches the next.
    """
    matrices = [matrix for matrix in weights if matrix.type.quantized and not matrix.type.coded]
    sizes = [matrix.data.size for matrix in matrices]
    require_memory(sum(sizes), "the packed weights")
    copies = dict(zip(matrices, side_by_side(sizes), strict=True))
    for matrix in matrices:
        for first in range(0, len(matrix.data), _ROWS_AT_ONCE):
            packed = _pack(matrix.rows(first, first + _ROWS_AT_ONCE)).reshape(-1)
            copies[matrix][first * matrix.data.shape[1] :][: packed.size] = packed
    return copies


def _pack(matrix: Tensor) -> NDArray[np.uint8]:
    """The matrix as simd/packed.h's spans, [groups of rows, spans]. Leftover rows are left out."""
    size = matrix.type.block_bytes
    n_groups, n_spans, n_words = len(matrix.data) // GROUP, matrix.data.shape[1] // size, size // 4
    stored = matrix.data[: n_groups * GROUP].reshape(n_groups, GROUP, n_spans, size)
    if matrix.type.name in ("Q3_K", "Q6_K"):  # Their scale comes last.
        words, scales = np.split(stored, [4 * n_words], axis=3)
    else:
        scales, words = np.split(stored, [size % 4], axis=3)
    packed = np.empty((n_groups, n_spans, size, GROUP), np.uint8)
    targets = np.split(packed, [4 * n_words], axis=2)
    units = np.uint32, np.uint8 if size % 2 else np.uint16
    for source, target, unit in zip((words, scales), targets, units, strict=True):
        values = source.view(unit).transpose(0, 2, 3, 1)
        target.reshape(*values.shape[:3], GROUP * values.itemsize).view(unit)[...] = values
    return packed
