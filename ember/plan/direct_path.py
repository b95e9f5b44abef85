"""The linear part of the way from one site to another."""

import numpy as np
from numpy.typing import ArrayLike

from ember.errors import EmberError
from ember.formats.tensors import as_array
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Doubles, Rows, Value

_NONE = np.zeros(0, np.int32)
_NO_ROWS = Rows(_NONE, _NONE, _NONE, np.zeros(0, bool))  # No linear op depends on its rows.


class DirectPath:
    """How the value at one site reaches a later site through matrices, sums and norms alone.

    A norm counts as linear, with its scale held fixed. Whatever passes through attention or an
    activation function is no part of the path. Made by `Model.direct_path`.
    """

    def __init__(self, plan: Plan, start: Site, end: Site) -> None:
        first, last = plan.at[start], plan.at[end]
        self._start, self._end = first.out, last.out
        reached, linear = {first.out}, list[Op]()
        for op in plan.ops[plan.ops.index(first) + 1 : plan.ops.index(last) + 1]:
            if op.is_linear() and not reached.isdisjoint(op.inputs):
                reached.add(op.out)
                linear.append(op)
        needed, self._ops = {last.out}, list[Op]()
        for op in reversed(linear):
            if op.out in needed:
                needed.update(op.inputs)
                self._ops.insert(0, op)
        if not self._ops or first.out.by_key or last.out.by_key:
            raise EmberError(f"there is no direct path from {start} to {end}")
        self._reached, self._sites, self._plan = reached, (start, end), plan

    def __repr__(self) -> str:
        start, end = self._sites
        return f"<ember direct path from {start} to {end}>"

    @property
    def bias(self) -> Doubles:
        """The bias of the path's last matrix or norm: float64, shaped as a row of the end site."""
        self._plan.require_unchanged_file()
        kernels = [op.kernel() for op in self._ops if op.name]
        bias = kernels[-1].bias if kernels else None
        row = np.zeros(self._end.width) if bias is None else np.resize(bias, self._end.width)
        self._plan.require_unchanged_file()
        return row.astype(np.float64).reshape(self._end.shape(0))

    def pull_back(self, directions: ArrayLike, values: ArrayLike) -> Doubles:
        """Carry directions back from the end site to the start site.

        Args:
            directions: [rows, ...], which read the end site. A row has that site's shape.
            values: The start site's values, [rows, ...]. They fix the scale of each norm on the
                way.

        Returns:
            float64 in the shape of `values`. Its dot product with a part of `values` is what that
            part adds, through this path, to the dot product of `directions` with the end site.
        """
        at_end = as_array("directions", directions, np.float64)
        at_start = as_array("values", values, np.float64)
        n_rows = len(np.atleast_1d(at_end))
        for name, array, x in (
            ("directions", at_end, self._end),
            ("values", at_start, self._start),
        ):
            if array.shape != (shape := (n_rows, *x.shape(0))):
                raise EmberError(f"{name} must have the shape {shape}, not {array.shape}")
        self._plan.require_unchanged_file()
        known = self._inputs_of_norms(at_start.reshape(n_rows, self._start.width))
        reading = {self._end: at_end.reshape(n_rows, self._end.width)}
        for op in reversed(self._ops):
            earlier = op.pull_back(reading.pop(op.out), known.get(op.inputs[0]))
            for x in op.inputs:
                if x in self._reached:
                    reading[x] = reading[x] + earlier if x in reading else earlier
        self._plan.require_unchanged_file()
        return reading[self._start].reshape(at_start.shape)

    def _inputs_of_norms(self, at_start: Doubles) -> dict[Value, Doubles]:
        """Run the path as far as its last norm, whose scale depends on its input."""
        known = {self._start: at_start}
        last = max((i for i, op in enumerate(self._ops) if op.freezes), default=0)
        for op in self._ops[:last]:
            if not all(x in known for x in op.inputs):
                raise EmberError(
                    "a norm on this path reads more than the path's start: "
                    "go back one site at a time"
                )
            known[op.out] = op.push_forward(_NO_ROWS, *(known[x] for x in op.inputs))
        return known
