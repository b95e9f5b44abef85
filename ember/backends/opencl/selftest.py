"""Compares a device's bits with the CPU's, in every kernel that a model will use there."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, get_args

import numpy as np

from ember.errors import EmberError
from ember.formats.tensors import Tensor, TensorType
from ember.levels import choose_level
from ember.plan import ops
from ember.backends.lowering import Request
from ember.plan.ops import Op, Value
from ember.plan.sites import Site
from ember.backends.protocol import Floats, Precision
from ember.runtime.batch import make_span, rows_of
from ember.backends.cpu.kernels import load_kernels
from ember.backends.cpu.backend import NativeBackend
from ember.backends.opencl import tuning
from ember.backends.opencl.backend import DeviceBackend
from ember.backends.opencl.device import Device
from ember.backends.opencl.weights import matrices_of

_SUBNORMAL = 2.0**-126
_NO_MODEL = ops.ModelInfo("none", "self-test", 0, 0, 0, 0, 0)


class _Trial(NamedTuple):
    """Ops whose first is given `x`. The value at each site is compared, and named by it."""

    x: Floats
    ops: list[Op]
    n_on_a_fork: int = 0  # The last rows, which get a pass of their own.


class _Results:
    def __init__(self) -> None:
        self.values: dict[Site, Floats] = {}

    def on_taps(self, values: dict[Site, Floats]) -> None:
        self.values.update((site, each.copy()) for site, each in values.items())

    def on_site(self, site: Site, values: Floats) -> bool:
        raise AssertionError("a trial has only taps")

    def on_op(self, *_: Any) -> None:
        raise AssertionError("a trial is not traced")


def require_same_bits(device: Device, plan: ops.Plan, precision: Precision) -> None:
    """Each part is tried once in a process. That also compiles the kernels."""
    _try_rows_and_attention(device, precision)
    for kind in dict.fromkeys(matrix.type for matrix in matrices_of(plan.ops)):
        _try_matmuls(device, kind, precision)


@cache
def _try_rows_and_attention(device: Device, precision: Precision) -> None:
    for width in (96, 1056):  # A wide row has a larger work group.
        _compare(device, precision, _row_trial(width))
    _compare(device, precision, _attention_trial())


@cache
def _try_matmuls(device: Device, kind: TensorType, precision: Precision) -> None:
    # Each size of pass, large enough for several rounds and work groups of its kernel.
    few, some = tuning.SIZE_LIMITS
    for n_rows, width, height in ((few, 1280, 21), (some // 2 + 1, 512, 37), (70, 256, 133)):
        x, normed = Value(width), Value(width)
        # A norm shares its launch with the activation blocks, and the SiLU works in place.
        tried = [_given(x), ops.Norm((x,), normed, width, 1e-5, False, None, None)]
        tried += _named("a chain of ops", ops.Elementwise((normed,), Value(width), "silu"))
        for size in (5, height, 2):
            bias = np.zeros(size, np.float32)  # The zeros let subnormal sums show.
            bias[::2] = np.linspace(-1, 1, len(bias[::2]))
            product = ops.Linear((x,), Value(size), _random_matrix(kind, size, width), bias)
            tried += _named(f"the {kind.name} matmul of {n_rows} rows by {size}", product)
        _compare(device, precision, _Trial(_awkward(n_rows, width), tried))


def _random_matrix(kind: TensorType, n_rows: int, width: int) -> Tensor:
    rng = np.random.default_rng(kind.id)
    data = rng.integers(0, 256, (n_rows, width // kind.block_values * kind.block_bytes), np.uint8)
    if kind.quantized:  # Only the first two rows may have a scale that is not finite.
        upper_bytes = data[2:, 1::2]
        upper_bytes[upper_bytes & 0x7C == 0x7C] ^= 0x40
    else:  # Random bytes would overflow in nearly every sum.
        values = rng.standard_normal((n_rows, width), np.float32)
        stored = {"F32": values, "F16": values.astype("f2"), "BF16": values.view("u2")[:, 1::2]}
        data = np.ascontiguousarray(stored[kind.name]).view(np.uint8)
    return Tensor("self-test", kind, (n_rows, width), data)


def _awkward(n_rows: int, width: int) -> Floats:
    """Rows of every size from subnormal on. The last has a NaN, and some an infinity or zeros."""
    rng = np.random.default_rng(width)
    sizes = np.resize([1, 1e-39, 1e-20, 30, 1e-29, 1e18, 1e-5], (n_rows, 1))
    x: Floats = (sizes * rng.standard_normal((n_rows, width))).astype(np.float32)
    x[-1, 5], x[7::16, 9], x[0, :4] = np.nan, -np.inf, [0.0, -0.0, 88.5, -87]
    return x


def _given(x: Value) -> Op:
    return ops.Given((), x, ops.INPUT)


def _named(name: str, op: ops.Compute) -> Iterator[Op]:
    yield op
    yield ops.Hook((op.out,), Site(name), (op.out.width,))


def _row_trial(width: int) -> _Trial:
    x, angles, vector = Value(width), Value(16), np.linspace(-2, 3, width, dtype=np.float32)
    tried = [_given(x), ops.Columns((x,), angles, 11)]
    for formula in get_args(ops.Formula):
        inputs = (x, x) if formula in ("add", "multiply") else (x,)
        tried += _named(formula, ops.Elementwise(inputs, Value(width), formula, 0.3))
    tried += _named("RMS norm", ops.Norm((x,), Value(width), 48, 0, False, vector[:48], None))
    tried += _named("LayerNorm", ops.Norm((x,), Value(width), width, 1e-5, True, vector, vector))
    for pairing in get_args(ops.Pairing):
        tried += _named(f"RoPE on {pairing}", ops.Rope((x, angles), Value(width), pairing))
    return _Trial(_awkward(9, width), tried)


def _attention_trial() -> _Trial:
    """Over three pages, and in both a prompt's kernels and those of a decode step."""
    x, cache, window = Value(4 * 64), ops.Cache(1, 64), 140
    keys, values, queries = Value(64), Value(64), Value(128)
    tried = [_given(x), ops.Columns((x,), keys, 0), ops.Columns((x,), values, 64)]
    tried += [ops.Columns((x,), queries, 128), ops.Store((keys, values), cache)]
    pattern = ops.Pattern((queries,), Value(2, "pattern"), cache, window, 0.125)
    tried += _named("attention's pattern", pattern)
    tried += _named("attention's output", ops.Mix((pattern.out,), Value(128), cache, window))
    given = np.random.default_rng(0).standard_normal((153, x.width), np.float32)
    given[:, 64:80] *= np.logspace(-42, 4, 16, dtype=np.float32)  # values, float16's ends too
    given[3, 128:] *= 100
    given[-1, [0, 100]] = np.nan
    return _Trial(given, tried, n_on_a_fork=3)


def _run(backend: NativeBackend, trial: _Trial) -> Iterator[tuple[Site, Floats]]:
    session, cut = backend.session(), len(trial.x) - trial.n_on_a_fork
    request = Request(frozenset(), False, False, taps=frozenset(backend.plan.sites))
    for sequence, (start, end) in enumerate([(0, cut), (cut, len(trial.x))]):
        if start < end:
            rows = rows_of([make_span(sequence, start, [0] * (end - start), "none")])
            results = _Results()
            session.forward(replace(rows, given={ops.INPUT: trial.x[start:end]}), request, results)
            session.fork(0, 1)
            yield from results.values.items()


def _compare(device: Device, precision: Precision, trial: _Trial) -> None:
    plan = ops.Plan(_NO_MODEL, tuple(trial.ops), Value(1))
    marked = replace(plan, ops=tuple(replace(op, on_device=True) for op in plan.ops))
    settings = load_kernels(choose_level()), 1, None, precision
    on_cpu, on_device = NativeBackend(plan, *settings), DeviceBackend(marked, device, *settings)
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
