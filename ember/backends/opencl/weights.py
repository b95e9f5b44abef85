"""The weights of a device's ops: still quantized, and repacked for a GPU to read in order."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember.backends.cpu.memory import pieces
from ember.backends.opencl.device import TILE, Device, Memory, Transfer
from ember.backends.opencl.launches import Launch, at_once
from ember.formats.tensors import TENSOR_TYPES, Tensor
from ember.plan.ops.expert_steps import PairMatmul
from ember.plan.ops.linear import linear_weights
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite, Given
from ember.plan.plan import Plan


class Packing(NamedTuple):
    """How a type lies on the device. kernels/blocks.cl explains the parts, which count bytes."""

    bits: int
    more: int = 0
    shared: int = 0
    own: int = 0
    span: int = 1
    offset: int = 0  # A stored integer is this much too large.
    minimum: bool = False
    scales: int = 1  # for each block
    table: int = 0  # The table in blocks.cl's `look_up` that a nibble is a place in, if any.
    coded: bool = False
    half_minimums: bool = False  # Q2_K's.

    def macros(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}


_CODED = Packing(4, shared=4, own=2, span=8, coded=True)
PACKINGS = {
    "F32": Packing(32),
    "F16": Packing(16),
    "BF16": Packing(16),
    "Q8_0": Packing(8, more=16, own=2),
    "Q4_0": Packing(4, own=2, offset=8),
    "Q4_1": Packing(4, shared=4, minimum=True),
    "Q5_0": Packing(5, more=4, own=2, offset=16),
    "Q5_1": Packing(5, more=4, shared=4, minimum=True),
    "Q4_K": Packing(4, shared=4, own=2, span=8, minimum=True),
    "Q5_K": Packing(5, more=4, shared=4, own=2, span=8, minimum=True),
    "Q6_K": Packing(6, more=8, shared=4, own=2, span=8, offset=32, scales=2),
    "Q2_K": Packing(4, shared=4, own=2, span=8, scales=2, half_minimums=True),
    "Q3_K": Packing(4, shared=4, own=2, span=8, offset=4, scales=2),
    "IQ4_NL": Packing(4, own=2, table=1),
    "IQ4_XS": Packing(4, shared=4, own=2, span=8, table=1),
    "MXFP4": Packing(4, own=2, table=2),
    "IQ3_S": _CODED._replace(table=3),
    "IQ3_XXS": _CODED._replace(table=4),
    "IQ2_S": _CODED._replace(table=5, scales=2),
    "IQ2_XS": _CODED._replace(table=5, scales=2),
    "IQ2_XXS": _CODED._replace(table=5),
    "IQ1_S": _CODED._replace(table=6),
    "IQ1_M": _CODED._replace(table=6, scales=2),
    "NVFP4": _CODED._replace(table=2, scales=2, span=2),
}
_REPACK_ITEMS = 64


def _units_of_a_row(matrix: Tensor) -> int:
    return matrix.shape[1] // 32 if matrix.type.quantized else pieces(matrix.data.shape[1], 16)


def _n_units(matrix: Tensor) -> int:
    return pieces(len(matrix.data), TILE) * TILE * _units_of_a_row(matrix)


def matrix_bytes(matrix: Tensor) -> int:
    """The size of a matrix on the device."""
    packing, n_units = PACKINGS[matrix.type.name], _n_units(matrix)
    return n_units * (16 + packing.more + packing.own) + n_units // packing.span * packing.shared


def device_steps(plan: Plan) -> list[Op]:
    """The device's ops, with a mixture's steps in its place."""
    return [step for op in plan.ops if op.on_device for step in op.steps() or [op]]


class Pile(NamedTuple):
    """Matrices that share a buffer: one, or one for each expert."""

    first: Tensor
    n_matrices: int = 1
    stride: int = 0  # in the file's rows

    @property
    def n_bytes(self) -> int:
        return self.n_matrices * matrix_bytes(self.first)


def device_piles(plan: Plan) -> dict[Tensor, Pile]:
    """The matrices of the device's ops, by the tensor that each op names."""
    steps = device_steps(plan)
    piles = {matrix: Pile(matrix) for matrix in linear_weights(steps)}
    for op in steps:
        if isinstance(op, PairMatmul):
            piles[op.stack.rows] = Pile(op.stack.matrix(0), op.n_experts, op.stack.stride)
    return piles


