"""Plans that compute a part of their output. Each row of a matrix has its own sum, so bits stay."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.values import Value, flat


def select_logits(plan: Plan, ids: tuple[int, ...]) -> Plan:
    """Only these tokens' logits."""
    return _with_rows(plan, np.array(ids))


def select_head(plan: Plan, head: int) -> Plan | None:
    """Only one head, of a plan that ends at queries, keys or values. None if a norm joins them."""
    _, size = plan.output.shape(0)
    if any(isinstance(op, Norm) and op.group > size for op in _from_last_matrix(plan)):
        return None
    return _with_rows(plan, slice(head * size, (head + 1) * size))


def _from_last_matrix(plan: Plan) -> list[Op]:
    maker = {op.out: op for op in plan.ops}
    chain = [maker[plan.output]]
    while not isinstance(chain[0], Linear):
        chain.insert(0, maker[chain[0].inputs[0]])
    return chain


def _with_rows(plan: Plan, rows: slice | NDArray[np.intp]) -> Plan:
    """The last matrix keeps only these rows, and the ops after it become as narrow."""
    chain = _from_last_matrix(plan)
    last = chain[0]
    assert isinstance(last, Linear)
    data = last.weight.data[rows]
    weight = replace(last.weight, shape=(len(data), last.weight.shape[1]), data=data)
    bias = None if last.bias is None else last.bias[rows]
    renamed: dict[Value, Value] = {op.out: flat(len(data)) for op in chain}

    def narrowed(op: Op) -> Op:
        op = replace(last, weight=weight, bias=bias) if op is last else op
        # The few rows are a new matrix, which no device holds.
        return replace(op.reading(renamed), out=renamed[op.out], on_device=False)

    ops = (narrowed(op) if op.out in renamed else op for op in plan.ops)
    return replace(plan, ops=tuple(ops), output=renamed[plan.output])
