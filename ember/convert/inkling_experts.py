"""Inkling's stacked experts, which are published as floats, as NVFP4 or as MXFP8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize
from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.experts import in_gguf_order
from ember.convert.row_blocks import RowBlocks
from ember.errors import EmberError


class Published(NamedTuple):
    """A stack of experts, and the tensors that stand beside it if it is quantized."""

    weights: StoredTensor
    scales: StoredTensor | None
    amax: StoredTensor | None
    denominator: StoredTensor | None


def _bytes(tensor: StoredTensor, dtype: str, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise EmberError(
            f"tensor {tensor.name!r} is {tensor.dtype} of shape {tensor.shape}, but config.json "
            f"and the tensors beside it imply {dtype} of shape {shape}"
        )
    return tensor.data.reshape(*shape[:-1], -1)


def _e4m3_values() -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _from_mxfp8(name: str, codes: NDArray[np.uint8], powers: NDArray[np.uint8]) -> NDArray[Any]:
    """Unpack MXFP8 as BF16, which holds the four bits of each value exactly."""
    with np.errstate(over="ignore"):
        blocks = _e4m3_values()[codes].reshape(*powers.shape, 32)
        values = np.ldexp(blocks, powers[..., None].astype(np.int32) - 127)
    if (powers == 255).any() or not np.isfinite(values).all():
        raise EmberError(f"tensor {name!r} has values that are not finite")
    return (values.view(np.uint32) >> 16).astype(np.uint16).reshape(codes.shape)


def _as_nvfp4(name: str, codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[Any]:
    """Make GGUF's blocks, each of which has four scales and then four runs of 16 values."""
    if scales.max() >= 0x7F:
        raise EmberError(f"tensor {name!r} has scales that are negative or NaN")
    moved = in_gguf_order(codes.reshape(-1, 8))
    return np.hstack([scales.reshape(-1, 4), moved.reshape(-1, 32)]).reshape(len(codes), -1)


def _factors(amax: StoredTensor, denominator: StoredTensor, n_experts: int) -> StoredTensor:
    above = _bytes(amax, "F32", (n_experts,)).view("<f4")
    with np.errstate(all="ignore"):
        factors = above / _bytes(denominator, "F32", (1,)).view("<f4")
    if not ((factors >= 0) & np.isfinite(factors)).all():
        raise EmberError(f"tensor {amax.name!r} over its denominator is negative or not finite")
    return StoredTensor(amax.name, "F32", factors.shape, factors.view(np.uint8))


def experts_of(
    stored: Published, shape: tuple[int, ...], rows: NDArray[np.intp], keeps_nvfp4: bool
) -> dict[str, StoredTensor | RowBlocks]:
    """GGUF's tensors, by their suffixes, for these rows of each matrix in a stack of `shape`."""
    weights, scales, amax, denominator = stored
    name, (*outer, width) = weights.name, shape

    def made(
        dtype: str, make: Callable[[int], NDArray[Any]], packed_as: Type | None = None
    ) -> dict[str, StoredTensor | RowBlocks]:
        """An expert's matrix is no view of the checkpoint, so it is made when it is written."""
        experts, sizes = range(shape[0]), (shape[0], len(rows), width)
        return {"weight": RowBlocks(name, sizes, {dtype}, lambda: map(make, experts), packed_as)}

    if not (scales or amax or denominator):
        _bytes(weights, weights.dtype, shape)
        values = weights.array()
        return made(values.dtype.name, lambda i: values[i, rows])
    if scales and not (amax or denominator) and width % 32 == 0:
        codes = _bytes(weights, "F8_E4M3", shape)
        powers = _bytes(scales, "U8", (*outer, width // 32))
        return made("uint16", lambda i: _from_mxfp8(name, codes[i, rows], powers[i, rows]))
    if not (scales and amax and denominator and width % 64 == 0):
        raise EmberError(
            f"tensor {name!r} is neither MXFP8, with a _scale and rows of a multiple of 32, nor "
            "NVFP4, with also an _amax and an _outer_scale_denominator and rows of a multiple of 64"
        )
    codes = _bytes(weights, "U8", (*outer, width // 2))
    steps = _bytes(scales, "F8_E4M3", (*outer, width // 16))
    factors = _factors(amax, denominator, shape[0])

    def blocks(expert: int) -> NDArray[Any]:
        return _as_nvfp4(name, codes[expert, rows], steps[expert, rows])

    if keeps_nvfp4:
        return made("uint8", blocks, Type.NVFP4) | {"scale": factors}
    return made("float32", lambda i: dequantize(blocks(i), Type.NVFP4) * factors.array()[i])
