"""Copies of Q8_0 matrices in the order in which the matmul reads them."""

import numpy as np
from numpy.typing import NDArray

from ember.formats.tensors import Tensor
from ember.plan import ops
from ember.runtime.capacity import require_memory
from ember.runtime.memory import GROUP, aligned_bytes

Packed = dict[Tensor, NDArray[np.uint8]]


def packed_copies(plan: ops.Plan) -> Packed:
    matrices = [op.weight for op in plan.ops if isinstance(op, ops.Linear)]
    matrices = [matrix for matrix in matrices if matrix.type.name == "Q8_0"]
    require_memory(sum(matrix.data.size for matrix in matrices), "the packed weights")
    return {matrix: _pack(matrix) for matrix in matrices}


def _pack(matrix: Tensor) -> NDArray[np.uint8]:
    """[groups of rows, blocks] of simd/panel_tile.h's PackedBlock. Leftover rows are not copied."""
    n_groups, n_blocks = len(matrix.data) // GROUP, matrix.shape[1] // 32
    stored = matrix.data[: n_groups * GROUP].reshape(n_groups, GROUP, n_blocks, 34)
    packed = aligned_bytes(stored.size).reshape(n_groups, n_blocks, GROUP * 34)
    words = packed[..., : GROUP * 32].view(np.uint32).reshape(n_groups, n_blocks, 8, GROUP)
    words[...] = stored[..., 2:].view(np.uint32).transpose(0, 2, 3, 1)
    scales = packed[..., GROUP * 32 :].view(np.uint16)
    scales[...] = stored[..., :2].view(np.uint16)[..., 0].transpose(0, 2, 1)
    return packed
