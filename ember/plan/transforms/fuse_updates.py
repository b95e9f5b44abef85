"""An adapter may name q, k and v apart, where the model's file holds them in one matrix."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.lora.adapter import Adapter, Update
from ember.formats.tensors import TENSOR_TYPES, Tensor
from ember.plan.ops.linear import Linear
from ember.plan.plan import Plan

#: Parts that are still one matrix in a file without fusion.
_STORED_TOGETHER = dict.fromkeys(("ssm_q", "ssm_k", "ssm_v"), "attn_qkv")


def with_fused_updates(adapter: Adapter, plan: Plan) -> Adapter:
    """The updates of a matrix's parts become one, with the sum of their ranks."""
    assert plan.file is not None
    parts: dict[str, dict[str, list[Tensor]]] = {}
    for op in plan.ops:
        if isinstance(op, Linear) and op.part:
            name = f"blk.{op.layer}.{_STORED_TOGETHER.get(op.part, op.part)}.weight"
            if name in adapter.updates and name not in plan.file.tensors:
                parts.setdefault(op.weight.name, {}).setdefault(name, []).append(op.weight)
    updates = dict(adapter.updates)
    for whole, pieces in parts.items():
        if whole in updates:
            raise EmberError(f"{adapter.path} adapts both {whole} and its part {min(pieces)}")
        placed = []
        for name, rows in pieces.items():
            update, shape = updates.pop(name), (sum(x.shape[0] for x in rows), rows[0].shape[1])
            if update.shape != shape or update.is_for_table:
                raise EmberError(
                    f"{adapter.path} is for another base model: it adapts a {name} of the shape "
                    f"{update.shape}, but in {plan.file.path} that has the shape {shape}"
                )
            placed.append((rows[0].first_row, update))
        updates[whole] = _joined(whole, plan.file.tensors[whole].shape[0], placed)
    return replace(adapter, updates=updates) if parts else adapter


def _joined(name: str, n_rows: int, placed: list[tuple[int, Update]]) -> Update:
    """Each update starts at its row. Its `up` is scaled by its share of the largest factor."""
    factor = max(abs(update.factor) for _, update in placed)
    downs, ups = [], []
    for first, update in placed:
        own = update.up.dequantize(slice(None)) * np.float32(update.factor / (factor or 1))
        ups.append(np.pad(own, ((first, n_rows - first - len(own)), (0, 0))))
        downs.append(update.down.dequantize(slice(None)))
    return Update(_tensor(name, np.vstack(downs)), _tensor(name, np.hstack(ups)), factor, False)


def _tensor(name: str, values: NDArray[np.float32]) -> Tensor:
    return Tensor(name, TENSOR_TYPES[0], values.shape, values.view(np.uint8))
