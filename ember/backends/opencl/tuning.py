"""Which kernel serves how many rows, and in what work groups. No choice here changes a bit."""

from typing import NamedTuple

from ember.backends.opencl.device import PAGE, TILE, Device, DeviceKernel
from ember.backends.opencl.weights import PACKINGS
from ember.formats.tensors import TensorType


class Matmul(NamedTuple):
    kernel: DeviceKernel
    rows: int  # of the matrix, for a work group
    tokens: int


class AttentionKernels(NamedTuple):
    scores: DeviceKernel
    scale_scores: DeviceKernel
    softmax: DeviceKernel
    mix: DeviceKernel
    score_queries: int  # for a work group
    mix_queries: int


#: Passes come in three sizes, each with its own matmul kernels. These are the most rows of the
#: first two.
SIZE_LIMITS = (3, 32)
STREAM = {"ITEMS": 128, "ITEM_ROWS": 4}
PANELS = (
    {"ROW_TEAMS": 2, "TOKEN_TEAMS": 2, "ROW_PATCHES": 1, "TOKEN_PATCHES": 1, "DEPTH": 8},
    {"ROW_TEAMS": 4, "TOKEN_TEAMS": 2, "ROW_PATCHES": 2, "TOKEN_PATCHES": 4, "DEPTH": 2},
)
FLOATS = (
    {"ITEMS": 128, "ROWS": 16, "TOKENS": 2, "ITEM_ROWS": 1, "ITEM_TOKENS": 1, "DEPTH": 64},
    {"ITEMS": 128, "ROWS": 16, "TOKENS": 16, "ITEM_ROWS": 1, "ITEM_TOKENS": 2, "DEPTH": 16},
    {"ITEMS": 256, "ROWS": 128, "TOKENS": 64, "ITEM_ROWS": 4, "ITEM_TOKENS": 8, "DEPTH": 4},
)
#: A pass whose sequences have no more rows than this uses the first of ATTENTION.
SHORT_RUN = 8
ATTENTION = (
    {"ITEM_QUERIES": 1, "KEY_BATCH": 16, "SOFTMAX_ITEMS": 256, "MIX_LANES": 8, "KEYS": 128},
    {"ITEM_QUERIES": 8, "KEY_BATCH": 2, "SOFTMAX_ITEMS": 64, "MIX_LANES": 4, "KEYS": 64},
)
_SCORE_LANES = 4
_SORT_ITEMS = 256


def size_of(n_rows: int) -> int:
    return sum(n_rows > limit for limit in SIZE_LIMITS)


def matmul_for(device: Device, kind: TensorType, fast: bool, size: int) -> Matmul:
    packing = PACKINGS[kind.name]
    if not kind.quantized:
        macros = FLOATS[size] | {"BITS": packing.bits, "BFLOAT": kind.name == "BF16"}
        sources = ["pairs", "matrices", "floats"]
        kernel = device.kernel("floats", macros["ITEMS"], sources, **macros)
        return Matmul(kernel, macros["ROWS"], macros["TOKENS"])
    macros, sources = packing.macros() | {"FAST": fast}, ["pairs", "matrices", "blocks"]
    if size == 0:
        kernel = device.kernel("stream", STREAM["ITEMS"], [*sources, "stream"], **macros, **STREAM)
        return Matmul(kernel, TILE, 1)
    panel = PANELS[size - 1]
    items = 32 * panel["ROW_TEAMS"] * panel["TOKEN_TEAMS"]
    kernel = device.kernel("panel", items, [*sources, "panel"], ITEMS=items, **macros, **panel)
    rows = 16 * panel["ROW_TEAMS"] * panel["ROW_PATCHES"]
    return Matmul(kernel, rows, 8 * panel["TOKEN_TEAMS"] * panel["TOKEN_PATCHES"])


def sorter_for(device: Device) -> DeviceKernel:
    return device.kernel("sort_pairs", _SORT_ITEMS, ["pairs", "sort"], ITEMS=_SORT_ITEMS)


def attention_for(device: Device, fast: bool, long_runs: bool) -> AttentionKernels:
    macros = ATTENTION[long_runs] | {"SCORE_LANES": _SCORE_LANES, "FAST": fast}
    return AttentionKernels(
        device.kernel("scores", PAGE * _SCORE_LANES, ["attention"], **macros),
        device.kernel("scale_scores", macros["SOFTMAX_ITEMS"], ["attention"], **macros),
        device.kernel("softmax", macros["SOFTMAX_ITEMS"], ["attention"], **macros),
        device.kernel("mix_values", 32 * macros["MIX_LANES"], ["attention"], **macros),
        _SCORE_LANES * macros["ITEM_QUERIES"],
        macros["MIX_LANES"] * macros["ITEM_QUERIES"],
    )
