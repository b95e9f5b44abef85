"""What a listener sees of the native backend's buffers."""

import numpy as np
from numpy.typing import NDArray

from ember.plan import ops
from ember.backends.lowering import Lowered, Rows, Step, Tap
from ember.plan.transforms.placement import Move
from ember.plan.sites import LOGIT_STAGES
from ember.backends.protocol import Floats, Listener
from ember.backends.cpu.memory import Workspace


def rows_at(op: ops.Hook) -> Rows:
    """The rows that a listener sees."""
    few = op.site in LOGIT_STAGES or (isinstance(op, Tap) and op.picked)
    return Rows.WITH_LOGITS if few else Rows.ALL


class PassValues:
    """Shows the buffers of one pass to a listener, with the rows back in the caller's order."""

    def __init__(
        self,
        lowered: Lowered,
        workspace: Workspace,
        order: NDArray[np.intp],
        n_logit_rows: int,
        n_keys: int,
    ) -> None:
        self._buffer_of, self._buffers = lowered.buffer_of, workspace.buffers
        self._views = workspace.views
        self._order, self._n_logit_rows, self._n_keys = order, n_logit_rows, n_keys

    def stored(self, value: ops.Value, n_rows: int, shape: tuple[int, ...] | None = None) -> Floats:
        shape = shape or (value.width,)
        if value.layout == "pattern":
            shape = (value.width, self._n_keys)
        return np.ndarray((n_rows, *shape), np.float32, self._buffers[self._buffer_of[value]])

    def _in_order(self, stored: Floats) -> Floats:
        if len(stored) == self._n_logit_rows:  # Those rows come first, and keep their order.
            return stored
        values = np.empty_like(stored)
        values[self._order] = stored
        return values

    def count(self, rows: Rows) -> int:
        return len(self._order) if rows is Rows.ALL else self._n_logit_rows

    def _at(self, op: ops.Hook) -> Floats:
        return self.stored(op.inputs[0], self.count(rows_at(op)), op.shape)

    def tap(self, taps: list[Tap], listener: Listener) -> None:
        # From one decode step to the next the same arrays serve.
        key = taps[0], len(self._order), self._n_logit_rows
        if key not in self._views:
            self._views[key] = {tap.site: view for tap in taps if len(view := self._at(tap))}
        values = self._views[key]
        if len(self._order) != self._n_logit_rows:
            values = {site: self._in_order(view) for site, view in values.items()}
        listener.on_taps(values)

    def hook(self, op: ops.Hook, listener: Listener) -> bool:
        """Returns whether the value was written back.

        A hook gets a copy, which it may keep, and never a view of memory that is reused.
        """
        if not len(stored := self._at(op)):
            return False
        values = self._in_order(stored)
        reordered = values is not stored
        values = values if reordered else values.copy()
        if edited := listener.on_site(op.site, values):
            stored[...] = values[self._order] if reordered else values
        return edited

    def trace(self, step: Step, start_ns: int, end_ns: int, listener: Listener) -> None:
        op, output = step.op, None
        if not isinstance(op, Move) and (n_rows := self.count(step.rows)):
            if isinstance(op, ops.Compute) and op.out.layout != "blocks":
                output = self._in_order(self.stored(op.out, n_rows))
            listener.on_op(op, n_rows, start_ns, end_ns, output)
