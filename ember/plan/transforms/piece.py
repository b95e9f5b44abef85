"""The part of a plan that makes one site's value of another's, a row at a time."""

import math
from dataclasses import replace

from ember.errors import EmberError
from ember.plan.ops.embed import Embed
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op
from ember.plan.ops.own_part import ByOwnPart
from ember.plan.ops.site import AtSite, Given
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Value, flat

_GROUP = 16  # as in simd/types.h


def between(plan: Plan, start: Site, end: Site) -> Plan:
    first, output = plan.at[start], plan.at[end].out
    needed, kept = {output}, list[Op]()
    for op in plan.ops[plan.ops.index(plan.at[end]) :: -1]:
        if op.out not in needed:
            continue
        if op is first:
            op = Given((), op.out, start)
        elif op.out.state or op.carries or op.out.by_key or isinstance(op, Embed):
            raise EmberError(
                f"{end} is no function of {start} alone: it also reads other positions or sites"
            )
        elif isinstance(op, AtSite):
            op = op.but(chosen_only=False)
        needed.remove(op.out)
        needed.update(op.inputs)
        kept.append(op)
        if not needed:
            break
    return replace(plan, ops=tuple(reversed(kept)), output=output)


def up_to(plan: Plan, output: Value) -> Plan:
    """The plan without the ops after the one that makes `output`."""
    end = plan.ops.index(plan.makers[output])
    return replace(plan, ops=plan.ops[: end + 1], output=output)


def fewest_heads(plan: Plan) -> int:
    """For a plan that starts at heads: the fewest whose columns its matmuls can read alone."""
    start = plan.ops[0].out
    (n_heads, size), n_columns = start.shape(0), _GROUP
    for op in plan.ops:
        if start in op.inputs:
            # A last group that lacks rows is copied in whole rows, which would pass the end.
            if not isinstance(op, Linear) or op.out.width % _GROUP:
                return n_heads
            n_columns = math.lcm(n_columns, op.weight.type.block_values)
    count = math.lcm(n_columns, size) // size
    return n_heads if n_heads % count else count


def from_own_heads(plan: Plan, count: int) -> Plan:
    """The plan whose rows each give only `count` heads: the group that the row's token numbers."""
    given, *ops = plan.ops
    n_heads, size = given.out.shape(0)
    if count == n_heads:
        return plan
    x = flat(count * size)
    for at, op in enumerate(ops):
        if isinstance(op, Linear) and given.out in op.inputs:
            ops[at] = ByOwnPart((x,), op.out, op, n_heads // count)
    return replace(plan, ops=(given.but(out=x), *ops))
