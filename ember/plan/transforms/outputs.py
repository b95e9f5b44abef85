"""Plans that compute only a part of their output, with the same bits.

Each row of a matrix gives its own sum, so leaving out other rows changes nothing.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.columns import PickHeads
from ember.plan.ops.elementwise import Elementwise
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.recurrences import Decay
from ember.plan.plan import Plan
from ember.plan.values import Value, flat


def select_logits(plan: Plan, ids: tuple[int, ...]) -> Plan:
    """Only these tokens' logits."""
    return _with_rows(plan, np.array(ids))


def select_head(plan: Plan, head: int) -> Plan | None:
    """Only one head, of a plan that ends at heads. None if an op needs all of them."""
    _, size = plan.output.shape(0)
    for op in _from_last_matrices(plan):
        if isinstance(op, PickHeads | Decay) or (isinstance(op, Norm) and op.group > size):
            return None
    return _with_rows(plan, slice(head * size, (head + 1) * size))


def _from_last_matrices(plan: Plan) -> list[Op]:
    """The output's last matmuls, and the ops after them. With an adapter there are several."""
    needed, found = {plan.output}, list[Op]()
    for op in reversed(plan.ops):
        if op.out in needed:
            found.append(op)
            if not isinstance(op, Linear):
                needed.update(op.inputs if isinstance(op, Elementwise) else op.inputs[:1])
    return found


def _with_rows(plan: Plan, rows: slice | NDArray[np.intp]) -> Plan:
    """The last matrices keep only these rows, and the ops after them become as narrow."""
    width = len(np.arange(plan.output.width)[rows])
    renamed: dict[Value, Value] = {op.out: flat(width) for op in _from_last_matrices(plan)}

    def narrowed(op: Op) -> Op:
        if isinstance(op, Linear):
            weight = replace(
                op.weight, shape=(width, op.weight.shape[1]), data=op.weight.data[rows]
            )
            op = replace(op, weight=weight, bias=None if op.bias is None else op.bias[rows])
        # The few rows are a new matrix, which no device holds.
        return replace(op.reading(renamed), out=renamed[op.out], on_device=False)

    ops = (narrowed(op) if op.out in renamed else op for op in plan.ops)
    return replace(plan, ops=tuple(ops), output=renamed[plan.output])
