"""Writes a lowered op as the native `Step` of _step.pxd."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ember.formats.tensors import Tensor
from ember.plan import ops
from ember.backends.lowering import Attend, Quantize, Rows, Step

Fields = dict[str, float]

_UNUSED: Fields = {
    "out": 0,
    "x": 0,
    "y": 0,
    "width": 0,
    "x_width": 0,
    "offset": 0,
    "weight": 0,
    "weight_type": 0,
    "row_bytes": 0,
    "packed": 0,
    "bias": 0,
    "head_dim": 0,
    "n_kv_heads": 0,
    "window": 0,
    "constant": 0,
}


def address(array: NDArray[np.generic] | None) -> int:
    return 0 if array is None else array.ctypes.data


def _matrix(tensor: Tensor) -> Fields:
    return {
        "weight": address(tensor.data),
        "weight_type": tensor.type.id,
        "row_bytes": tensor.data.shape[1],
    }


def _kernel(op: ops.Op) -> tuple[str, Fields]:
    match op:
        case ops.Embed():
            return f"embed_{op.by}", _matrix(op.table)
        case Quantize():
            return "quantize", {}
        case ops.Linear():
            return "matmul", _matrix(op.weight) | {"bias": address(op.bias)}
        case ops.Norm():
            return "layer_norm" if op.centered else "rms_norm", {
                "weight": address(op.weight),
                "bias": address(op.bias),
                "head_dim": op.group,
                "constant": op.eps,
            }
        case ops.Angles():
            return "angles", {"weight": address(op.quarter_turns)}
        case ops.Rope():
            return f"rope_{op.pairing}", {"head_dim": op.inputs[1].width}
        case ops.Elementwise():
            return op.formula, {"constant": op.constant}
        case ops.Columns():
            return "columns", {"offset": op.start}
        case ops.Store():
            return "store", {}
        case ops.Pattern():
            name = "attend" if isinstance(op, Attend) else "pattern"
            return name, {"window": op.window if op.causal else -1, "constant": op.scale}
        case ops.Mix():
            return "mix", {"window": op.window if op.causal else -1}
    raise AssertionError(f"no kernel for {op}")


def encode_step(
    step: Step,
    buffer_of: Mapping[ops.Value, int],
    cache_offsets: Mapping[ops.Cache, int],
    kernel_addresses: Mapping[str, tuple[int, int]],
    packed: Mapping[Tensor, NDArray[np.uint8]],
    fast: bool,
) -> Fields:
    op = step.op
    name, particular = _kernel(op)
    fields = _UNUSED | particular | {"fast": fast}
    fields["run"], fields["count"] = kernel_addresses[name]
    fields["logit_rows_only"] = step.rows is Rows.WITH_LOGITS
    fields.update(zip("xy", (buffer_of[value] for value in op.inputs), strict=False))
    if op.inputs:
        fields["x_width"] = op.inputs[0].width
    if isinstance(op, ops.Compute):
        fields.update(out=buffer_of[op.out], width=op.out.width)
    if isinstance(op, ops.Linear):
        fields["packed"] = address(packed.get(op.weight))
    if isinstance(op, ops.Store | ops.CacheRead):
        cache = op.cache
        fields.update(
            offset=cache_offsets[cache], head_dim=cache.head_dim, n_kv_heads=cache.n_kv_heads
        )
    return fields
