"""Places a plan's last layers on a device.

Both sides compute the same bits, so a placement decides only the speed and where memory is used.
"""

from dataclasses import replace

from ember.plan.plan import Plan
from ember.plan.values import Cache


def offloaded(plan: Plan, n_layers: int) -> Plan:
    """Marks the last `n_layers` layers and the output head as the device's.

    What comes before the first layer stays on the host: an embedding reads one row of a large
    table, and RoPE's angles need float64, which many GPUs lack. A cache is never moved, so one that
    a `cpu_only` op reads keeps all of its ops on the host.
    """
    layers = [op.layer for op in plan.ops]
    first = layers.index(plan.info.n_layers - n_layers)
    on_cpu = {x.state for op in plan.ops if op.cpu_only for x in op.inputs if x.state}
    marked = (
        op.but(on_device=not op.cpu_only and on_cpu.isdisjoint(x.state for x in op.inputs))
        for op in plan.ops[first:]
    )
    return replace(plan, ops=(*plan.ops[:first], *marked))


def on_host(plan: Plan) -> Plan:
    return replace(plan, ops=tuple(op.but(on_device=False) for op in plan.ops))


def caches_on(plan: Plan, device: bool) -> list[Cache]:
    """The caches that one side writes or reads. Gemma 4 can have one on both sides."""
    read = (x for op in plan.ops if op.on_device == device for x in op.inputs)
    return list(dict.fromkeys(x.state for x in read if x.state is not None))
