"""Plans that compute only a part of their output, or a site in its place, with the same bits.

Each row of a matrix gives its own sum, so leaving out other rows changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from ember.plan.ops.columns import PickHeads
from ember.plan.ops.elementwise import SCALE, Elementwise
from ember.plan.ops.gain import Gain
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.own_part import ByOwnPart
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


@contextmanager
def only_logits(plan: Plan, ids: Sequence[int]) -> Iterator[Plan]:
    """Lends a plan whose first logits are those of `ids`. Its other logits are padding.

    Its last matrices are small ones, which are filled here with those tokens' rows. So one
    compiled plan serves any ids, but only one call at a time: a call that finds the plan lent out
    gets another.
    """
    least = min(max(_FEWEST_LOGITS, 1 << (len(ids) - 1).bit_length()), plan.output.width)
    width = len(rows := np.pad(ids, (0, max(0, least - len(ids))), "edge"))
    plans, borrower = (plan.derive(_with_own_rows, width, number) for number in count()), object()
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


def only_own_head(plan: Plan) -> Plan:
    """The plan in which each row computes only the head of its output that its token numbers."""
    count, size = plan.output.shape(0)
    if count == 1:
        return plan
    return _narrowed(plan, size, lambda op: ByOwnPart(op.inputs, op.out, op, count))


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


def _with_own_rows(plan: Plan, width: int, number: int) -> Plan:
    """The last matrices have `width` writable rows. `number` tells such plans apart."""
    rows = np.zeros(width, np.intp)

    def with_few_rows(op: Linear) -> Op:
        weight = replace(op.weight, shape=(width, op.weight.shape[1]), data=op.weight.data[rows])
        return op.but(weight=weight, bias=None if op.bias is None else op.bias[rows])

    return _narrowed(plan, width, with_few_rows)


def _narrowed(plan: Plan, width: int, narrower: Callable[[Linear], Op]) -> Plan:
    """The last matmuls are exchanged for `narrower` ones, and the ops after them get as narrow."""
    renamed: dict[Value, Value] = {op.out: flat(width) for op in _from_last_matrices(plan)}

    def narrowed(op: Op) -> Op:
        new = narrower(op) if isinstance(op, Linear) else op
        # No device holds the few rows as a matrix.
        return new.reading(renamed).but(out=renamed[op.out], on_device=False)

    ops = (narrowed(op) if op.out in renamed else op for op in plan.ops)
    return replace(plan, ops=tuple(ops), output=renamed[plan.output])
