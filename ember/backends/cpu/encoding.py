"""Writes a task as the native `Step` of _step.pxd."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ember._copies import address
from ember.backends.schedule import Extent, Task
from ember.formats.tensors import Tensor
from ember.plan.values import Cache, Recurrence, Value


def encode_task(
    task: Task,
    buffer_of: Mapping[Value, int],
    state_offsets: Mapping[Cache | Recurrence, int],
    kernel_addresses: Mapping[str, tuple[int, int]],
    packed: Mapping[Tensor, NDArray[np.uint8]],
    fast: bool,
) -> dict[str, float]:
    op, kernel = task.op, task.op.kernel()
    operands, matrix, cache = op.operands, kernel.matrix, kernel.cache
    assert len(operands) <= 2, "a native Step has room for two inputs"
    run, count = kernel_addresses[kernel.name]
    return {
        "run": run,
        "count": count,
        "logit_rows_only": task.extent is Extent.CHOSEN,
        "fast": fast,
        "out": buffer_of.get(op.out, 0),
        "x": buffer_of[operands[0]] if operands else 0,
        "y": buffer_of[operands[-1]] if operands else 0,
        "width": op.out.width,
        "x_width": operands[0].width if operands else 0,
        "offset": state_offsets[state] if (state := cache or op.carries) else kernel.offset,
        "weight": address(matrix.data if matrix else kernel.weight),
        "weight_type": matrix.type.id if matrix else 0,
        "row_bytes": matrix.data.shape[1] if matrix else 0,
        "packed": address(packed.get(matrix)) if matrix else 0,
        "grid": address(matrix.type.grid) if matrix else 0,
        "factor": address(matrix.factors) if matrix else 0,
        "bias": address(kernel.bias),
        "head_dim": kernel.group,
        "n_kv_heads": cache.n_kv_heads if cache else kernel.n_kv_heads,
        "window": kernel.window,
        "constant": kernel.constant,
        "cap": kernel.cap,
        "slots": op.out.slots,
    }