class Uploaded(NamedTuple):
    memory: Memory
    stride: int  # in bytes, from one expert's matrix to the next


def _vectors_of(op: Op) -> list[NDArray[np.number]]:
    if isinstance(op, AtSite | Given):
        return []
    kernel = op.kernel()
    return [vector for vector in (kernel.weight, kernel.bias) if vector is not None]


class DeviceWeights:
    """A buffer for each matrix or stack of experts, and one for all norms' weights and biases."""

    def __init__(self, device: Device, plan: Plan, earlier: Self | None = None) -> None:
        """The matrices that `earlier` has are shared with it."""
        self.matrices: dict[Tensor, Uploaded] = dict(earlier.matrices) if earlier else {}
        piles = {rows: p for rows, p in device_piles(plan).items() if rows not in self.matrices}
        largest = max((pile.first.data.size for pile in piles.values()), default=0)
        n_bytes = sum(pile.n_bytes for pile in piles.values())
        device.require_memory(n_bytes + largest, "the weights of these n_gpu_layers")
        as_stored = device.allocate(largest, "the weights")
        self.matrices |= {rows: _upload(device, rows, piles[rows], as_stored) for rows in piles}
        self.n_bytes: int = n_bytes + (earlier.n_bytes if earlier else 0)

        vectors = {id(v): v.ravel() for op in device_steps(plan) for v in _vectors_of(op)}
        starts = np.cumsum([0, *map(len, vectors.values())]).tolist()
        self._places: dict[int, int] = dict(zip(vectors, starts, strict=False))
        self.vectors = device.allocate(4 * starts[-1], "the weights")
        if vectors:
            device.write([Transfer(np.concatenate(list(vectors.values())), self.vectors)])
        plan.require_unchanged_file()

    def place_of(self, vector: NDArray[np.number] | None) -> int:
        """Where a norm's weight or a bias starts in `vectors`, counted in floats. -1 for None."""
        return -1 if vector is None else self._places[id(vector)]


def _upload(device: Device, rows: Tensor, pile: Pile, as_stored: Memory) -> Uploaded:
    matrix, stride = pile.first, matrix_bytes(pile.first)
    packing, kind = PACKINGS[matrix.type.name], matrix.type
    memory = device.allocate(pile.n_bytes, f"the weights of {matrix.name}")
    names = {each.name: each.id for each in TENSOR_TYPES.values()}
    sources = ["grids", "coded.h", "repack"]
    kernel = device.kernel("repack", _REPACK_ITEMS, sources, ITEMS=_REPACK_ITEMS, **names)
    layout = [kind.id, packing.bits, packing.more, packing.shared, packing.own, packing.span]
    layout += [kind.block_bytes, *matrix.data.shape, _units_of_a_row(matrix)]
    groups = pieces(_n_units(matrix), kernel.items), 1, 1
    grid = as_stored  # Any buffer serves a type that reads none.
    if kind.grid is not None:
        grid = device.allocate(kind.grid.nbytes, "the weights")
        device.write([Transfer(kind.grid, grid)])
    buffers = as_stored.handle, memory.handle, grid.handle
    factors = np.ones(pile.n_matrices, np.float32) if rows.factors is None else rows.factors
    for i in range(pile.n_matrices):
        device.write([Transfer(rows.data[i * pile.stride :][: len(matrix.data)], as_stored)])
        own = [i * stride, int(factors.view(np.uint32)[i])]
        device.run(at_once([Launch(kernel, groups, buffers, layout + own)]))
    return Uploaded(memory, stride)
