"""The reference backend: the plan, op by op, in NumPy float64 on dequantized weights.

It is the oracle for lowering and the kernels. It shares the plan, so it cannot check a model
definition, and it is slow: weights are dequantized each time they are used.
"""

from __future__ import annotations

import math
import time

import numpy as np
from numpy.typing import NDArray

from ember.plan import ops
from ember.backends.lowering import Request
from ember.backends.protocol import CacheValues, Floats, Listener, PassRows, Precision
from ember.backends.capacity import require_memory

Doubles = NDArray[np.float64]

_VALUES_AT_ONCE = 1 << 22  # of a weight matrix: 32 MB as float64


class ReferenceBackend:
    name = "reference"
    precision: Precision = "high"

    def __init__(self, plan: ops.Plan) -> None:
        self.plan = plan

    def session(self) -> ReferenceSession:
        return ReferenceSession(self.plan)

    def describe_placement(self) -> dict[str, str]:
        return {"on the CPU": "everything"}


class ReferenceSession:
    def __init__(self, plan: ops.Plan) -> None:
        self._plan, self.position_bytes = plan, 8 * plan.cached_values
        self._last_reader = {value: op for op in plan.ops for value in op.inputs}
        # For each sequence and cache: [keys or values, position, KV head, head_dim].
        self._caches: dict[int, dict[ops.Cache, Doubles]] = {}

    def require_room(self, n_positions: int, what: str) -> None:
        require_memory(n_positions * self.position_bytes, what)

    def truncate(self, sequence: int, length: int) -> None:
        if not length:
            self._caches.pop(sequence, None)

    def fork(self, source: int, target: int) -> None:
        self._caches[target] = dict(self._caches[source])  # The arrays are replaced, never changed.

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        return [self._caches[sequence][cache][:, :length] for cache in self._plan.caches]

    def write(self, sequence: int, caches: list[CacheValues]) -> None:
        self._caches[sequence] = dict(zip(self._plan.caches, caches, strict=True))

    def forward(self, rows: PassRows, request: Request, listener: Listener) -> Floats:
        self._plan.require_unchanged_file()
        values: dict[ops.Value, Doubles] = {}
        for op in self._plan.ops:
            if isinstance(op, ops.Hook) and op.site == "before_logits":
                values[op.inputs[0]] = values[op.inputs[0]][rows.wants_logits]
            inputs = [values[value] for value in op.inputs]
            start_ns = time.perf_counter_ns()
            if isinstance(op, ops.Hook):
                if op.site == request.start:  # What came before was computed, not skipped.
                    _overwrite(inputs[0], rows.given[op.site].reshape(inputs[0].shape))
                _show(op, inputs[0], rows, request, listener)
            elif isinstance(op, ops.Store):
                self._store(op.cache, rows, np.stack(inputs))
                if request.traced:
                    listener.on_op(op, len(rows.tokens), start_ns, time.perf_counter_ns(), None)
            elif isinstance(op, ops.Compute):
                with np.errstate(all="ignore"):
                    out = values[op.out] = self._compute(op, inputs, rows)
                if request.traced and len(out):
                    listener.on_op(op, len(out), start_ns, time.perf_counter_ns(), _narrow(out))
            for value in op.inputs:
                if self._last_reader[value] is op and value is not self._plan.logits:
                    values.pop(value, None)
        logits = _narrow(values[self._plan.logits])
        return logits if request.logit_ids is None else logits[:, request.logit_ids]

    def _compute(self, op: ops.Compute, inputs: list[Doubles], rows: PassRows) -> Doubles:
        match op:
            case ops.Embed():
                index = rows.tokens if op.by == "token" else rows.positions
                return op.table.dequantize(index).astype(np.float64)
            case ops.Given():
                return rows.given[op.site].astype(np.float64)
            case ops.Angles():
                angles = np.outer(rows.positions, op.quarter_turns * (np.pi / 2))
                return np.hstack([np.cos(angles), np.sin(angles)])
            case ops.Linear():
                return _linear(op, *inputs)
            case ops.Norm():
                return _norm(op, *inputs)
            case ops.Rope():
                return _rope(op, *inputs)
            case ops.Elementwise():
                return _elementwise(op, inputs[0], inputs[-1])
            case ops.Columns():
                return inputs[0][:, op.start : op.start + op.out.width].copy()
            case ops.Pattern():
                return self._pattern(op, rows, *inputs)
            case ops.Mix():
                return self._mix(op, rows, *inputs)
        raise AssertionError(f"no reference for {op}")

    def _store(self, cache: ops.Cache, rows: PassRows, new: Doubles) -> None:
        new = new.reshape(2, -1, cache.n_kv_heads, cache.head_dim)
        for sequence in set(rows.sequences.tolist()):
            own, caches = rows.sequences == sequence, self._caches.setdefault(sequence, {})
            earlier = caches.get(cache, new)[:, : rows.positions[own][0]]
            caches[cache] = np.concatenate([earlier, new[:, own]], axis=1)

    def _visible(self, op: ops.CacheRead, rows: PassRows, row: int) -> tuple[slice, Doubles]:
        end = int(rows.positions[row if op.causal else -1]) + 1
        seen = slice(max(0, end - op.window) if op.window else 0, end)
        return seen, self._caches[int(rows.sequences[row])][op.cache][:, seen]

    def _pattern(self, op: ops.Pattern, rows: PassRows, queries: Doubles) -> Doubles:
        pattern = np.zeros((len(queries), op.out.width, rows.positions.max() + 1))
        for row, query in enumerate(queries):
            seen, (keys, _) = self._visible(op, rows, row)
            query = query.reshape(op.cache.n_kv_heads, -1, op.cache.head_dim)
            scores = op.scale * np.einsum("ghd,kgd->ghk", query, keys).reshape(op.out.width, -1)
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            pattern[row, :, seen] = weights / weights.sum(axis=1, keepdims=True)
        return pattern

    def _mix(self, op: ops.Mix, rows: PassRows, pattern: Doubles) -> Doubles:
        heads = np.empty((len(pattern), op.out.width))
        for row in range(len(pattern)):
            seen, (_, values) = self._visible(op, rows, row)
            weights = pattern[row, :, seen].reshape(op.cache.n_kv_heads, -1, len(values))
            heads[row] = np.einsum("ghk,kgd->ghd", weights, values).reshape(-1)
        return heads


