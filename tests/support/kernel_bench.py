"""Runs hand-written plans, so that a test can feed any array to a single op."""

import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from helpers import LEVELS, assert_same_bits

from ember.backends.cpu import kernels as cpu
from ember.backends.cpu import memory
from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.numa import Placement
from ember.backends.cpu.program import CpuSettings
from ember.backends.schedule import OUTPUT, Request
from ember.formats.tensors import TENSOR_TYPES, Tensor
from ember.levels import compiled
from ember.plan.ops.embed import Embed
from ember.plan.ops.rope import Angles
from ember.plan.plan import Plan
from ember.plan.values import Rows, flat

DEVICE = None  # An OpenCL device that must agree too: see conftest.py.
# Threads, packed weights, Intel's tiles, and Zen 5's.
LAYOUTS = (1, False, True, True), (3, True, False, False)


def against_a_guard_page(array):
    """A copy whose last byte is the last readable one, so that reading past it crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), 1, 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def tensor(data, kind=0):
    """`data` is float32 values, or the bytes of type `kind`."""
    data, kind = against_a_guard_page(data).view(np.uint8), TENSOR_TYPES[kind]
    width = data.shape[1] // kind.block_bytes * kind.block_values
    return Tensor("test", kind, (len(data), width), data)


def feed(values):
    """An op whose result for token i is values[i]."""
    table = values if isinstance(values, Tensor) else tensor(np.asarray(values, np.float32))
    return Embed((), flat(table.shape[1]), table, "token")


def guarded_bytes(size):
    """With values that show if they are read before they are written."""
    return against_a_guard_page(np.full(size, 0xFF, np.uint8))


def on_device(plan, precision):
    """Every op that has a kernel there."""
    from ember.backends.opencl.backend import DeviceBackend
    from ember.backends.opencl.device import open_device

    placed = (
        replace(op, on_device=not (op.cpu_only or isinstance(op, Embed | Angles)))
        for op in plan.ops
    )
    plan, kernels = replace(plan, ops=tuple(placed)), cpu.load_kernels(LEVELS[0])
    return DeviceBackend(plan, open_device(DEVICE), CpuSettings(kernels, 1, precision=precision))


def output_of(backend, rows):
    """Every site of the plan is tapped, so that the ops on either side of it do not fuse."""
    request = Request(taps=frozenset(backend.plan.sites))
    current = backend.session().begin(backend.plan, request, rows)
    current.run(0, len(current.schedule.waves))
    return current.read((current.schedule.output,))[OUTPUT].copy()


@contextmanager
def tiles_of(level, intel, zen5):
    """The matmul chooses its tiles by the CPU, and any CPU of a level can run every choice."""
    q8, floats = compiled("q8", level), compiled("floats", level)
    before = q8.choose_tiles(intel, zen5)
    floats.choose_tiles(intel)
    try:
        yield
    finally:
        q8.choose_tiles(*before)
        floats.choose_tiles(before[0])


@mock.patch.object(memory, "aligned_bytes", guarded_bytes)
@mock.patch.object(memory, "side_by_side", lambda sizes: list(map(guarded_bytes, sizes)))
@mock.patch.object(memory.PageLayout, "new", lambda self, **_: guarded_bytes(self.n_bytes))
def run(plan_ops, tokens, positions=None, precision="high", kept=None):
    """The last op's result, after checking that every level, thread count and layout agrees."""
    tokens = np.array(tokens, np.int32)
    positions = tokens if positions is None else np.array(positions, np.int32)
    rows = Rows(tokens, positions, np.zeros_like(tokens), np.ones(len(tokens), bool), kept=kept)
    plan = Plan(None, tuple(plan_ops), plan_ops[-1].out)
    outputs = []
    for level in LEVELS:
        for threads, packed, intel, zen5 in LAYOUTS:
            settings = CpuSettings(cpu.load_kernels(level), threads, Placement(), precision, packed)
            with tiles_of(level, intel, zen5):
                outputs.append(output_of(NativeBackend(plan, settings), rows))
    if DEVICE is not None and all(getattr(op, "causal", True) for op in plan_ops):
        outputs.append(output_of(on_device(plan, precision), rows))
    first, *others = outputs
    for other in others:  # A NaN's sign and payload are not promised.
        assert_same_bits(*(np.where(np.isnan(x), np.float32("nan"), x) for x in (other, first)))
    return first
