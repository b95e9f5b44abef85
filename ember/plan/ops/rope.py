"""Rotary position embeddings."""

from typing import Literal

import numpy as np

from ember.plan.ops.op import Kernel, Op, Recorder, Shares, Stages
from ember.plan.values import Doubles, Floats, Rows, Value, like

Pairing = Literal["adjacent", "halves"]


class Angles(Op):
    """The cosines, then the sines, of position times `quarter_turns` times pi / 2.

    With `lengths`, they are multiplied by one of those: the first for the first `period` positions,
    and so on. The last serves all later positions.
    """

    quarter_turns: Doubles
    lengths: Floats | None = None
    period: int = 1

    trace_label = "rope_angles", "RoPE"

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        angles = np.outer(rows.positions, self.quarter_turns * (np.pi / 2))
        out: Doubles = np.hstack([np.cos(angles), np.sin(angles)])
        if self.lengths is not None:
            out *= self.lengths.take(rows.positions // self.period, mode="clip")[:, None]
        return out

    def kernel(self) -> Kernel:
        count = 0 if self.lengths is None else len(self.lengths)
        return Kernel(
            "angles", weight=self.quarter_turns, bias=self.lengths, offset=count, window=self.period
        )


class Rope(Op):
    """Turns each head's pairs, (2i, 2i + 1) or (i, i + half), by its second input's angles.

    If the angles are narrower than a head, the rest of the head passes through.
    """

    pairing: Pairing
    head_dim: int

    in_place = True
    flops_per_value = 3

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        x, angles = inputs
        half = angles.shape[1] // 2
        cosine, sine = angles[:, None, :half], angles[:, None, half:]
        pair = np.arange(half)
        adjacent = self.pairing == "adjacent"
        first, second = (2 * pair, 2 * pair + 1) if adjacent else (pair, pair + half)
        heads = x.reshape(len(x), -1, self.head_dim)
        out = heads.copy()
        out[..., first] = heads[..., first] * cosine - heads[..., second] * sine
        out[..., second] = heads[..., first] * sine + heads[..., second] * cosine
        return out.reshape(x.shape)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        """Turn back by the same angles."""
        x, angles = self.inputs[0], recorder.makers[self.inputs[1]]
        assert isinstance(angles, Angles)
        backwards = angles.but(out=like(angles.out), quarter_turns=-angles.quarter_turns)
        opposite = recorder.record(backwards)
        return [(x, recorder.record(self.but(inputs=(gradient, opposite), out=like(x))))]

    def kernel(self) -> Kernel:
        return Kernel(f"rope_{self.pairing}", group=self.head_dim, offset=self.inputs[1].width)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        return f"rope_{stages[self.out][0]}" if self.out in stages else "rope", "RoPE"
