"""Writes a wave of row-wise ops as launches of kernels/rows.cl.

One launch runs a chain of ops, its links. Each work group takes one chunk of one row's columns
through the whole chain.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ember.backends.cpu.memory import pieces
from ember.backends.opencl.device import Device, DeviceKernel
from ember.backends.opencl.launches import Late, Launch, Number, float_bits
from ember.backends.opencl.shape import PassShape
from ember.backends.opencl.weights import DeviceWeights
from ember.backends.schedule import Wave
from ember.errors import EmberError
from ember.plan.ops.op import Op
from ember.plan.values import Value

_OPS = (
    *("add", "multiply", "scale", "silu", "gelu", "exact_gelu", "softcap", "columns"),
    *("rms_norm", "layer_norm", "rope_adjacent", "rope_halves", "quantize", "store"),
    *("gain", "sigmoid", "clipped_gate", "clipped_up", "capped_silu"),
    *("choose", "gather", "gather_blocks", "combine"),
)
_MAX_LINKS = 8  # The struct must fit the 1,024 bytes of arguments that every driver allows.
_MAX_GROUPS = 64  # The most groups of a norm, such as heads, in one chunk.
_CHUNK = 512  # The usual columns in a chunk: few enough that one row keeps many cores busy.
_ITEMS, _WIDE_ITEMS = 256, 1024


class _Link(NamedTuple):
    """One op, less its buffers. The fields are those of the kernel's Link."""

    op: str
    width: int
    whole: int = 1  # columns that a chunk must not cut
    unit: int = 0
    number: int = 0


def _link(op: Op) -> _Link:
    kernel = op.kernel()
    if kernel.name not in _OPS:
        raise EmberError(f"this model needs the op {kernel.name!r}, which has no GPU kernel")
    width = (op.inputs[0] if op.out.state else op.out).width
    if kernel.name == "gather_blocks" and kernel.offset:  # The input's rows are pairs already.
        return _Link("quantize", width)
    if kernel.name == "choose":
        count = kernel.group if kernel.offset else -kernel.group
        return _Link("choose", width, width, count, float_bits(kernel.constant))
    whole = 1 if op.out.state else kernel.group or 1
    number = kernel.offset or float_bits(kernel.constant)
    return _Link(kernel.name, width, whole, kernel.group, number)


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


def _sharing(wave: Wave) -> Iterator[Wave]:
    """Cut a wave into runs of tasks that can share one launch."""
    together: Wave = []
    for task in wave:
        links = [_link(op) for op, _ in (*together, task)]
        if together and (task.extent != together[0].extent or _chunk(links) is None):
            yield together
            together = []
        together.append(task)
    yield together


def chain_kernel(device: Device, fast: bool, wide: bool) -> DeviceKernel:
    # A CPU runs a group's items one after another, so more of them only cost.
    items = 32 if device.is_cpu else min(_WIDE_ITEMS if wide else _ITEMS, device.max_items)
    macros = {name.upper(): number for number, name in enumerate(_OPS)}
    macros.update(ITEMS=items, FAST=fast, MAX_LINKS=_MAX_LINKS, MAX_GROUPS=_MAX_GROUPS)
    sources = ["slopes.h", "clipped_swiglu.h", "pairs", "routing", "rows"]
    return device.kernel("run_chain", items, sources, **macros)


def chain_launches(
    wave: Wave,
    device: Device,
    weights: DeviceWeights,
    offset_of: Callable[[Value], Late],
    fast: bool,
) -> Iterator[Launch]:
    values, table = (Late(PassShape.handle, (name,)) for name in ("values", "table"))
    for tasks in _sharing(wave):
        links = [_link(op) for op, _ in tasks]
        chunk, cache = _chunk(links), table  # Any buffer will do for a cache that is not written.
        assert chunk is not None
        numbers: list[Number] = [len(links), chunk]
        for (op, _), link in zip(tasks, links, strict=True):
            out, kernel = 0 if op.out.state else offset_of(op.out), op.kernel()
            x, y, vectors = op.operands[0], op.operands[-1], (kernel.weight, kernel.bias)
            numbers += [_OPS.index(link.op), out, offset_of(x), offset_of(y)]
            numbers += [link.width, link.unit, *map(weights.place_of, vectors), link.number]
            if kernel.cache is not None:
                cache = Late(PassShape.handle, (kernel.cache,))
        numbers += [0] * (9 * (_MAX_LINKS - len(links)))
        n_chunks = pieces(max(link.width for link in links), chunk)
        yield Launch(
            chain_kernel(device, fast, wide=chunk > 4 * _ITEMS),
            (Late(PassShape.rows, (tasks[0].extent, tasks[0].op.out.slots)), n_chunks, 1),
            [values, weights.vectors.handle, table, cache],
            numbers,
        )
