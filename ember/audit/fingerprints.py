"""Short summaries of an array of float32 values."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def fingerprint(values: NDArray[np.float32]) -> int:
    """ember 0.1's fingerprint. It reads only every 64th value, so `sha256` is the real proof."""
    state = 0x9E3779B97F4A7C15
    for i, bits in enumerate(values.reshape(-1)[::64].view(np.uint32).tolist()):
        # The index 64 i, rotated left by 17 bits. No array is long enough to wrap around.
        state = ((state * 6364136223846793005 + bits) & _MASK) ^ (i << 23)
    return state


def sha256(values: NDArray[np.float32]) -> str:
    """Of every byte, little-endian and row-major."""
    return hashlib.sha256(np.ascontiguousarray(values, "<f4").data).hexdigest()


def l2_norm(values: NDArray[np.float32]) -> float:
    """Summed in float64."""
    return math.sqrt(np.square(values, dtype=np.float64).sum())


def abs_max(values: NDArray[np.float32]) -> float:
    """Passes over NaN."""
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0.0))


def summary(values: NDArray[np.float32]) -> dict[str, float]:
    """The three figures that ember 0.1 gave for an array, by its names."""
    return {
        "l2_norm": l2_norm(values),
        "abs_max": abs_max(values),
        "fingerprint": fingerprint(values),
    }
