"""A plan with a LoRA adapter: W x becomes W x + factor * up (down x), and W stays as it is."""

from dataclasses import field, replace

from ember.errors import EmberError
from ember.formats.lora.adapter import EMBEDDING, HEAD, Adapter, Update, stored_as
from ember.formats.tensors import Tensor
from ember.plan.ops.elementwise import ADD, SCALE, Elementwise
from ember.plan.ops.embed import Embed
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import Op, Stages
from ember.plan.plan import Plan
from ember.plan.transforms.fuse_updates import with_fused_updates
from ember.plan.values import Value, flat, like

_LARGEST_FACTOR = 1e30


class _LowRank(Linear):
    """One of an update's two matrices. It has no `name`, since it is none of the model's own."""

    label: str = field(kw_only=True)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return self.label, "MatMul"


def adapted(plan: Plan, adapter: Adapter) -> Plan:
    """The plan with the adapter's updates. Each new op runs on the side of its matrix."""
    _check_fit(plan, adapter := with_fused_updates(adapter, plan))
    writer = _Writer()
    for op in plan.ops:
        update = adapter.updates.get(_target_of(op))
        writer.add(op, update if update and update.factor else None)
    writer.flush()
    files, adapters = (*plan.other_files, adapter.file), (*plan.adapters, adapter)
    return replace(plan, ops=tuple(writer.ops), other_files=files, adapters=adapters)


def _target_of(op: Op) -> str:
    """The name of any update for this op. A head that shares the embedding is adapted apart."""
    if isinstance(op, Embed) and op.name:
        return op.table.name
    if isinstance(op, Linear) and op.name:
        return HEAD if op.weight.name == EMBEDDING else op.weight.name
    return ""


def _unused_matrices(plan: Plan) -> set[str]:
    """A layer that shares another's cache reads no keys or values of its own.

    A checkpoint may still have their matrices, and so an adapter, whether the file does or not.
    """
    assert plan.file is not None
    keys, n_layers = plan.file.metadata.under(plan.info.architecture), plan.info.n_layers
    layers = range(n_layers - keys.integer("attention.shared_kv_layers", 0, minimum=0), n_layers)
    return {f"blk.{layer}.attn_{part}.weight" for layer in layers for part in "kv"}


def _check_fit(plan: Plan, adapter: Adapter) -> None:
    assert plan.file is not None
    if not adapter.updates:
        raise EmberError(f"{adapter.path} holds no matrices of an adapter")
    readers, unused = {_target_of(op): op for op in plan.ops}, _unused_matrices(plan)
    for name, update in adapter.updates.items():
        own = stored_as(name, plan.file.tensors)
        if own is None and name in unused and update.shape[1] == plan.info.hidden_size:
            continue
        if own is not None and name not in readers and name not in unused:
            raise EmberError(
                f"{adapter.path} adapts {name}, which ember cannot do: it adapts only the matrices "
                "of plain projections and of embeddings"
            )
        if own is None or (1, *own.shape)[-2:] != update.shape:  # One row may be a vector.
            found = f"has the shape {own.shape}" if own else "is missing"
            raise EmberError(
                f"{adapter.path} is for another base model: it adapts a {name} of the shape "
                f"{update.shape}, but in {plan.file.path} that {found}"
            )
        if name in readers and isinstance(readers[name], Embed) != update.is_for_table:
            raise EmberError(
                f"{adapter.path} has its matrices for {name} in a form that does not fit"
            )
        if not abs(update.factor) < _LARGEST_FACTOR:
            raise EmberError(
                f"{adapter.path}: the factor for {name}, {update.factor:g}, is too large"
            )


class _Writer:
    """Rewrites ops with their updates, in an order that keeps the waves few.

    Neighbouring matmuls, such as q, k and v, run in one wave. Their updates are held back until
    `flush`, so that all the `down` products share a wave, and then all the `up` products.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._downs: dict[tuple[Tensor, tuple[Value, ...]], Op] = {}
        self._ups: list[Op] = []
        self._sums: list[Op] = []

    def flush(self) -> None:
        self.ops += [*self._downs.values(), *self._ups, *self._sums]
        self._downs, self._ups, self._sums = {}, [], []

    def add(self, op: Op, update: Update | None) -> None:
        if not isinstance(op, Linear) or any(held.out in op.inputs for held in self._sums):
            self.flush()
        if update is None:
            self.ops.append(op)
            return
        self.ops.append(base := op.but(out=like(op.out)))
        change = self._change(base, update)
        if update.factor != 1:
            self._sums.append(
                _beside(op, Elementwise((change,), like(change), SCALE, update.factor))
            )
            change = self._sums[-1].out
        self._sums.append(_beside(op, Elementwise((base.out, change), op.out, ADD)))

    def _change(self, op: Op, update: Update) -> Value:
        low, up = flat(update.up.shape[1]), update.up
        if isinstance(op, Embed):
            down: Op = Embed((), low, update.down, op.by)
        else:
            assert isinstance(op, Linear)
            down = _LowRank(op.inputs, low, update.down, None, label="lora_a")
            up = up.rows(op.weight.first_row, op.weight.first_row + op.out.width)
        # The parts of a fused matrix share one product with `down`.
        down = self._downs.setdefault((update.down, op.inputs), _beside(op, down))
        self._ups.append(_beside(op, _LowRank((down.out,), like(op.out), up, None, label="lora_b")))
        return self._ups[-1].out


def _beside(op: Op, new: Op) -> Op:
    return new.but(layer=op.layer, on_device=op.on_device)


def before_adapters(plan: Plan, op: Op) -> Op:
    """The model's own matmul, if `op` adds an adapter's update to one, and else `op`."""
    found = op
    while isinstance(found, Elementwise) and found.formula is ADD:
        found = plan.makers[found.inputs[0]]
    return found if any(_target_of(found) in each.updates for each in plan.adapters) else op
