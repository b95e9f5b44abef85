"""Compares a device's bits with the CPU's, in every kernel that a model will use there."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple, get_args

import numpy as np

from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.kernels import load_kernels
from ember.backends.cpu.program import CpuSettings
from ember.backends.opencl import tuning
from ember.backends.opencl.backend import DeviceBackend
from ember.backends.opencl.device import Device
from ember.backends.opencl.weights import device_piles, device_steps
from ember.backends.protocol import Precision
from ember.backends.schedule import Request
from ember.errors import EmberError
from ember.formats.tensors import Tensor, TensorType
from ember.levels import choose_level
from ember.plan.ops.attention import Mix, Scores, Softmax, Store
from ember.plan.ops.attention_positions import Distances
from ember.plan.ops.bounds import capped_silu
from ember.plan.ops.clipped_swiglu import CLIPPED_GATE, CLIPPED_UP
from ember.plan.ops.columns import Columns
from ember.plan.ops.elementwise import FORMULAS, SIGMOID, SILU, Elementwise
from ember.plan.ops.expert_steps import Combine, PairMatmul, Pairs, Stack
from ember.plan.ops.gain import Gain
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.rope import Pairing, Rope
from ember.plan.ops.routing import Choose, ChooseBySigmoid
from ember.plan.ops.site import AtSite, Given
from ember.plan.plan import ModelInfo, Plan
from ember.plan.sites import INPUT, Site
from ember.plan.values import KEYS, Axis, Cache, Floats, Rows, Value, contents_of, flat, like

_SUBNORMAL = 2.0**-126
_NO_MODEL = ModelInfo("none", "self-test", 0, 0, 0, 0, 0)
_FEW, _SOME = tuning.SIZE_LIMITS
#: Rows, width and height for each size of pass: enough for several rounds and work groups.
_MATMUL_SHAPES = (_FEW, 1280, 21), (_SOME // 2 + 1, 512, 37), (70, 256, 133)


class _Trial(NamedTuple):
    """Ops whose first is given `x`. The value at each site is compared, and named by it."""

    x: Floats
    ops: list[Op]
    n_on_a_fork: int = 0  # The last rows, which get a pass of their own.


def require_same_bits(device: Device, plan: Plan, precision: Precision) -> None:
    """Raise unless the device gives the CPU's bits in each kernel that the plan needs.

    Each kernel is tried once in a process, which also compiles it.
    """
    _try_rows_and_attention(device, precision)
    for kind in dict.fromkeys(matrix.type for matrix in device_piles(plan)):
        _try_matmuls(device, kind, precision)
    stacks = (op.stack for op in device_steps(plan) if isinstance(op, PairMatmul))
    for kind in dict.fromkeys(stack.rows.type for stack in stacks):
        _try_routing(device, precision)
        _try_experts(device, kind, precision)


@cache
def _try_rows_and_attention(device: Device, precision: Precision) -> None:
    for width in (96, 1056):  # A wide row has a larger work group.
        _compare(device, precision, _row_trial(width))
    _compare(device, precision, _attention_trial())


@cache
def _try_matmuls(device: Device, kind: TensorType, precision: Precision) -> None:
    for size in range(len(_MATMUL_SHAPES)):
        _compare(device, precision, _matmul_trial(kind, size))


def _matmul_trial(kind: TensorType, size: int) -> _Trial:
    n_rows, width, most = _MATMUL_SHAPES[size]
    x, normed = flat(width), flat(width)
    # A norm shares its launch with the activation blocks, and the SiLU works in place.
    tried = [_given(x), Norm((x,), normed, width, 1e-5, False, None, None)]
    tried += _named("a chain of ops", Elementwise((normed,), flat(width), SILU))
    for height in (5, most, 2):
        bias = np.zeros(height, np.float32)  # The zeros let subnormal sums show.
        bias[::2] = np.linspace(-1, 1, len(bias[::2]))
        product = Linear((x,), flat(height), _random_matrix(kind, height, width), bias)
        tried += _named(f"the {kind.name} matmul of {n_rows} rows by {height}", product)
    return _Trial(_awkward(n_rows, width), tried)


@cache
def _try_routing(device: Device, precision: Precision) -> None:
    """Try more experts than a work group has items, and rows that use from none to many."""
    x, logits = flat(260), _awkward(9, 260)
    logits[2], logits[3], logits[4, 1:] = 0, logits[3].round(-1), -np.inf  # These rows have ties.
    tried = [_given(x)]
    for normalized in (False, True):
        tried += _named("the choice of experts", Choose((x,), like(x), 5, normalized))
    bias = np.linspace(-1, 1, x.width, dtype=np.float32).round(1)
    tried += _named("the choice by sigmoids", ChooseBySigmoid((x,), like(x), 5, True, bias, 1e-6))
    _compare(device, precision, _Trial(logits, tried))
    pairs, weights = Pairs(x, slots=20), np.where(abs(_awkward(9, 260)) > 2, logits, 0)
    weights[[3, 5], 8:-8] = 0
    combine = Combine((pairs.gathered(x), pairs.table), like(x))
    tried = [_given(x), *pairs.ops, *_named("the sum over experts", combine)]
    _compare(device, precision, _Trial(weights, tried))


@cache
def _try_experts(device: Device, kind: TensorType, precision: Precision) -> None:
    """Try each size of batch. Expert 0 has no row, 1 has all, and 2 has every third."""
    width, height, n_experts = max(32, kind.block_values), 19, 3
    bias = np.linspace(-1, 1, n_experts * height, dtype=np.float32).reshape(n_experts, height)
    matrices = _random_matrix(kind, height + 1, width, n_experts)
    stack = Stack("self-test", matrices, height, height + 1, bias)
    for n_rows in (3, 20, 67):
        given, x, weights = flat(width + n_experts), flat(width), flat(n_experts)
        tried = [_given(given), Columns((given,), x, 0), Columns((given,), weights, width)]
        pairs, rows = Pairs(weights, slots=2), _awkward(n_rows, given.width)
        rows[:, -3], rows[:, -2], rows[np.arange(n_rows) % 3 > 0, -1] = -0.0, 0.7, 0
        combine = Combine((pairs.times(x, stack), pairs.table), flat(height))
        tried += [*pairs.ops, *_named(f"the {kind.name} experts of {n_rows} rows", combine)]
        _compare(device, precision, _Trial(rows, tried))


def _random_matrix(kind: TensorType, height: int, width: int, count: int = 1) -> Tensor:
    rng, n_rows = np.random.default_rng(kind.id), count * height
    data = rng.integers(0, 256, (n_rows, width // kind.block_values * kind.block_bytes), np.uint8)
    if kind.quantized:  # Only the first two rows may have a scale that is not finite.
        upper_bytes = data[2:, 1::2]
        upper_bytes[upper_bytes & 0x7C == 0x7C] ^= 0x40
    else:  # Random bytes would overflow in nearly every sum.
        values = rng.standard_normal((n_rows, width), np.float32)
        stored = {"F32": values, "F16": values.astype("f2"), "BF16": values.view("u2")[:, 1::2]}
        data = np.ascontiguousarray(stored[kind.name]).view(np.uint8)
    scaled_by = (rng.random(count, np.float32), height) if kind.name == "NVFP4" else None
    return Tensor("self-test", kind, (n_rows, width), data, scaled_by=scaled_by)


def _awkward(n_rows: int, width: int) -> Floats:
    """Rows of every size from subnormal on. The last has a NaN, and some an infinity or zeros."""
    rng = np.random.default_rng(width)
    sizes = np.resize([1, 1e-39, 1e-20, 30, 1e-29, 1e18, 1e-5], (n_rows, 1))
    x: Floats = (sizes * rng.standard_normal((n_rows, width))).astype(np.float32)
    x[-1, 5], x[7::16, 9], x[0, :4] = np.nan, -np.inf, [0.0, -0.0, 88.5, -87]
    return x


def _given(x: Value) -> Op:
    return Given((), x, INPUT)


def _named(name: str, op: Op) -> Iterator[Op]:
    yield op
    yield AtSite((op.out,), like(op.out), Site(name))


def _row_trial(width: int) -> _Trial:
    x, angles, vector = flat(width), flat(16), np.linspace(-2, 3, width, dtype=np.float32)
    tried = [_given(x), Columns((x,), angles, 11)]
    for formula in (*FORMULAS.values(), SIGMOID, CLIPPED_GATE, CLIPPED_UP, capped_silu(4)):
        inputs = (x,) * formula.n_inputs
        tried += _named(formula.name, Elementwise(inputs, flat(width), formula, 0.3))
    tried += _named("gain", Gain((x,), flat(width), vector))
    tried += _named("RMS norm", Norm((x,), flat(width), 48, 0, False, vector[:48], None))
    tried += _named("LayerNorm", Norm((x,), flat(width), width, 1e-5, True, vector, vector))
    for pairing in get_args(Pairing):
        tried += _named(f"RoPE on {pairing}", Rope((x, angles), flat(width), pairing, 16))
        tried += _named(f"partial RoPE on {pairing}", Rope((x, angles), flat(width), pairing, 24))
    return _Trial(_awkward(9, width), tried)


def _attention_trial() -> _Trial:
    """Attention over three pages, in both a prompt's kernels and those of a decode step."""
    x, cache, window = flat(4 * 64), Cache(1, 64), 140
    keys, values, queries, stored = flat(64), flat(64), flat(128), contents_of(cache)
    tried = [_given(x), Columns((x,), keys, 0), Columns((x,), values, 64)]
    tried += [Columns((x,), queries, 128), Store((keys, values, contents_of(cache)), stored)]
    scores = Scores((queries, stored), Value((Axis("head", 2), KEYS)), window, 0.125)
    pattern = Softmax((scores.out, stored), like(scores.out), window)
    tried += _named("attention's scores", scores)
    tried += _named("attention's pattern", pattern)
    tried += _named("attention's output", Mix((pattern.out, stored), flat(128), window))
    sinks = np.array([-1.5, 30], np.float32)
    tried += _named("a pattern with sinks", pattern.but(out=like(pattern.out), sinks=sinks))
    tried += _named("capped scores", scores.but(out=like(scores.out), cap=2.5))
    terms, table = flat(2 * 4), np.linspace(-2, 3, 90, dtype=np.float32).reshape(30, 3)
    tried.append(Columns((x,), terms, 20))
    for name, op in (("relative scores", scores), ("a pattern with each row's sinks", pattern)):
        inputs = op.inputs[0], terms, stored
        tried += _named(
            name, op.but(inputs=inputs, out=like(op.out), distances=Distances.of(table))
        )
    # Without sites between them, scores, softmax and mix fuse.
    fused = scores.but(out=like(scores.out))
    tried += [fused, Softmax((fused.out, stored), weights := like(fused.out), window)]
    tried += _named("fused attention", Mix((weights, stored), flat(128), window))
    given = np.random.default_rng(0).standard_normal((153, x.width), np.float32)
    given[:, 64:80] *= np.logspace(-42, 4, 16, dtype=np.float32)  # values, float16's ends too
    given[3, 128:] *= 100
    given[-1, [0, 100]] = np.nan
    return _Trial(given, tried, n_on_a_fork=3)


