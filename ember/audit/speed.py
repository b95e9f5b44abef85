"""Times a model on this CPU: against what the CPU can do at best, and on fewer threads."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import repeat
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from ember._copies import address
from ember.api.access import parts_of
from ember.api.context import Context
from ember.api.model import Model
from ember.backends.cpu.backend import NativeBackend
from ember.backends.lowering import lower
from ember.backends.schedule import Extent, Request
from ember.errors import EmberError
from ember.experiments import Scale
from ember.formats.tensors import Tensor
from ember.plan.ops.expert_steps import PairMatmul
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op
from ember.research import kl_divergence, sweep

_ROUNDS = 5  # A round times a job and then its limit, so that both meet the same load.
_DECODE_STEPS = 8
_PREFILL_TOKENS = (16, 128)
_SCALING_ROUNDS, _SWEPT_LAYERS, _SWEPT_POSITIONS = 3, 4, 8
_LIMIT_SECONDS = 0.1  # A limit is measured for at least this long.
_LIMIT_TRIES = 3  # The best try counts, since a single one can be slow by half.
_READ_BYTES = 8 << 20  # The most that one call reads.

_Item = TypeVar("_Item")


class Speed(NamedTuple):
    """`limit` is the CPU's, in `unit`s a second, and `share` the part of it that the job used."""

    job: str
    tokens_a_second: float
    share: float
    limit_name: str
    limit: float
    unit: str


def _matrices(op: Op) -> list[Tensor]:
    """The matrices that a token meets. In a mixture, the first experts stand for its own."""
    if isinstance(op, PairMatmul):
        return [op.stack.matrix(expert) for expert in range(op.out.slots)]
    return [op.weight] if isinstance(op, Linear) else []


def _on_the_cpu(model: Model) -> NativeBackend:
    backend = parts_of(model).backend
    if not isinstance(backend, NativeBackend) or "device" in backend.describe():
        raise EmberError("speed can be checked only on the native CPU backend")
    return backend


class CpuLimits:
    """What a model's passes ask of the CPU, and what the CPU can give on the model's threads."""

    def __init__(self, model: Model) -> None:
        backend = _on_the_cpu(model)
        self.threads, self._kernels = backend.settings.threads, backend.settings.kernels
        self._fast = backend.precision == "fast"
        waves = lower(backend.plan, Request(keep_state=True)).schedule.waves
        self._matmuls = [
            (weight, extent) for wave in waves for op, extent in wave for weight in _matrices(op)
        ]

    def bytes_read(self) -> int:
        """The bytes of weights that one pass reads."""
        return sum(weight.data.size for weight, _ in self._matmuls)

    def products(self, n_tokens: int, quantized: bool) -> int:
        """The multiplications in a pass's quantized or float matmuls, with one row of logits."""
        return sum(
            math.prod(weight.shape) * (n_tokens if extent is Extent.ALL else 1)
            for weight, extent in self._matmuls
            if weight.type.quantized == quantized
        )

    def least_seconds(self, n_tokens: int) -> float:
        """The time that a pass's matmuls would take, with each kind at its own peak."""
        each = ((self.products(n_tokens, kind), kind) for kind in (True, False))
        return sum(count / self.products_a_second(kind) for count, kind in each if count)

    def bytes_a_second(self) -> float:
        """The rate of reading a pass's own weights, which come from a cache if they fit one."""
        matrices = [weight.data.reshape(-1) for weight, _ in self._matmuls]
        pieces = [
            (address(data) + start, min(_READ_BYTES, data.size - start))
            for data in matrices
            for start in range(0, data.size, _READ_BYTES)
        ]
        return self._rate(lambda piece: self._kernels.read_memory(*piece), pieces)

    def products_a_second(self, quantized: bool) -> float:
        """The peak rate in registers, of floats or of 8-bit weights times the activations."""
        rounds = [1_000_000] * self.threads
        return self._rate(partial(self._kernels.multiply_add, quantized, self._fast), rounds)

    def _rate(self, work: Callable[[_Item], int], items: Sequence[_Item]) -> float:
        """Each thread goes round its own items. `work` releases the GIL, and returns an amount."""

        def own_rate(own: Sequence[_Item], started: float) -> float:
            amount = sum(map(work, own))
            while time.perf_counter() - started < _LIMIT_SECONDS:
                amount += sum(map(work, own))
            return amount / (time.perf_counter() - started)

        shares = [items[thread :: self.threads] for thread in range(min(self.threads, len(items)))]
        with ThreadPoolExecutor(self.threads) as pool:
            return max(
                sum(pool.map(own_rate, shares, repeat(time.perf_counter())))
                for _ in range(_LIMIT_TRIES)
            )