def _narrow(exact: Doubles) -> Floats:
    with np.errstate(over="ignore"):
        return exact.astype(np.float32)


def _overwrite(exact: Doubles, new: Floats) -> None:
    """Values that were left alone keep their float64 precision."""
    np.copyto(exact, new, where=new != _narrow(exact))


def _show(
    hook: ops.Hook, exact: Doubles, rows: PassRows, request: Request, listener: Listener
) -> None:
    """Listeners see float32."""
    if len(exact) and hook.site in request.sites:
        shown = _narrow(exact)
        if listener.on_site(hook.site, shown.reshape(len(exact), *hook.shape)):
            _overwrite(exact, shown)
    if request.picked and len(exact) == len(rows.tokens):
        exact = exact[rows.wants_logits]
    if len(exact) and hook.site in request.taps:
        listener.on_taps({hook.site: _narrow(exact).reshape(len(exact), *hook.shape)})


def _linear(op: ops.Linear, x: Doubles) -> Doubles:
    out = np.empty((len(x), op.out.width))
    step = max(1, _VALUES_AT_ONCE // x.shape[1])
    for start in range(0, op.out.width if len(x) else 0, step):
        part = slice(start, start + step)
        out[:, part] = x @ op.weight.dequantize(part).astype(np.float64).T
    return out if op.bias is None else out + op.bias


def _norm(op: ops.Norm, x: Doubles) -> Doubles:
    groups: Doubles = x.reshape(-1, op.group)
    if op.centered:
        groups = groups - groups.mean(axis=1, keepdims=True)
    rms: Doubles = np.sqrt(np.mean(groups**2, axis=1, keepdims=True) + op.eps)
    groups = groups / rms
    if op.weight is not None:
        groups *= op.weight
    if op.bias is not None:
        groups += op.bias
    return groups.reshape(x.shape)


def _rope(op: ops.Rope, x: Doubles, angles: Doubles) -> Doubles:
    half = angles.shape[1] // 2
    cosine, sine = angles[:, None, :half], angles[:, None, half:]
    pair = np.arange(half)
    first, second = (2 * pair, 2 * pair + 1) if op.pairing == "adjacent" else (pair, pair + half)
    heads = x.reshape(len(x), -1, 2 * half)
    out = np.empty_like(heads)
    out[..., first] = heads[..., first] * cosine - heads[..., second] * sine
    out[..., second] = heads[..., first] * sine + heads[..., second] * cosine
    return out.reshape(x.shape)


def _elementwise(op: ops.Elementwise, x: Doubles, y: Doubles) -> Doubles:
    result: Doubles
    match op.formula:
        case "add":
            result = x + y
        case "multiply":
            result = x * y
        case "scale":
            result = x * op.constant
        case "silu":
            result = x / (1 + np.exp(-x))
        case "gelu":
            result = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
        case "exact_gelu":
            result = x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2))
        case "softcap":
            result = op.constant * np.tanh(x / op.constant)
    return result
