"""Copying a value to its row's record on a tape, and back from there in a later pass."""

from typing import Literal, NamedTuple

import numpy as np

from ember.plan.ops.op import Kernel, Op
from ember.plan.values import Doubles, Floats, Indices, Kept, Rows, Value


class Slot(NamedTuple):
    """Where a value lies in the record of position p: from `offset` + `by_key` * (p + 1) on.

    Of scores or a pattern, the record has only each head's first p + 1 keys.
    """

    offset: int
    by_key: int

    def _views(self, x: Value, kept: Kept, positions: Indices) -> list[Floats]:
        n_keys = positions.astype(np.int64) + 1
        starts = kept.starts + self.offset + self.by_key * n_keys
        ends = starts + x.width * (n_keys if x.by_key else 1)
        return [kept.memory[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]

    def read(self, x: Value, kept: Kept, positions: Indices, unseen: float = 0.0) -> Floats:
        """A copy of these rows, in the shape of a capture."""
        views = self._views(x, kept, positions)
        if not x.by_key:
            return np.array(views, np.float32).reshape(len(views), *x.shape(0))
        rows = np.full((len(views), x.width, int(positions.max()) + 1), unseen, np.float32)
        for row, view in zip(rows, views, strict=True):
            row[:, : len(view) // x.width] = view.reshape(x.width, -1)
        return rows


class Keep(Op):
    """Writes its input to the records. It is run although nothing reads `out`, which is empty."""

    slot: Slot
    chosen_only: bool

    cpu_only = True

    def runs_unread(self) -> Literal["all", "chosen"]:
        return "chosen" if self.chosen_only else "all"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        assert rows.kept is not None
        [x], own = inputs, rows.chosen if len(inputs[0]) < len(rows.chosen) else slice(None)
        views = self.slot._views(self.inputs[0], rows.kept.of(own), rows.positions[own])
        for view, row in zip(views, x, strict=True):
            view[:] = row[..., : len(view) // len(row) if row.ndim > 1 else None].ravel()
        return np.empty((len(x), 0))

    def kernel(self) -> Kernel:
        return _kernel("keep", self.inputs[0], self.slot)


class Recall(Op):
    """Reads `out` from the records. Many rows may read one record."""

    slot: Slot
    #: Whether only the chosen rows have this value. The others are then never asked for.
    chosen_only: bool = False

    cpu_only = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        assert rows.kept is not None
        own = rows.chosen if self.chosen_only else slice(None)
        values = self.slot.read(self.out, rows.kept.of(own), rows.positions[own])
        if self.out.by_key:
            return values.astype(np.float64)
        out = np.zeros((len(rows.chosen), self.out.width))
        out[own] = values.reshape(len(values), self.out.width)
        return out

    def kernel(self) -> Kernel:
        return _kernel("recall", self.out, self.slot)


def _kernel(name: str, x: Value, slot: Slot) -> Kernel:
    return Kernel(name, offset=slot.offset, window=slot.by_key, group=x.by_key)
