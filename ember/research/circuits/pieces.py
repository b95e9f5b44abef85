"""The ends of an edge: what a head writes to the stream, and what a receiver makes of it."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from ember import Model
from ember.api.access import parts_of, team_of
from ember.api.piece import Piece, PieceRunner, before_last_norm, from_some_heads
from ember.copies import add_arrays
from ember.plan.ops.norm import Norm
from ember.plan.values import Floats, Indices
from ember.research.circuits.graph import Graph, Receiver

T = TypeVar("T")

_STREAM_VALUES = 1 << 21  # Receivers go together while their streams have so many values in all.


def _heads_of(receivers: Sequence[Receiver], lengths: Sequence[int]) -> Indices:
    return np.repeat(np.array([each.head or 0 for each in receivers], np.int32), lengths)


def _cut(rows: Floats, lengths: Sequence[int]) -> list[Floats]:
    return [rows[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


class Pieces:
    """Keeps the model's pieces for the length of one job. Each result lasts until the next call.

    Receivers that are given together must have one end, and come in the order of their heads.
    """

    def __init__(self, model: Model) -> None:
        model = model.unspliced() if model.saes else model  # Unedited, SAEs change no bit.
        self._piece, self._runner = cache(model.piece), PieceRunner(parts_of(model).backend)
        self._team, self._width = team_of(model), model.info.hidden_size
        self._outputs = outputs = [
            before_last_norm(model.piece(f"{layer}:heads", f"{layer}:after_attention"))
            for layer in range(model.info.n_layers)
        ]
        #: In Gemma and OLMo 2, each layer's norm of the sum of its heads. Otherwise empty.
        self.norms: list[Norm] = [norm for _, norm in self._outputs if norm]
        self._of_heads = cache(lambda layer: from_some_heads(outputs[layer][0]))

    def _piece_of(self, receiver: Receiver) -> Piece:
        return self._piece(receiver.start, receiver.end, None if receiver.head is None else 0)

    def preparing(self, graph: Graph, ends: set[str] | None = None) -> Iterator[None]:
        """Chores that compile the pieces: forwards to these `ends`, or else backwards from all."""
        for layer in graph.head_layers:
            self._runner.prepare(self._of_heads(layer)[0], backwards=False)
            yield
        for each in {each.end: each for each in graph.receivers if each.start != each.end}.values():
            if ends is None or each.end in ends:
                self._runner.prepare(self._piece_of(each), backwards=ends is None)
                yield

    def together(self, items: Sequence[T], n_rows: int) -> Iterator[Sequence[T]]:
        """Cut a list with an item for each receiver, of `n_rows` each, into those of one call."""
        n_calls = -(-len(items) // max(1, _STREAM_VALUES // (n_rows * self._width)))
        for call in range(n_calls):
            yield items[call * len(items) // n_calls : (call + 1) * len(items) // n_calls]

    def read(
        self, receivers: Sequence[Receiver], terms: list[list[Floats]], positions: list[Indices]
    ) -> list[Floats]:
        """The value at each receiver's end, if its stream is the sum of its own `terms`."""
        lengths = list(map(len, positions))
        streams = np.empty((sum(lengths), self._width), np.float32)
        add_arrays(list(zip(_cut(streams, lengths), terms, strict=True)), self._team)
        piece, heads = self._piece_of(receivers[0]), _heads_of(receivers, lengths)
        return _cut(self._runner.forward(piece, streams, np.concatenate(positions), heads), lengths)

    def gradients(
        self, receivers: Sequence[Receiver], stream: Floats, positions: Indices, at_end: Floats
    ) -> Floats:
        """Carry each receiver's part of the gradient `at_end` back to the stream, in turn."""
        first, count = receivers[0], len(receivers)
        if first.start == first.end:
            return at_end
        if first.head is not None:
            at_end = at_end.swapaxes(0, 1)[first.head :][:count].reshape(-1, at_end.shape[-1])
        at, heads = np.tile(positions, count), _heads_of(receivers, [len(stream)] * count)
        return self._runner.backward(self._piece_of(first), stream, at, heads, at_end)

    def summed(self, layer: int, heads: Floats) -> Floats:
        """What `heads`, [rows, heads, head_dim], write together, before any norm of their sum."""
        zeros = np.zeros(len(heads), np.int32)
        return self._runner.forward(self._outputs[layer][0], heads, zeros, zeros)

    def write_alone(self, layer: int, wanted: list[tuple[int, Floats, Floats]]) -> None:
        """For each (head, its values, out), set `out` to what that head adds to that sum.

        The output matrix's bias belongs to no head, and is taken off. A row of zeros finds it.
        """
        if not wanted:
            return
        piece, n_together = self._of_heads(layer)
        heads, values, outs = zip(*sorted(wanted, key=lambda each: each[0]), strict=True)
        lengths = [1, *map(len, values)]
        x = np.zeros((sum(lengths), n_together, values[0].shape[1]), np.float32)
        for head, rows, own in zip(heads, _cut(x, lengths)[1:], values, strict=True):
            rows[:, head % n_together] = own
        parts = np.repeat(np.array([heads[0], *heads], np.int32) // n_together, lengths)
        bias, *sums = _cut(self._runner.forward(piece, x, np.zeros_like(parts), parts), lengths)
        less = np.tile(-bias, (max(lengths), 1))
        terms = ([each, less[: len(each)]] for each in sums)
        add_arrays(list(zip(outs, terms, strict=True)), self._team)


def _scale(norm: Norm, x: Floats) -> Floats:
    scale: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(norm.eps))
    return scale


def normed(norm: Norm, x: Floats) -> Floats:
    """The RMS norm of `x`, less any bias, which no change depends on."""
    return x / _scale(norm, x) * (np.float32(1) if norm.weight is None else norm.weight)


def carried(norm: Norm, x: Floats, changes: Floats) -> Floats:
    """The norm's derivative at `x`, [rows, hidden], times `changes`, [heads, rows, hidden]."""
    unit = x / (scale := _scale(norm, x))
    out: Floats = changes - unit * (changes * unit).mean(axis=-1, keepdims=True)
    out *= (np.float32(1) if norm.weight is None else norm.weight) / scale
    return out
