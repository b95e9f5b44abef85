"""RMS norm and LayerNorm."""

import numpy as np

from ember.plan.ops.op import Kernel, Op, Recorder, Shares, Stages
from ember.plan.values import Doubles, Floats, Rows, Value, like


class Norm(Op):
    """RMS norm over each `group` values. Centered first, over the whole row, it is LayerNorm."""

    group: int
    eps: float
    centered: bool
    weight: Floats | None
    bias: Floats | None

    in_place = True
    freezes = True
    flops_per_value = 4

    def _grouped(self, x: Doubles) -> Doubles:
        groups = x.reshape(-1, self.group)
        return groups - groups.mean(axis=1, keepdims=True) if self.centered else groups

    def _scale(self, x: Doubles) -> Doubles:
        scale: Doubles = np.sqrt(np.mean(self._grouped(x) ** 2, axis=1, keepdims=True) + self.eps)
        return scale

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        [x] = inputs
        groups = self._grouped(x) / self._scale(x)
        if self.weight is not None:
            groups *= self.weight
        if self.bias is not None:
            groups += self.bias
        return groups.reshape(x.shape)

    def backward(self, recorder: Recorder, gradient: Value) -> Shares:
        [x] = self.inputs
        op = NormGradient((x, gradient), like(x), self, recorder.holds_norms)
        return [(x, recorder.record(op))]

    def pull_back(self, direction: Doubles, x: Doubles | None) -> Doubles:
        """The norm's scale is held at what `x` gives."""
        assert x is not None
        groups = direction.reshape(-1, self.group)
        if self.weight is not None:
            groups = groups * self.weight
        return (self._grouped(groups) / self._scale(x)).reshape(direction.shape)

    def kernel(self) -> Kernel:
        name = "layer_norm" if self.centered else "rms_norm"
        return Kernel(name, weight=self.weight, bias=self.bias, group=self.group, constant=self.eps)

    def traced_as(self, stages: Stages) -> tuple[str, str]:
        if self.centered:
            return self.weight_label.replace("rms", "layer"), "Other"
        nameless = "mlp_rms_norm" if stages.get(self.out) == "mlp_input" else "attn_v_norm"
        return self.weight_label or nameless, "RmsNorm"


class NormGradient(Op):
    """Reads a norm's input and its output's gradient. With `frozen`, the scale is a constant."""

    forward: Norm
    frozen: bool

    def reference(self, rows: Rows, *inputs: Doubles) -> Doubles:
        (x, gradient), norm = inputs, self.forward
        out = norm.pull_back(gradient, x).reshape(-1, norm.group)
        if not self.frozen:  # Nothing that lies along x changes the output.
            unit = norm._grouped(x) / norm._scale(x)
            out = out - unit * (out * unit).mean(axis=1, keepdims=True)
        return out.reshape(x.shape)

    def kernel(self) -> Kernel:
        forward = self.forward.kernel()
        return forward._replace(name=f"{forward.name}_gradient", bias=None, offset=self.frozen)
