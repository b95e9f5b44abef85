"""Copies values wherever they cross between the host and a device."""

from collections.abc import Iterator
from itertools import groupby

from ember.backends.schedule import Look
from ember.plan.ops.op import Op
from ember.plan.ops.site import Given
from ember.plan.values import Value


class Move(Op):
    """Copies its input to the device or, if it is not `on_device`, back. `out` is its input."""


def with_moves(ops: list[Op], output: Value) -> list[Op]:
    """Before each run of ops on one side, insert Moves for what it reads from the other side.

    Given values start on the host, and the output ends there.
    """
    if not any(op.on_device for op in ops):
        return ops
    on_device: dict[Value, bool] = {}
    placed: list[Op] = []
    for device, members in groupby(_on_their_sides(ops, output), lambda op: op.on_device):
        run = list(members)
        made = {op.out for op in run if not isinstance(op, Look | Given)}
        for x in dict.fromkeys(x for op in run for x in op.operands):
            if x not in made and on_device.get(x, False) != device:
                placed.append(Move((x,), x, on_device=device))
                on_device[x] = device
        on_device.update(dict.fromkeys(made, device))
        placed += run
    if on_device.get(output):
        placed.append(Move((output,), output))
    return placed


def _on_their_sides(ops: list[Op], output: Value) -> Iterator[Op]:
    """The ops, with each Look placed on the side of the op before it, so that it forces no Move.

    A cache is never moved. If the device reads one that the host writes, it repeats that write.
    """
    read_on_device = {x for op in ops if op.on_device for x in op.inputs if x.state}
    device, writes = False, list[Op]()
    for op in ops:
        if isinstance(op, Look | Given):
            yield op.but(on_device=device and op.out is not output)
            continue
        if device := op.on_device:
            yield from writes
            writes = []
        elif op.out in read_on_device:
            writes.append(op.but(on_device=True))
        yield op
