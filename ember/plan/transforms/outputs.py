"""Plans that compute only a part of their output, with the same bits.

Each row of a matrix gives its own sum, so leaving out other rows changes nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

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

_FEWEST_LOGITS = 32
_lent: dict[Plan, object] = {}


@contextmanager
def only_logits(plan: Plan, ids: Sequence[int]) -> Iterator[Plan]:
    """Lends a plan whose first logits are those of `ids`. Its other logits are padding.

    The plan's output head is a small matrix, which is filled here with the rows of these tokens.
    So one compiled plan serves any tokens, but only one call at a time: a call that finds the plan
    lent out gets another.
    """
    width = min(max(_FEWEST_LOGITS, 1 << (len(ids) - 1).bit_length()), plan.output.width)
    rows, borrower = np.pad(ids, (0, max(0, width - len(ids))), "edge"), object()
    plans = (plan.derive(_with_own_head, len(rows), number) for number in count())
    narrow = next(each for each in plans if _lent.setdefault(each, borrower) is borrower)
    try:
        for whole, own in zip(_from_last_matrices(plan), _from_last_matrices(narrow), strict=True):
            if isinstance(whole, Linear) and isinstance(own, Linear):
                own.weight.data[...] = whole.weight.data[rows]
                if whole.bias is not None and own.bias is not None:
                    own.bias[...] = whole.bias[rows]
        yield narrow
    finally:
        del _lent[narrow]


def _with_own_head(plan: Plan, width: int, number: int) -> Plan:
    """A plan with a writable head of `width` rows. `number` tells such plans apart."""
    return _with_rows(plan, np.zeros(width, np.intp))


def can_select_head(plan: Plan) -> bool:
    """For a plan that ends at heads: whether one head can be computed without the others."""
    _, size = plan.output.shape(0)
    return not any(
        isinstance(op, PickHeads | Decay) or (isinstance(op, Norm) and op.group > size)
        for op in _from_last_matrices(plan)
    )


def select_head(plan: Plan, head: int) -> Plan:
    _, size = plan.output.shape(0)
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
