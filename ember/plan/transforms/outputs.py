"""Plans that compute only a part of their output, or a site in its place, with the same bits.

Each row of a matrix gives its own sum, so leaving out other rows changes nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.columns import PickHeads
from ember.plan.ops.elementwise import SCALE, Elementwise
from ember.plan.ops.gain import Gain
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.recurrences import Decay
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Value, flat

_FEWEST_LOGITS = 32
_lent: dict[Plan, object] = {}


def ending_at(plan: Plan, site: Site, last: Site | None = None) -> Plan:
    """The plan whose output is a site's flat row, as any edits there leave it.

    The later ops stay, and lowering drops them unless someone listens there or the pass keeps its
    caches. Those after the site `last` go for good. The output is a copy, because a later site may
    edit the same memory.
    """
    op = plan.at[site]
    assert not op.out.by_key, "a row with an axis of keys has no fixed width"
    copy = Elementwise(
        (op.out,), flat(op.out.width), SCALE, 1.0, layer=op.layer, on_device=op.on_device
    )
    after, end = plan.ops.index(op) + 1, plan.ops.index(plan.at[last]) + 1 if last else None
    return replace(plan, ops=(*plan.ops[:after], copy, *plan.ops[after:end]), output=copy.out)


def only_logits(plan: Plan, ids: Sequence[int]) -> AbstractContextManager[Plan]:
    """Lends a plan whose first logits are those of `ids`. Its other logits are padding."""
    width = min(max(_FEWEST_LOGITS, 1 << (len(ids) - 1).bit_length()), plan.output.width)
    rows = np.pad(ids, (0, max(0, width - len(ids))), "edge")
    return _only_rows(plan, rows, len(rows))


def only_head(plan: Plan, head: int) -> AbstractContextManager[Plan]:
    """Lends a plan that computes one head of its output."""
    _, size = plan.output.shape(0)
    return _only_rows(plan, slice(head * size, (head + 1) * size), size)


@contextmanager
def _only_rows(plan: Plan, rows: slice | NDArray[np.intp], width: int) -> Iterator[Plan]:
    """The plan's last matrices are small ones, which are filled here with these rows.

    So one compiled plan serves any rows, but only one call at a time: a call that finds the plan
    lent out gets another.
    """
    plans, borrower = (plan.derive(_with_own_head, width, number) for number in count()), object()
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


def can_select_head(plan: Plan) -> bool:
    """Whether a plan that ends at heads can compute one head without the others."""
    _, size = plan.output.shape(0)
    return not any(
        isinstance(op, PickHeads | Decay | Gain) or (isinstance(op, Norm) and op.group > size)
        for op in _from_last_matrices(plan)
    )


def _from_last_matrices(plan: Plan) -> list[Op]:
    """The output's last matmuls, and the ops after them. With an adapter there are several."""
    needed, found = {plan.output}, list[Op]()
    for op in reversed(plan.ops):
        if op.out in needed:
            found.append(op)
            needed.remove(op.out)
            if not isinstance(op, Linear):
                needed.update(op.inputs if isinstance(op, Elementwise) else op.inputs[:1])
            if not needed:
                break
    return found


def _with_own_head(plan: Plan, width: int, number: int) -> Plan:
    """The last matrices have `width` writable rows, and the ops after them become as narrow.

    `number` tells such plans apart.
    """
    rows = np.zeros(width, np.intp)
    renamed: dict[Value, Value] = {op.out: flat(width) for op in _from_last_matrices(plan)}

    def narrowed(op: Op) -> Op:
        if isinstance(op, Linear):
            weight = replace(
                op.weight, shape=(width, op.weight.shape[1]), data=op.weight.data[rows]
            )
            op = op.but(weight=weight, bias=None if op.bias is None else op.bias[rows])
        # The few rows are a new matrix, which no device holds.
        return op.reading(renamed).but(out=renamed[op.out], on_device=False)

    ops = (narrowed(op) if op.out in renamed else op for op in plan.ops)
    return replace(plan, ops=tuple(ops), output=renamed[plan.output])
