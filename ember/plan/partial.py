"""Plans that do part of the work: from a site onwards, or for a few tokens' logits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ember.plan import ops
from ember.plan.ops import Given, Hook, Op, Plan, Value
from ember.plan.sites import Site


def starting_at(plan: Plan, start: Site) -> Plan:
    """Every site up to `start` is given. Lowering then drops what only led to them.

    What is left is recomputed from the tokens, such as RoPE's angles and Gemma 4's per-layer
    inputs. So are the cache writes that later layers read.
    """
    given = set(plan.sites[: plan.sites.index(start) + 1])
    renamed: dict[Value, Value] = {}

    def rewritten() -> Iterator[Op]:
        for op in plan.ops:
            if not (isinstance(op, Hook) and op.site in given):
                yield _reading(op, renamed)
            elif (value := op.inputs[0]).layout == "floats":
                # A new value: whatever read the old one before the site must not see an edit.
                renamed[value] = Value(value.width)
                yield Given((), renamed[value], op.site)

    return Plan(plan.info, tuple(rewritten()), plan.logits)


def with_logits_of(plan: Plan, ids: tuple[int, ...]) -> Plan:
    """The output head keeps only these tokens' rows. Each row's sum is its own, so bits stay."""
    at, rows = plan.ops.index(plan.head), np.array(ids)
    weight = replace(
        plan.head.weight,
        shape=(len(ids), plan.head.weight.shape[1]),
        data=plan.head.weight.data[rows],
    )
    bias = None if plan.head.bias is None else plan.head.bias[rows]
    renamed: dict[Value, Value] = {}
    tail: list[Op] = []
    for op in (replace(plan.head, weight=weight, bias=bias), *plan.ops[at + 1 :]):
        if isinstance(op, ops.Compute):  # The few rows are a new matrix, which no device holds.
            renamed[op.out] = Value(len(ids))
            tail.append(replace(_reading(op, renamed), out=renamed[op.out], on_device=False))
    return Plan(plan.info, (*plan.ops[:at], *tail), renamed[plan.logits])


def _reading(op: ops.AnyOp, renamed: dict[Value, Value]) -> ops.AnyOp:
    if not any(value in renamed for value in op.inputs):
        return op
    return replace(op, inputs=tuple(renamed.get(value, value) for value in op.inputs))
