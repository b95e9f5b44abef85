"""Parts a plan with gradients into a forward pass that keeps values, and later backward passes."""

from dataclasses import replace
from typing import Any

from ember.plan.ops.attention import Attention
from ember.plan.ops.kept import Keep, Recall, Slot
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import Backward, with_gradients
from ember.plan.values import Value, flat, like


def recalled(site: Site) -> Site:
    """The caller must stop here and write the values back, so that a pass has room for any experts
    that an edit of `site` has added."""
    return Site(f"{site} recalled")


class Taping(Plan, kw_only=True):
    """A forward plan that writes a record for each row."""

    #: The plan that it was made of.
    plain: Plan
    edited: frozenset[Site]
    slots: dict[Value, Slot]
    #: The values that only the chosen rows have. They end the record.
    narrow: frozenset[Value]
    #: For each op that a backward rule would compute again from a cache, the value that is kept.
    repeats: dict[object, Value]
    #: The floats in a record: for any row, for each key that it sees, and more for a chosen row.
    sizes: tuple[int, int, int]


def _repeat_key(op: Op) -> object:
    """What identifies an op that reads a cache, which no backward pass has. Others get None."""
    return (type(op), op.inputs, op.cap) if isinstance(op, Attention) else None


def taping(plan: Plan, sites: frozenset[Site], edited: frozenset[Site]) -> Taping:
    """Keeps the values of `sites`, and all that a backward pass between any of them reads."""
    backward = with_gradients(plan, Backward(sites, edited, seeded=sites)).ops[len(plan.ops) :]
    repeats = {_repeat_key(op): op.out for op in plan.ops if _repeat_key(op)}
    read = {x for op in backward if not _repeat_key(op) for x in op.inputs}
    wanted = read | {plan.at[site].out for site in sites}
    wanted.update(plan.at[site].inputs[0] for site in edited)
    extra: dict[tuple[Value, ...], Op] = {}
    for op in filter(_repeat_key, backward):
        if (key := _repeat_key(op)) not in repeats:
            repeats[key], extra[op.inputs] = op.out, op
        wanted.add(repeats[key])

    forward = [each for op in plan.ops for each in (op, extra.get(op.inputs)) if each]
    narrow = {op.out for op in plan.at.values() if op.chosen_only}
    first_of: dict[Value, Value] = {}  # A site that nobody edits is its input, and shares its slot.
    for op in forward:
        if isinstance(op, AtSite) and op.site not in edited and op.site in plan.at:
            first_of[op.out] = first_of.get(op.inputs[0], op.inputs[0])
        if not narrow.isdisjoint(op.inputs):
            narrow.add(op.out)
    narrow.update(op.inputs[0] for op in plan.at.values() if op.chosen_only)
    stored = {first_of.get(x, x) for x in wanted}
    slots, sizes = _laid_out([op.out for op in forward if op.out in stored], narrow)
    ops: list[Op] = []
    for op in forward:
        ops.append(op)
        if op.out in slots:
            ops.append(Keep((op.out,), flat(0), slots[op.out], op.out in narrow))
    slots |= {x: slots[first] for x, first in first_of.items() if first in slots}
    fields: dict[str, Any] = {name: getattr(plan, name) for name in Plan.__dataclass_fields__}
    fields["ops"] = tuple(ops)
    return Taping(
        **fields,
        plain=plan,
        edited=edited,
        slots=slots,
        narrow=frozenset(narrow),
        repeats=repeats,
        sizes=sizes,
    )


def _laid_out(
    values: list[Value], narrow: set[Value]
) -> tuple[dict[Value, Slot], tuple[int, int, int]]:
    slots, offset, by_key, ends = {}, 0, 0, []
    for kind in ((False, False), (True, False), (False, True)):
        for x in (x for x in values if (x.by_key, x in narrow) == kind):
            slots[x] = Slot(offset, by_key)
            offset, by_key = (offset, by_key + x.width) if x.by_key else (offset + x.width, by_key)
        ends.append(offset)
    return slots, (ends[0], by_key, offset - ends[0])


def from_the_tape(tape: Taping, backward: Backward) -> Plan:
    """The backward ops alone. Each forward value is recalled just before it is first read."""
    plan, ops, copies = tape.plain, list[Op](), dict[Value, Value]()
    routed = {plan.at[site].out: site for site in tape.edited if site.stage == "expert_weights"}

    def recall(x: Value) -> Value:
        ops.append(Recall((), like(x), tape.slots[x], x in tape.narrow))
        if x in routed:
            ops.append(AtSite((ops[-1].out,), like(x), recalled(routed[x])))
        return ops[-1].out

    repeated: dict[Value, Value] = {}
    for op in with_gradients(plan, backward).ops[len(plan.ops) :]:
        if key := _repeat_key(op):
            repeated[op.out] = tape.repeats[key]
            continue
        for x in op.inputs:
            if (kept := repeated.get(x, x)) in tape.slots and x not in copies:
                copies[x] = recall(kept)
        ops.append(op.reading(copies))
    nothing = Recall((), flat(0), Slot(0, 0))  # All the results are sites.
    return replace(plan, ops=(*ops, nothing), output=nothing.out)
