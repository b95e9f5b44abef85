"""Writes the device's waves of a lowered plan as launches."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ember.backends.cpu.memory import pieces
from ember.backends.lowering import Lowered
from ember.backends.moves import Move
from ember.backends.opencl import tuning
from ember.backends.opencl.chains import chain_launches
from ember.backends.opencl.device import PAGE, Device
from ember.backends.opencl.launches import Late, Launch, LaunchList, Number, float_bits
from ember.backends.opencl.shape import PassShape
from ember.backends.opencl.weights import DeviceWeights
from ember.backends.schedule import Extent, Wave
from ember.formats.tensors import Tensor, TensorType
from ember.plan.ops.attention import Attention
from ember.plan.ops.expert_steps import PairMatmul, SortPairs
from ember.plan.ops.linear import Linear
from ember.plan.values import Floats, Value

_VALUES, _TABLE = Late(PassShape.handle, ("values",)), Late(PassShape.handle, ("table",))
_SCORES = Late(PassShape.offset, (-1,))
_MATRICES = 3  # One launch multiplies by up to this many matrices, such as q, k and v.
_NEVER = 2**31 - 1  # The first work group of a launch's unused matrix, which no group reaches.
_EXTENTS = Extent.ALL, Extent.CHOSEN


class Regime(NamedTuple):
    """All that decides which kernels a pass launches. Passes of one regime share their list."""

    #: tuning.size_of the rows of each of _EXTENTS, and of an average expert's share of them.
    sizes: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    long_runs: bool
    n_chunks: int


def regime_of(shape: PassShape, sorting: SortPairs | None) -> Regime:
    """`sorting` is the SortPairs op of any one mixture of experts in the pass, or None."""
    counts, batches = [shape.count(extent) for extent in _EXTENTS], []
    if sorting:
        batches = [pieces(shape.rows(e, sorting.slots), sorting.inputs[0].width) for e in _EXTENTS]
    sizes, batch_sizes = (tuple(map(tuning.size_of, each)) for each in (counts, batches))
    return Regime(sizes, batch_sizes, shape.longest_run > tuning.SHORT_RUN, shape.n_chunks)


def _factors(op: Linear | PairMatmul) -> tuple[Tensor, Floats | None]:
    return (op.weight, op.bias) if isinstance(op, Linear) else (op.stack.rows, op.stack.bias)


@dataclass(frozen=True)
class WaveWriter:
    device: Device
    weights: DeviceWeights
    fast: bool
    lowered: Lowered
    regime: Regime

    def launch_list(self) -> LaunchList:
        return LaunchList(map(self._launches, self.lowered.schedule.waves))

    def _offset(self, value: Value) -> Late:
        return Late(PassShape.offset, (self.lowered.buffer_of[value],))

    def _launches(self, wave: Wave) -> Iterator[Launch]:
        first = wave[0].op
        if not first.on_device or isinstance(first, Move):
            return
        if first.access == "row":
            yield from chain_launches(wave, self.device, self.weights, self._offset, self.fast)
            return
        alike = defaultdict[tuple[Value, TensorType, Extent], list[Linear | PairMatmul]](list)
        for op, extent in wave:
            if isinstance(op, Linear | PairMatmul):
                alike[op.inputs[0], _factors(op)[0].type, extent].append(op)
            elif isinstance(op, SortPairs):
                yield self._sort(op, extent)
            else:
                assert isinstance(op, Attention)
                for chunk in range(self.regime.n_chunks):
                    yield from self._attention(op, extent, chunk)
        for (x, kind, extent), ops in alike.items():
            for start in range(0, len(ops), _MATRICES):
                yield self._matmul(x, kind, ops[start : start + _MATRICES], extent)

    def _sort(self, op: SortPairs, extent: Extent) -> Launch:
        assert not op.all_pairs, "gradients stay on the CPU"
        [weights] = op.inputs
        numbers: list[Number] = [self._offset(weights), self._offset(op.out), weights.width]
        numbers += [Late(PassShape.count, (extent,)), Late(PassShape.rows, (extent, op.slots))]
        one_if_any_rows = Late(PassShape.count, (extent, _NEVER))
        return Launch(tuning.sorter_for(self.device), (one_if_any_rows, 1, 1), [_VALUES], numbers)

    def _matmul(
        self, x: Value, kind: TensorType, ops: list[Linear | PairMatmul], extent: Extent
    ) -> Launch:
        size = (self.regime.batch_sizes if x.slots else self.regime.sizes)[_EXTENTS.index(extent)]
        matmul, weights = tuning.matmul_for(self.device, kind, self.fast, size), self.weights
        n_rows, singly = Late(PassShape.rows, (extent, x.slots)), size == 0
        table: Number = -1
        n_batches, n_groups = Late(PassShape.count, (extent, matmul.tokens)), 0
        if isinstance(first := ops[0], PairMatmul):
            assert not first.backwards, "gradients stay on the CPU"
            by_expert = Late(PassShape.batches, (extent, x.slots, first.n_experts, matmul.tokens))
            table, n_batches = self._offset(first.inputs[1]), n_rows if singly else by_expert
        buffers: list[Number] = [_VALUES, weights.vectors.handle]
        numbers: list[Number] = [self._offset(x), x.width, n_rows, table, singly]
        for op in ops:
            matrix, bias = _factors(op)
            memory, stride = weights.matrices[matrix]
            buffers.append(memory.handle)
            numbers += [n_groups, op.out.width, self._offset(op.out)]
            numbers += [weights.place_of(bias), stride]
            n_groups += pieces(op.out.width, matmul.rows)
        for _ in range(_MATRICES - len(ops)):
            buffers.append(buffers[-1])
            numbers += [_NEVER, 0, 0, 0, 0]
        return Launch(matmul.kernel, (n_batches, n_groups, 1), buffers, numbers)

    def _attention(self, op: Attention, extent: Extent, chunk: int) -> Iterator[Launch]:
        """One launch for each of the op's parts."""
        assert op.causal, "encoders stay on the CPU"
        kernels = tuning.attention_for(self.device, self.fast, self.regime.long_runs)
        cache, x, n_heads = op.cache, op.inputs[0], op.n_heads
        sharing, n_runs = n_heads // cache.n_kv_heads, Late(PassShape.chunk_runs, (extent, chunk))

        def by_key(value: Value) -> Late:
            return Late(PassShape.pattern_offset, (self.lowered.buffer_of[value], n_heads, chunk))

        # The scores and the pattern lie in the op's result, its input, or memory of the pass's.
        weights = next((by_key(each) for each in (op.out, x) if each.by_key), _SCORES)
        buffers: list[Number] = [_VALUES, _TABLE, Late(PassShape.handle, (cache,))]
        buffers.append(self.weights.vectors.handle)
        table = op.distances.table if op.distances else None
        traits: list[Number] = [float_bits(op.cap), self.weights.place_of(op.sinks)]
        traits += [0, 0, 0] if table is None else [self._offset(op.inputs[1]), *table.shape]
        traits.append(self.weights.place_of(table))
        common: list[Number] = [weights, Late(PassShape.first_row, (chunk,)), Late(PassShape.keys)]
        common += [Late(PassShape.runs_at, (chunk,)), Late(PassShape.count, (Extent.ALL,))]
        common += [n_heads, cache.n_kv_heads, cache.head_dim, op.window]
        each_query = n_heads, Late(PassShape.chunk_rows, (extent, chunk)), 1

        def query_groups(per_group: int, times: int = 1) -> Late:
            return Late(PassShape.query_groups, (sharing, per_group, times))

        def numbers(vectors: Number, n_groups: Number, scale: float, whole: bool) -> list[Number]:
            return [vectors, *common, float_bits(scale), n_groups, whole, *traits]

        later_scale = 1.0 if op.cap or op.distances else op.scale  # The first launch has scaled.
        if "scores" in op.parts:
            count = kernels.score_queries
            groups = Late(PassShape.keys, (PAGE,)), query_groups(count, cache.n_kv_heads), n_runs
            given = numbers(self._offset(x), query_groups(count), op.scale, False)
            yield Launch(kernels.scores, groups, buffers, given)
        if op.parts == ("scores",):
            yield Launch(
                kernels.scale_scores, each_query, buffers, numbers(0, 0, later_scale, False)
            )
        if "softmax" in op.parts:
            given = numbers(by_key(x) if x.by_key else weights, 0, later_scale, op.out.by_key)
            yield Launch(kernels.softmax, each_query, buffers, given)
        if "mix" in op.parts:
            count = kernels.mix_queries
            yield Launch(
                kernels.mix,
                (pieces(cache.head_dim, 32), query_groups(count, cache.n_kv_heads), n_runs),
                buffers,
                numbers(self._offset(op.out), query_groups(count), 1.0, False),
            )
