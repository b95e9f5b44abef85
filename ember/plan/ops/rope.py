"""Rotary position embeddings."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ember.plan.ops.op import Kernel, Op, Shares, Stages, Tape
from ember.plan.values import Doubles, Indices, Rows, Value, like

Pairing = Literal["adjacent", "halves"]


@dataclass(frozen=True, eq=False)
class Angles(Op):
    """The cosines, then the sines, of position times `quarter_turns` times pi / 2."""

    quarter_turns: Doubles

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        angles = np.outer(rows.positions, self.quarter_turns * (np.pi / 2))
        return np.hstack([np.cos(angles), np.sin(angles)])

    def kernel(self) -> Kernel:
        return Kernel("angles", weight=self.quarter_turns)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return "rope_angles", "RoPE"


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """Turns each head's pairs, (2i, 2i + 1) or (i, i + half), by its second input's angles."""

    pairing: Pairing

    in_place = True

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, angles = inputs
        half = angles.shape[1] // 2
        cosine, sine = angles[:, None, :half], angles[:, None, half:]
        pair = np.arange(half)
        adjacent = self.pairing == "adjacent"
        first, second = (2 * pair, 2 * pair + 1) if adjacent else (pair, pair + half)
        heads = x.reshape(len(x), -1, 2 * half)
        out = np.empty_like(heads)
        out[..., first] = heads[..., first] * cosine - heads[..., second] * sine
        out[..., second] = heads[..., first] * sine + heads[..., second] * cosine
        return out.reshape(x.shape)

    def backward(self, tape: Tape, gradient: Value) -> Shares:
        """Turn back by the same angles."""
        x, angles = self.inputs[0], tape.maker_of(self.inputs[1])
        assert isinstance(angles, Angles)
        opposite = tape.record(Angles((), like(angles.out), -angles.quarter_turns))
        return [(x, tape.record(replace(self, inputs=(gradient, opposite), out=like(x))))]

    def kernel(self) -> Kernel:
        return Kernel(f"rope_{self.pairing}", group=self.inputs[1].width)

    def flops(self, positions: Indices) -> int:
        return 3 * self.out.width * len(positions)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return f"rope_{stages[self.out][0]}" if self.out in stages else "rope", "RoPE"
