"""A plan that computes only some tokens' logits."""

from dataclasses import replace

import numpy as np

from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op
from ember.plan.plan import Plan
from ember.plan.values import Value, flat


def select_logits(plan: Plan, ids: tuple[int, ...]) -> Plan:
    """The output head keeps only these tokens' rows. Each row's sum is its own, so bits stay."""
    maker = {op.out: op for op in plan.ops}
    head = maker[plan.output]
    while not isinstance(head, Linear):  # Past the site, and any soft cap.
        head = maker[head.inputs[0]]
    at, rows = plan.ops.index(head), np.array(ids)
    shape = len(ids), head.weight.shape[1]
    weight = replace(head.weight, shape=shape, data=head.weight.data[rows])
    bias = None if head.bias is None else head.bias[rows]
    renamed: dict[Value, Value] = {}
    tail: list[Op] = []
    for op in (replace(head, weight=weight, bias=bias), *plan.ops[at + 1 :]):
        renamed[op.out] = flat(len(ids), "token")
        # The few rows are a new matrix, which no device holds.
        tail.append(replace(op.reading(renamed), out=renamed[op.out], on_device=False))
    return replace(plan, ops=(*plan.ops[:at], *tail), output=renamed[plan.output])
