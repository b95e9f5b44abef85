"""Decides how many layers go to a device, and puts them there."""

from typing import Literal

import numpy as np

from ember.backends.cpu.memory import pieces
from ember.backends.cpu.program import CpuSettings
from ember.backends.opencl.backend import DeviceBackend
from ember.backends.opencl.device import PAGE, Device
from ember.backends.opencl.driver import DeviceMemoryError
from ember.backends.opencl.pages import page_bytes
from ember.backends.opencl.selftest import require_same_bits
from ember.backends.opencl.weights import device_piles
from ember.backends.protocol import PASS_ROWS, Precision
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.transforms.placement import caches_on, offloaded

AUTO_POSITIONS = 4096  # "auto" leaves room for a cache of this many positions.
_USABLE = 0.9  # The share of free memory that "auto" takes. The driver and display need some too.


def _mixture_bytes(op: Op) -> int:
    """The bytes for each row of the values between an op's steps. Layers share these buffers."""
    return sum(4 * step.out.width * max(1, step.out.slots) for step in op.steps())


def needed_bytes(plan: Plan, precision: Precision) -> int:
    """A placed plan's weights, a cache, and the values of a pass with logits for each row."""
    piles, dtype = device_piles(plan).values(), np.dtype("f2" if precision == "fast" else "f4")
    n_positions = min(AUTO_POSITIONS, plan.info.context_length)
    page = sum(page_bytes(cache, dtype) for cache in caches_on(plan, device=True))
    widest = max(pile.first.shape[1] for pile in piles)
    row = 4 * (plan.info.vocab_size + 8 * widest + plan.info.n_heads * n_positions)
    row += max((_mixture_bytes(op) for op in plan.ops if op.on_device), default=0)
    in_use = pieces(n_positions, PAGE) * page + PASS_ROWS * row
    uploading = max(pile.first.data.size for pile in piles)
    return sum(pile.n_bytes for pile in piles) + max(in_use, uploading)


def offload(
    plan: Plan, n_layers: int | Literal["auto"], device: Device, settings: CpuSettings
) -> DeviceBackend:
    """`n_layers` is at least 1. More than the model has, or -1, means all."""
    most, precision = plan.info.n_layers, settings.precision
    if n_layers != "auto":
        placed = offloaded(plan, most if n_layers == -1 else min(n_layers, most))
        return DeviceBackend(placed, device, settings, require_same_bits)

    room = int(_USABLE * device.spare_bytes())
    for count in range(most, 0, -1):
        placed = offloaded(plan, count)
        if (needed := needed_bytes(placed, precision)) <= room and device.has_room(needed):
            return DeviceBackend(placed, device, settings, require_same_bits)
    raise DeviceMemoryError(
        f'n_gpu_layers="auto" found no room on {device.name}: one layer and the output head need '
        f"{needed / 1e6:,.0f} MB there"
    )
