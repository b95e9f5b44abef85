"""Places a plan's last layers on a device, and copies values wherever they cross to the other side.

Both sides compute the same bits, so a placement decides only the speed and where memory is used.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from ember.plan import ops
from ember.plan.ops import Given, Hook, Op, Plan, Value


@dataclass(frozen=True, eq=False)
class Move(Op):
    """Copies its input to the device or, if it is not `on_device`, back to the host."""


def offloaded(plan: Plan, n_layers: int) -> Plan:
    """Marks the last `n_layers` layers and the output head as the device's.

    What comes before the first layer stays on the host: an embedding reads one row of a large
    table, and RoPE's angles need float64, which many GPUs lack.
    """
    layers = [op.layer for op in plan.ops]
    first = layers.index(plan.info.n_layers - n_layers)
    marked = (replace(op, on_device=True) for op in plan.ops[first:])
    return replace(plan, ops=(*plan.ops[:first], *marked))


def on_host(plan: Plan) -> Plan:
    return replace(plan, ops=tuple(replace(op, on_device=False) for op in plan.ops))


def caches_on(plan: Plan, device: bool) -> list[ops.Cache]:
    """The caches that one side writes or reads. Gemma 4 can have one on both sides."""
    users = (op for op in plan.ops if isinstance(op, ops.Store | ops.CacheRead))
    return list(dict.fromkeys(op.cache for op in users if op.on_device == device))


def with_moves(plan: Plan) -> Plan:
    """Before each run of ops on one side, moves what the run reads from the other side.

    Given values start on the host, and the result ends there.
    """
    if not any(op.on_device for op in plan.ops):
        return plan
    on_device: dict[Value, bool] = {}
    placed: list[Op] = []
    for device, members in groupby(_on_their_sides(plan), lambda op: op.on_device):
        run = list(members)
        made = {op.out for op in run if isinstance(op, ops.Compute) and not isinstance(op, Given)}
        for value in dict.fromkeys(value for op in run for value in op.inputs):
            if value not in made and on_device.get(value, False) != device:
                placed.append(Move((value,), on_device=device))
                on_device[value] = device
        on_device.update(dict.fromkeys(made, device))
        placed += run
    if on_device.get(plan.logits):
        placed.append(Move((plan.logits,)))
    return replace(plan, ops=tuple(placed))


def _on_their_sides(plan: Plan) -> Iterator[Op]:
    """A site is on the side of the op before it, so that one which is off moves nothing."""
    shared, device = caches_on(plan, device=True), False
    stores: list[Op] = []  # of the host's caches that the device reads, and so must write too
    for op in plan.ops:
        if isinstance(op, Hook | Given):
            yield replace(op, on_device=device and plan.logits not in op.inputs)
            continue
        if device := op.on_device:
            yield from stores
            stores = []
        elif isinstance(op, ops.Store) and op.cache in shared:
            stores.append(replace(op, on_device=True))
        yield op
