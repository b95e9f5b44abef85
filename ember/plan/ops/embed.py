"""Looking up embeddings."""

from typing import Literal

import numpy as np

from ember.formats.tensors import Tensor
from ember.plan.ops.op import Kernel, Op, Stages
from ember.plan.values import Doubles, Rows


class Embed(Op):
    """A row of `table`."""

    table: Tensor
    by: Literal["token", "position"]

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        index = rows.tokens if self.by == "token" else rows.positions
        return self.table.dequantize(index).astype(np.float64)

    def kernel(self) -> Kernel:
        return Kernel(f"embed_{self.by}", matrix=self.table)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return "embedding" if self.name == "token_embd" else self.name, "Embedding"
