"""Times decode and prefill on this CPU, and sets them against what the CPU can do at best."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from ember.api.model import Model, parts_of
from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.encoding import address
from ember.backends.lowering import lower
from ember.backends.schedule import Extent, Request
from ember.errors import EmberError
from ember.formats.tensors import Tensor
from ember.plan.ops.expert_steps import PairMatmul
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op

_ROUNDS = 5  # Each times a job and then its limit, so that both meet the same load.
_DECODE_STEPS = 8
_PREFILL_TOKENS = (16, 128)
_LIMIT_SECONDS = 0.1  # The least for which a limit is measured.
_LIMIT_TRIES = 3  # The best counts, since a single one can be slow by half.
_READ_BYTES = 8 << 20  # in one call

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
    """Those that one token meets. Of a mixture, the first experts stand for the chosen ones."""
    if isinstance(op, PairMatmul):
        return [op.stack.matrix(expert) for expert in range(op.out.slots)]
    return [op.weight] if isinstance(op, Linear) else []


class Limits:
    """What a model's passes ask of the CPU, and what the CPU can give on the model's threads."""

    def __init__(self, model: Model) -> None:
        backend = parts_of(model).backend
        if not isinstance(backend, NativeBackend) or "device" in backend.describe():
            raise EmberError("speed can be checked only on the native CPU backend")
        self.threads, self._kernels = backend.settings.threads, backend.settings.kernels
        self._fast = backend.precision == "fast"
        waves = lower(backend.plan, Request(keep_state=True)).schedule.waves
        self._matmuls = [
            (weight, extent) for wave in waves for op, extent in wave for weight in _matrices(op)
        ]

    def bytes_read(self) -> int:
        """Of weights, in one pass."""
        return sum(weight.data.size for weight, _ in self._matmuls)

    def products(self, n_tokens: int) -> int:
        """In the matmuls of a pass that gives the last token's logits."""
        return sum(
            math.prod(weight.shape) * (n_tokens if extent is Extent.ALL else 1)
            for weight, extent in self._matmuls
        )

    def bytes_a_second(self) -> float:
        """Reading the very weights that a pass reads, so from a cache if they fit in one."""
        matrices = [weight.data.reshape(-1) for weight, _ in self._matmuls]
        pieces = [
            (address(data) + start, min(_READ_BYTES, data.size - start))
            for data in matrices
            for start in range(0, data.size, _READ_BYTES)
        ]
        return self._rate(lambda piece: self._kernels.read_memory(*piece), pieces)

    def products_a_second(self) -> float:
        """Of an 8-bit weight and an activation of the model's precision, all in registers."""
        rounds = [1_000_000] * self.threads
        return self._rate(lambda n: self._kernels.multiply_add(self._fast, n), rounds)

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


def measure_speeds(model: Model) -> Iterator[Speed]:
    """Decode against read bandwidth, then prefill against the multiply-add peak."""
    limits, context = Limits(model), model.context()
    ids = np.arange(min(max(_PREFILL_TOKENS), context.n_ctx)) % model.info.vocab_size

    def against(
        calls: list[list[int]], work: int, limit: Callable[[], float]
    ) -> tuple[float, float, float]:
        rates, shares, peaks = [], [], []
        for _ in range(1 + _ROUNDS):  # The first warms up.
            context.clear()
            started = time.perf_counter()
            for call in calls:
                context.decode(call)
            seconds = time.perf_counter() - started
            peaks.append(limit())
            rates.append(sum(map(len, calls)) / seconds)
            shares.append(work / seconds / peaks[-1])
        return median(rates[1:]), median(shares[1:]), median(peaks[1:])

    steps = ids[:_DECODE_STEPS, None].tolist()
    rate, share, peak = against(steps, len(steps) * limits.bytes_read(), limits.bytes_a_second)
    yield Speed("decode", rate, share, "read bandwidth", peak, "bytes")
    for n in sorted({min(n, len(ids)) for n in _PREFILL_TOKENS}):
        prompt = ids[:n].tolist()
        rate, share, peak = against([prompt], limits.products(n), limits.products_a_second)
        yield Speed(f"prefill {n}", rate, share, "multiply-add peak", peak, "products")
