"""The part of a plan that makes one site's value of another's, a row at a time."""

from dataclasses import replace

from ember.errors import EmberError
from ember.plan.ops.embed import Embed
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite, Given
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Value


def between(plan: Plan, start: Site, end: Site) -> Plan:
    first, output = plan.at[start], plan.at[end].out
    needed, kept = {output}, list[Op]()
    for op in reversed(plan.ops):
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