def _seconds(context: Context, calls: list[list[int]]) -> float:
    context.clear()
    started = time.perf_counter()
    for call in calls:
        context.decode(call)
    return time.perf_counter() - started


def _ids(model: Model) -> list[int]:
    n_tokens = min(max(_PREFILL_TOKENS), model.info.context_length)
    return [position % model.info.vocab_size for position in range(n_tokens)]


def measure_speeds(model: Model) -> Iterator[Speed]:
    """Times decode against read bandwidth, and then prefill against the multiply-add peak."""
    limits, context, ids = CpuLimits(model), model.context(), _ids(model)

    def against(
        calls: list[list[int]], work: int, least_seconds: Callable[[], float]
    ) -> tuple[float, float, float]:
        each = [(_seconds(context, calls), least_seconds()) for _ in range(1 + _ROUNDS)]
        own, least = np.array(each[1:]).T  # The first round warms up.
        return median(sum(map(len, calls)) / own), median(least / own), median(work / least)

    steps = [[token] for token in ids[:_DECODE_STEPS]]
    n_bytes = len(steps) * limits.bytes_read()
    rate, share, peak = against(steps, n_bytes, lambda: n_bytes / limits.bytes_a_second())
    yield Speed("decode", rate, share, "read bandwidth", peak, "bytes")
    for n in sorted({min(n, len(ids)) for n in _PREFILL_TOKENS}):
        integers, floats = (limits.products(n, quantized) for quantized in (True, False))
        rate, share, peak = against([ids[:n]], integers + floats, partial(limits.least_seconds, n))
        name = f"the {'integer' if integers > floats else 'float'} multiply-add peak"
        yield Speed(f"prefill {n}", rate, share, name, peak, "products")


def _sweep_seconds(model: Model, ids: list[int]) -> float:
    """Each of the last positions is halved in turn, after layers from all depths."""
    layers = {model.info.n_layers * step // _SWEPT_LAYERS for step in range(_SWEPT_LAYERS)}
    positions = range(len(ids))[-_SWEPT_POSITIONS:]
    edits = [Scale(f"{n}:after_layer", 0.5, positions=at) for n in layers for at in positions]
    started = time.perf_counter()
    sweep(model, [ids], edits, kl_divergence(), progress=False)
    return time.perf_counter() - started


def measure_scaling(model: Model) -> dict[int, dict[str, float]]:
    """For 1, 2, 4 and so on up to the model's threads, how many times as fast each job is."""
    parts, ids = parts_of(model), _ids(model)
    backend = _on_the_cpu(model)
    most = backend.settings.threads
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    models = [Model(replace(parts, backend=backend.on_threads(count))) for count in counts]
    jobs: dict[str, Callable[[Model], float]] = {
        "prefill": lambda own: _seconds(own.context(), [ids]),
        "decode": lambda own: _seconds(own.context(), [[t] for t in ids[:_DECODE_STEPS]]),
        "sweep": lambda own: _sweep_seconds(own, ids[: min(_PREFILL_TOKENS)]),
    }
    found: dict[int, dict[str, float]] = {count: {} for count in counts}
    for name, job in jobs.items():
        # The best round counts, since the first compiles plans and starts threads.
        best = np.min([list(map(job, models)) for _ in range(_SCALING_ROUNDS)], axis=0)
        for count, seconds in zip(counts, best, strict=True):
            found[count][name] = float(best[0] / seconds)
    return found
