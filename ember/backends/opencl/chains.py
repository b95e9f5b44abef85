"""Writes a stage of ops that keep to their own row as launches of kernels/rows.cl."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ember.plan import ops
from ember.backends.lowering import Quantize, Stage
from ember.backends.opencl.device import Device, Kernel
from ember.backends.opencl.launches import Late, Launch, Number, float_bits, pieces
from ember.backends.opencl.shape import PassShape
from ember.backends.opencl.weights import DeviceWeights

_OPS = (
    *("add", "multiply", "scale", "silu", "gelu", "exact_gelu", "softcap", "columns"),
    *("rms_norm", "layer_norm", "rope_adjacent", "rope_halves", "quantize", "store"),
)
_MAX_LINKS = 8  # The struct must fit the 1,024 bytes of arguments that every driver allows.
_MAX_GROUPS = 64  # of a norm, in one chunk
_CHUNK = 512  # columns, if nothing needs more: few enough that one row keeps many cores busy
_ITEMS, _WIDE_ITEMS = 256, 1024


class _Link(NamedTuple):
    """One op, less its buffers. The fields are those of the kernel's Link."""

    op: str
    width: int
    whole: int = 1  # columns that a chunk must not cut
    unit: int = 0
    number: int = 0


def _link(op: ops.Op) -> _Link:
    width = op.inputs[0].width
    match op:
        case Quantize():
            return _Link("quantize", width, 32)
        case ops.Norm():
            name = "layer_norm" if op.centered else "rms_norm"
            return _Link(name, width, op.group, op.group, float_bits(op.eps))
        case ops.Rope():
            return _Link(f"rope_{op.pairing}", width, op.inputs[1].width, op.inputs[1].width)
        case ops.Elementwise():
            return _Link(op.formula, width, number=float_bits(op.constant))
        case ops.Columns():
            return _Link("columns", op.out.width, width, width, op.start)
        case ops.Store():
            return _Link("store", width, unit=op.cache.head_dim)
    raise AssertionError(f"no device kernel for {op}")


def _chunk(links: list[_Link]) -> int | None:
    """The columns of a work group, or None if these links cannot share a launch."""
    widest = max(link.width for link in links)
    whole = math.lcm(*(link.whole for link in links))
    if whole >= widest:
        whole = widest
    norms = [link for link in links if link.op.endswith("norm")]
    limits = [_MAX_GROUPS * n.unit for n in norms if n.width > _MAX_GROUPS * n.unit]
    stores = sum(link.op == "store" for link in links)
    if len(links) > _MAX_LINKS or stores > 1 or whole > min(limits, default=whole):
        return None
    return whole * max(1, min([_CHUNK, *limits]) // whole)


def _sharing(stage: Stage) -> Iterator[Stage]:
    together: Stage = []
    for step in stage:
        links = [_link(op) for op, _ in (*together, step)]
        if together and (step.rows != together[0].rows or _chunk(links) is None):
            yield together
            together = []
        together.append(step)
    yield together


def chain_kernel(device: Device, fast: bool, wide: bool) -> Kernel:
    # A CPU runs a group's items one after another, so more of them only cost.
    items = 32 if device.is_cpu else min(_WIDE_ITEMS if wide else _ITEMS, device.max_items)
    macros = {name.upper(): number for number, name in enumerate(_OPS)}
    macros.update(ITEMS=items, FAST=fast, MAX_LINKS=_MAX_LINKS, MAX_GROUPS=_MAX_GROUPS)
    return device.kernel("run_chain", items, ["rows"], **macros)


def chain_launches(
    stage: Stage,
    device: Device,
    weights: DeviceWeights,
    offset_of: Callable[[ops.Value], Late],
    fast: bool,
) -> Iterator[Launch]:
    values, table = (Late(PassShape.handle, (name,)) for name in ("values", "table"))
    for steps in _sharing(stage):
        links = [_link(op) for op, _ in steps]
        chunk, cache = _chunk(links), table  # Any buffer will do for a cache that is not written.
        assert chunk is not None
        numbers: list[Number] = [len(links), chunk]
        for (op, _), link in zip(steps, links, strict=True):
            out = offset_of(op.out) if isinstance(op, ops.Compute) else 0
            vectors = (op.weight, op.bias) if isinstance(op, ops.Norm) else (None, None)
            numbers += [_OPS.index(link.op), out, offset_of(op.inputs[0]), offset_of(op.inputs[-1])]
            numbers += [link.width, link.unit, *map(weights.place_of, vectors), link.number]
            if isinstance(op, ops.Store):
                cache = Late(PassShape.handle, (op.cache,))
        numbers += [0] * (9 * (_MAX_LINKS - len(links)))
        n_chunks = pieces(max(link.width for link in links), chunk)
        yield Launch(
            chain_kernel(device, fast, wide=chunk > 4 * _ITEMS),
            (Late(PassShape.count, (steps[0].rows,)), n_chunks, 1),
            [values, weights.vectors.handle, table, cache],
            numbers,
        )
