"""The weights of attention heads, read off a plan and dequantized one layer at a time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ember.errors import EmberError, indices_in, whole_number
from ember.formats.weights import Weights
from ember.plan.ops.columns import PickHeads
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.rope import Angles, Rope
from ember.plan.ops.site import AtSite
from ember.plan.plan import Plan
from ember.plan.products import repeatable_product
from ember.plan.sites import Site
from ember.plan.transforms.adapt import before_adapters
from ember.plan.values import Floats, Value


@dataclass(frozen=True, eq=False, repr=False)
class Head:
    """One attention head's weights as float32, which rows of the stream multiply from the left.

    Attributes:
        layer: The head's layer.
        head: Its number there.
        kv_head: The number of the keys and values that it uses, which other heads may share.
        W_Q: [hidden, head_dim]. Under RoPE, column i turns together with column i + half.
        W_K: [hidden, head_dim].
        W_V: [hidden, head_dim].
        W_O: [head_dim, hidden].
        b_Q: [head_dim].
        b_K: [head_dim].
        b_V: [head_dim].
    """

    layer: int
    head: int
    kv_head: int
    W_Q: Floats
    W_K: Floats
    W_V: Floats
    W_O: Floats
    b_Q: Floats
    b_K: Floats
    b_V: Floats

    def __repr__(self) -> str:
        return f"<ember head {self.layer}.{self.head}, with W_Q of {list(self.W_Q.shape)}>"

    @cached_property
    def QK(self) -> Floats:
        """W_Q @ W_K.T, [hidden, hidden], without the score's scale. RoPE's distance is 0."""
        return _product(self.W_Q, self.W_K.T)

    @cached_property
    def OV(self) -> Floats:
        """W_V @ W_O, [hidden, hidden]: what the head writes of the row that it attends to."""
        return _product(self.W_V, self.W_O)


def _product(a: Floats, b: Floats) -> Floats:
    return repeatable_product(a.astype(np.float64), b.astype(np.float64)).astype(np.float32)


class _Way(NamedTuple):
    """How a site is made: a matrix, any norm before it, and the ops after it, the last first."""

    matrix: Linear
    before: Norm | None
    after: list[Op]


def why_no_heads(plan: Plan, layer: int) -> str | None:
    if f"{layer}:pattern" not in plan.at:
        return f"layer {layer} is recurrent, so it has no attention heads"
    if f"{layer}:key" not in plan.at:
        return f"layer {layer} has no keys or values of its own: it shares an earlier layer's"
    return None


class Heads:
    """One layer's heads. Each matrix is [heads, head_dim, hidden], so the inputs' are transposed.

    With `fold`, the input norm's gain and bias and the gains of the later norms are multiplied in.
    Under a LayerNorm, each vector in the stream's space then loses its mean.
    """

    def __init__(self, plan: Plan, layer: int, fold: bool) -> None:
        if why := why_no_heads(plan, layer):
            raise EmberError(why)
        assert plan.file is not None
        self._plan, self._layer, self._fold = plan, layer, fold
        self._weights = Weights(plan.file, plan.adapters)
        self.n_heads, self.head_dim = self._at("query").shape(0)
        #: How many heads share each key and value.
        self.sharing = self.n_heads // self._at("key").shape(0)[0]

    def _at(self, stage: str) -> Value:
        return self._plan.at[Site(f"{self._layer}:{stage}")].out

    def _way(self, stage: str) -> _Way:
        op, after = self._plan.makers[self._at(stage)], list[Op]()
        while not isinstance(op := before_adapters(self._plan, op), Linear):
            if not isinstance(op, AtSite | Norm | Rope | PickHeads):
                raise EmberError(f"{self._layer}:{stage} is more than a matrix and norms")
            after.append(op)
            op = self._plan.makers[op.inputs[0]]
        norm = self._plan.before(Site(f"{self._layer}:attention_input"))
        return _Way(op, norm if isinstance(norm, Norm) else None, after)

    def _stretch(self, rope: Rope) -> float:
        """What RoPE multiplies by. If it turns whole heads, that is a part of the score's scale."""
        angles = self._plan.makers[rope.inputs[1]]
        assert isinstance(angles, Angles)
        return 1.0 if angles.lengths is None else float(angles.lengths[0])

    def reading(self, stage: str, heads: slice = slice(None)) -> tuple[Floats, Floats]:
        """The matrices and the biases of some heads of "query", "key" or "value"."""
        way = self._way(stage)
        rows = np.arange(self._at(stage).width).reshape(-1, self.head_dim)[heads]
        gain, shift = np.ones(rows.shape, np.float32), np.zeros(rows.shape, np.float32)
        for op in way.after:
            if isinstance(op, Rope):
                turned = op.inputs[1].width
                if op.pairing == "adjacent":  # llama.cpp interleaves the two halves.
                    rows = np.hstack([rows[:, :turned:2], rows[:, 1:turned:2], rows[:, turned:]])
                if self._fold and turned < self.head_dim:
                    gain[:, :turned] *= self._stretch(op)
            elif isinstance(op, PickHeads):
                rows = op.heads[rows // self.head_dim] * self.head_dim + rows % self.head_dim
            elif isinstance(op, Norm) and self._fold:
                shift += 0 if op.bias is None else gain * op.bias[rows % op.group]
                gain *= 1 if op.weight is None else op.weight[rows % op.group]
        stored = way.matrix.weight
        matrix = self._weights.rows(stored.name, (stored.first_row + rows).ravel().tolist())
        matrix = matrix.reshape(*rows.shape, -1)
        bias = np.zeros_like(gain) if way.matrix.bias is None else way.matrix.bias[rows]
        if self._fold and (norm := way.before):
            bias = bias if norm.bias is None else bias + (matrix * norm.bias).sum(axis=-1)
            matrix = self._centred(matrix * (1 if norm.weight is None else norm.weight), norm)
        is_plain = (gain == 1).all()
        return matrix if is_plain else matrix * gain[..., None], bias * gain + shift

    def writing(self, heads: slice = slice(None)) -> Floats:
        way = self._way("after_attention")
        stored = self._weights[way.matrix.weight.name]
        matrix = np.array(stored.T.reshape(self.n_heads, self.head_dim, -1)[heads], order="C")
        for op in way.after if self._fold else ():
            if isinstance(op, Norm) and op.weight is not None:
                matrix *= op.weight
        return self._centred(matrix, way.before) if self._fold else matrix

    @staticmethod
    def _centred(matrix: Floats, norm: Norm | None) -> Floats:
        if norm and norm.centered:
            matrix -= matrix.mean(axis=-1, keepdims=True)
        return matrix


def head_of(plan: Plan, layer: int, head: int, fold: bool) -> Head:
    [layer] = indices_in("layer", whole_number("layer", layer, -(2**31)), plan.info.n_layers)
    heads = Heads(plan, layer, fold)
    [head] = indices_in("head", whole_number("head", head, -(2**31)), heads.n_heads)
    shared = head // heads.sharing
    inputs = {"query": head, "key": shared, "value": shared}
    read = [heads.reading(stage, slice(at, at + 1)) for stage, at in inputs.items()]
    q, k, v = (matrix[0].T.copy() for matrix, _ in read)
    [output] = heads.writing(slice(head, head + 1))
    return Head(layer, head, shared, q, k, v, output, *(bias[0] for _, bias in read))