def _run(backend: NativeBackend, trial: _Trial) -> Iterator[tuple[Site, Floats]]:
    session, cut = backend.session(), len(trial.x) - trial.n_on_a_fork
    request = Request(output=False, taps=frozenset(backend.plan.sites))
    for sequence, (start, end) in enumerate([(0, cut), (cut, len(trial.x))]):
        if start < end:
            positions = np.arange(start, end, dtype=np.int32)
            zeros = np.zeros_like(positions)
            rows = Rows(zeros, positions, zeros + sequence, zeros.astype(bool))
            current = session.begin(backend.plan, request, rows)
            [given], [segment] = current.schedule.given, current.schedule.segments
            current.write(given, trial.x[start:end])
            current.run(0, len(segment.waves))
            found = {site: values.copy() for site, values in current.read(segment.taps).items()}
            session.fork(0, 1)
            yield from found.items()


def _compare(device: Device, precision: Precision, trial: _Trial) -> None:
    plan = Plan(_NO_MODEL, tuple(trial.ops), flat(1))
    marked = replace(plan, ops=tuple(op.but(on_device=True) for op in plan.ops))
    settings = CpuSettings(load_kernels(choose_level()), 1, precision=precision)
    on_cpu, on_device = NativeBackend(plan, settings), DeviceBackend(marked, device, settings)
    for (site, expected), (_, found) in zip(
        _run(on_cpu, trial), _run(on_device, trial), strict=True
    ):
        if difference := _difference(expected, found):
            raise EmberError(
                f"{device.name} does not give the CPU's bits, so ember will not use it: "
                f"in {site}, {difference}"
            )


def _difference(expected: Floats, found: Floats) -> str | None:
    differs = expected.view(np.uint32) != found.view(np.uint32)
    differs &= ~(np.isnan(expected) & np.isnan(found))  # A NaN's sign and payload are not promised.
    if not differs.any():
        return None
    right, wrong = expected[differs][0], found[differs][0]
    kind = " (a subnormal number)" if 0 < abs(float(right)) < _SUBNORMAL else ""
    count = f"{np.count_nonzero(differs)} of {differs.size} values differ"
    return f"{count}, the first being {wrong!s} where the CPU has {right!s}{kind}"
