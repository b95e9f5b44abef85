"""A plan that starts at a site, from values that an earlier run left."""

from dataclasses import replace

from ember.plan.ops.op import Op
from ember.plan.ops.routing import Choose
from ember.plan.ops.site import AtSite, Given
from ember.plan.ops.streams import Constant, WeightedSum
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Axis, Value


def can_resume_at(plan: Plan, site: Site) -> bool:
    """A site can be given if it has every row, and its rows have one width in every pass."""
    return site in plan.at and not plan.at[site].out.by_key and not plan.at[site].chosen_only


def resume_at(plan: Plan, start: Site) -> Plan:
    """The sites up to `start` become inputs, and the ops that only led to them are dropped.

    `given` of the result lists the inputs that are really read. What else it needs is computed
    again from the tokens, such as RoPE's angles, or from given sites, such as a cache write.
    """
    earlier = plan.sites[: plan.sites.index(start) + 1]
    inputs = {site for site in earlier if can_resume_at(plan, site)}
    # A later site need not lead to the output, as a layer's query does not to its value.
    later = (plan.at[site].out for site in plan.sites[len(earlier) :])
    needed, kept = {plan.output, *later}, list[Op]()
    for op in reversed(plan.ops):
        if op.out not in needed:
            continue
        if isinstance(op, AtSite) and op.site in inputs:
            op = Given((), op.out, op.site, layer=op.layer, on_device=op.on_device)
        needed.update(op.inputs)
        kept.append(op)
    return replace(plan, ops=tuple(reversed(kept)))


def with_fewer_streams(head: Plan, count: int) -> Plan:
    """A plan that begins with a weighted sum of shelved streams, for when only `count` exist."""
    ops, n_streams = list(head.ops), head.ops[0].out.n_streams
    new: dict[Value, Value] = {}
    for at, op in enumerate(head.ops):
        op = op.reading(new)
        if isinstance(op, WeightedSum):
            ops[at] = op
            break
        if not isinstance(op, Constant):
            (name, size), *others = op.out.axes
            new[op.out] = Value((Axis(name, (size or 0) // n_streams * count), *others))
            op = op.but(out=new[op.out])
        ops[at] = op.but(count=count) if isinstance(op, Choose) else op
    return replace(head, ops=tuple(ops))
