"""Writes the device's stages of a lowered plan as launches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ember.formats.tensors import TensorType
from ember.plan import ops
from ember.backends.lowering import Attend, Lowered, Rows, Stage
from ember.plan.transforms.placement import Move
from ember.backends.opencl import tuning
from ember.backends.opencl.chains import chain_launches
from ember.backends.opencl.device import PAGE, Device
from ember.backends.opencl.launches import Late, Launch, LaunchList, Number, float_bits, pieces
from ember.backends.opencl.shape import PassShape
from ember.backends.opencl.weights import DeviceWeights

_VALUES, _TABLE = Late(PassShape.handle, ("values",)), Late(PassShape.handle, ("table",))
_MATRICES = 3  # in one launch
_NEVER = 2**31 - 1  # the first group of a matrix that is not there


class Regime(NamedTuple):
    """All that decides which kernels a pass launches. Passes of one regime share their list."""

    size: int
    logit_size: int
    long_runs: bool
    n_chunks: int


def regime_of(shape: PassShape) -> Regime:
    sizes = (tuning.size_of(shape.count(rows)) for rows in (Rows.ALL, Rows.WITH_LOGITS))
    long_runs = shape.longest_run > tuning.SHORT_RUN
    return Regime(next(sizes), next(sizes), long_runs, shape.n_chunks)


@dataclass(frozen=True)
class StageWriter:
    device: Device
    weights: DeviceWeights
    fast: bool
    lowered: Lowered
    regime: Regime

    def launch_list(self) -> LaunchList:
        stages = (stage for segment in self.lowered.segments for stage in segment.stages)
        return LaunchList(map(self._launches, stages))

    def _offset(self, value: ops.Value) -> Late:
        return Late(PassShape.offset, (self.lowered.buffer_of[value],))

    def _launches(self, stage: Stage) -> Iterator[Launch]:
        first = stage[0].op
        if not first.on_device or isinstance(first, Move):
            return
        if not isinstance(first, ops.Linear | ops.CacheRead):
            yield from chain_launches(stage, self.device, self.weights, self._offset, self.fast)
            return
        alike = defaultdict[tuple[ops.Value, TensorType, Rows], list[ops.Linear]](list)
        for op, rows in stage:
            if isinstance(op, ops.Linear):
                alike[op.inputs[0], op.weight.type, rows].append(op)
            else:
                assert isinstance(op, ops.CacheRead)
                for chunk in range(self.regime.n_chunks):
                    yield from self._attention(op, rows, chunk)
        for (_, _, rows), linears in alike.items():
            for start in range(0, len(linears), _MATRICES):
                yield self._matmul(linears[start : start + _MATRICES], rows)

    def _matmul(self, linears: list[ops.Linear], rows: Rows) -> Launch:
        size = self.regime.size if rows is Rows.ALL else self.regime.logit_size
        matmul = tuning.matmul_for(self.device, linears[0].weight.type, self.fast, size)
        x, weights, n_groups = linears[0].inputs[0], self.weights, 0
        buffers: list[Number] = [_VALUES, weights.vectors.handle]
        numbers: list[Number] = [self._offset(x), x.width, Late(PassShape.count, (rows,))]
        for op in linears:
            buffers.append(weights.matrices[op.weight].handle)
            numbers += [n_groups, op.out.width, self._offset(op.out), weights.place_of(op.bias)]
            n_groups += pieces(op.out.width, matmul.rows)
        for _ in range(_MATRICES - len(linears)):
            buffers.append(buffers[-1])
            numbers += [_NEVER, 0, 0, 0]
        groups = Late(PassShape.count, (rows, matmul.tokens)), n_groups, 1
        return Launch(matmul.kernel, groups, buffers, numbers)

    def _attention(self, op: ops.CacheRead, rows: Rows, chunk: int) -> Iterator[Launch]:
        assert op.causal, "encoders stay on the CPU"
        kernels = tuning.attention_for(self.device, self.fast, self.regime.long_runs)
        cache, x = op.cache, op.inputs[0]
        n_heads = x.width if isinstance(op, ops.Mix) else x.width // cache.head_dim
        sharing, n_runs = n_heads // cache.n_kv_heads, Late(PassShape.chunk_runs, (rows, chunk))
        weights = Late(PassShape.offset, (-1,))
        if not isinstance(op, Attend):
            pattern = self.lowered.buffer_of[x if isinstance(op, ops.Mix) else op.out]
            weights = Late(PassShape.pattern_offset, (pattern, n_heads, chunk))
        buffers = [_VALUES, _TABLE, Late(PassShape.handle, (cache,))]
        common: list[Number] = [weights, Late(PassShape.first_row, (chunk,)), Late(PassShape.keys)]
        common += [Late(PassShape.runs_at, (chunk,)), Late(PassShape.count, (Rows.ALL,))]
        common += [n_heads, cache.n_kv_heads, cache.head_dim, op.window]
        common += [float_bits(op.scale) if isinstance(op, ops.Pattern) else 0]

        def query_groups(per_group: int, times: int = 1) -> Late:
            return Late(PassShape.query_groups, (sharing, per_group, times))

        if isinstance(op, ops.Pattern):
            count = kernels.score_queries
            groups = Late(PassShape.keys, (PAGE,)), query_groups(count, cache.n_kv_heads), n_runs
            numbers = [self._offset(x), *common, query_groups(count), 0]
            yield Launch(kernels.scores, groups, buffers, numbers)
            n_rows, whole_rows = (
                Late(PassShape.chunk_rows, (rows, chunk)),
                not isinstance(op, Attend),
            )
            yield Launch(
                kernels.softmax, (n_heads, n_rows, 1), buffers, [0, *common, 0, whole_rows]
            )
        if isinstance(op, ops.Mix | Attend):
            count = kernels.mix_queries
            yield Launch(
                kernels.mix,
                (pieces(cache.head_dim, 32), query_groups(count, cache.n_kv_heads), n_runs),
                buffers,
                [self._offset(op.out), *common, query_groups(count), 0],
            )
