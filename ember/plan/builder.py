"""What a model definition is written against. It checks every weight's shape as it records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from decimal import Context, Decimal, localcontext
from typing import TYPE_CHECKING

import numpy as np

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.tensors import TENSOR_TYPES, Tensor
from ember.plan.ops import elementwise
from ember.plan.ops.attention import Mix, Scores, Softmax, Store
from ember.plan.ops.columns import Columns, Join, PickHeads
from ember.plan.ops.embed import Embed
from ember.plan.ops.gain import Gain
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import Op
from ember.plan.ops.rope import Angles, Pairing, Rope
from ember.plan.ops.site import AtSite, Given
from ember.plan.plan import EncoderPlan, ModelInfo, Plan
from ember.plan.sites import EMBEDDING, INPUT, LOGIT_STAGES, Site
from ember.plan.values import (
    KEYS,
    STREAM,
    Axis,
    Cache,
    Floats,
    HasFields,
    Value,
    contents_of,
    flat,
    like,
    parted,
)

if TYPE_CHECKING:
    from ember.plan.ops.attention_positions import Distances
    from ember.plan.ops.expert_steps import Stack
    from ember.plan.ops.key_blocks import Blocks

_HALF_PI = Decimal("1.570796326794896619231321691639751")


class Builder(HasFields):
    """Records ops. Weights go by their GGUF names, less `.weight` and a layer's `blk.N.`.

    In an encoder they also lack the `v.` or `a.` that all but the projector's `mm.` names have.
    """

    file: GGUFFile
    info: ModelInfo
    layer: int | None = None
    tower: str | None = None
    #: Whose weights the layer has, in a model that visits some blocks more than once.
    block: int | None = None
    _ops: list[Op] = field(default_factory=list)
    _used: set[str] = field(default_factory=set)
    _lacking: dict[str, str] = field(default_factory=dict)
    _parts: dict[tuple[str, int, int], Tensor] = field(default_factory=dict)
    # Where each of an encoder's plans starts, how its rows are made, and from what.
    _cuts: list[tuple[int, Callable[[Floats], Floats], Value | None]] = field(default_factory=list)

    def in_layer(self, layer: int, block: int | None = None) -> Builder:
        """A builder of the same plan whose weights and sites are those of one layer."""
        return replace(self, layer=layer, block=block)

    def finish(self, logits: Value) -> Plan:
        if unused := sorted(self.file.tensors.keys() - self._used):
            raise self.error(
                f"tensor {unused[0]!r} belongs to a feature that ember's "
                f"{self.info.architecture} does not implement"
            )
        return Plan(self.info, tuple(self._ops), logits, file=self.file, lacking=self._lacking)

    def finish_encoder(self, result: Value, n_rows: int) -> EncoderPlan:
        """Cut the recorded ops into plans at each `rearranged`. The last yields `n_rows` rows."""
        whole, parts = self.finish(result), []
        ends = [(at, x) for at, _, x in self._cuts[1:]] + [(len(whole.ops), result)]
        for (start, rearrange, _), (end, output) in zip(self._cuts, ends, strict=True):
            assert output is not None
            parts.append((rearrange, replace(whole, ops=whole.ops[start:end], output=output)))
        return EncoderPlan(str(self.tower), parts, n_rows)

    def error(self, problem: str) -> EmberError:
        return EmberError(f"{self.file.path}: {problem}")

    # Weights

    def _full_name(self, name: str, suffix: str = "weight") -> str:
        tower = f"{self.tower[0]}." if self.tower and not name.startswith("mm.") else ""
        number = self.layer if self.block is None else self.block
        block = "" if number is None else f"blk.{number}."
        return tower + block + (f"{name}.{suffix}" if suffix else name)

    def has(self, name: str, suffix: str = "weight") -> bool:
        return self._full_name(name, suffix) in self.file.tensors

    def ignore(self, *names: str) -> None:
        """Accept weights that some files carry and nothing reads."""
        self._used.update(self._full_name(name) for name in names)

    def ignore_layers(self, layers: range) -> None:
        starts = tuple(f"blk.{layer}." for layer in layers)
        self._used.update(name for name in self.file.tensors if name.startswith(starts))

    def shape(self, name: str, suffix: str = "weight") -> tuple[int, ...]:
        if not self.has(name, suffix):
            raise self.error(f"tensor {self._full_name(name, suffix)!r} is missing")
        return self.file.tensors[self._full_name(name, suffix)].shape

    def _tensor(self, name: str, shape: tuple[int, ...], suffix: str = "weight") -> Tensor:
        found, name = self.shape(name, suffix), self._full_name(name, suffix)
        tensor = self.file.tensors[name]
        if found != shape:
            raise self.error(
                f"tensor {name!r} has shape {tensor.shape}, but the metadata implies {shape}"
            )
        self._used.add(name)
        return tensor

    def _part(self, matrix: Tensor, start: int, stop: int) -> Tensor:
        """Some rows of a matrix. The same rows are one Tensor, so that a device holds them once."""
        return self._parts.setdefault((matrix.name, start, stop), matrix.rows(start, stop))

    def table(self, name: str, width: int) -> Tensor:
        """A matrix with any number of rows, for an op that looks some of them up."""
        return self._tensor(name, (self.shape(name)[0], width))

    def vector(self, name: str, width: int, suffix: str = "weight") -> Floats:
        return self._tensor(name, (width,), suffix).vector()

    def array(self, name: str, shape: tuple[int, ...]) -> Floats:
        return self._tensor(name, shape).vector().reshape(shape)

    def _bias(self, name: str, width: int) -> Floats | None:
        return self.vector(name, width, "bias") if self.has(name, "bias") else None

    def stacks(self, parts: tuple[str, ...], count: int, n_rows: int, width: int) -> list[Stack]:
        """A Stack of `count` experts' matrices for each of `parts`, which one tensor holds.

        The parts name the tensor: ("down",) is `ffn_down_exps`, and ("gate", "up")
        `ffn_gate_up_exps`.
        """
        from ember.plan.ops.expert_steps import Stack

        name, stride = f"ffn_{'_'.join(parts)}_exps", len(parts) * n_rows
        tensor = self._tensor(name, (count, stride, width))
        rows, bias = replace(tensor, shape=(count * stride, width)), None
        if len(parts) == 1 and self.has(name, "bias"):
            bias = self._tensor(name, (count, n_rows), "bias").vector().reshape(count, n_rows)
        return [
            Stack(part, self._part(rows, i * n_rows, len(rows.data)), n_rows, stride, bias)
            for i, part in enumerate(parts)
        ]

    # Ops

    def record(self, op: Op, name: str | None = None) -> Value:
        """Append any op. `name` is that of its weight."""
        self._ops.append(op.but(layer=self.layer, name=name or ""))
        return op.out

    def site(self, stage: str, x: Value, head_dim: int | None = None) -> Value:
        """Declare a site, and return the value after it. With `head_dim`, it has an axis of heads.

        Any word may be a stage. An op that still reads `x` does not see an edit at the site.
        """
        return self._site(stage, x, like(x) if head_dim is None else parted(x, "head", head_dim))

    def streams(self, stage: str, x: Value) -> Value:
        """Declare a site with an axis of streams, for residual streams that lie side by side."""
        return self._site(stage, x, parted(x, STREAM, self.info.hidden_size))

    def _site(self, stage: str, x: Value, out: Value) -> Value:
        name = stage if self.layer is None else f"{self.layer}:{stage}"
        site = Site(f"{self.tower}.{name}" if self.tower else name)
        self._ops.append(AtSite((x,), out, site, site in LOGIT_STAGES, layer=self.layer))
        return out

    def no_site(self, stage: str, why: str) -> None:
        """Record why this model, or one of its layers, lacks a stage, for whoever asks for it."""
        self._lacking[stage] = why

    def embed_tokens(self, name: str, width: int, padding: int = 0) -> Value:
        """The table's last `padding` rows belong to no token."""
        table = self._tensor(name, (self.info.vocab_size + padding, width))
        return self.record(Embed((), flat(width), table, "token"), name)

    def or_given_rows(self, x: Value) -> Value:
        """Let a prompt's embedding rows, such as an image's, take the place of `x` here."""
        return self.site(EMBEDDING, x)

    def rearranged(
        self, x: Value | None, function: Callable[[Floats], Floats], width: int
    ) -> Value:
        """End an encoder's plan at `x`, and begin the next with the rows of `function(x)`.

        This is how an encoder changes its number of rows. With None, `x` is the encoder's input.
        """
        self._cuts.append((len(self._ops), function, x))
        return self.record(Given((), flat(width), INPUT))

    def convolution(self, name: str, windows: Value, shape: tuple[int, ...]) -> Value:
        """A convolution as a matmul, since each row already holds the values under the kernel."""
        kernel, width = self._tensor(name, shape), shape[0]
        weight = replace(kernel, shape=(width, windows.width), data=kernel.data.reshape(width, -1))
        padding = (1,) * (len(self.shape(name, "bias")) - 1)
        bias = self._tensor(name, (width, *padding), "bias").vector()
        return self.record(Linear((windows,), flat(width), weight, bias), name)

    def embed_positions(self, name: str, width: int) -> Value:
        table = self._tensor(name, (self.info.context_length, width))
        return self.record(Embed((), flat(width), table, "position"), name)

    def linear(self, name: str, x: Value, width: int) -> Value:
        """x times the matrix `name`, plus its bias if the file has one. The result has `width`."""
        return self.stacked_linear(name, x, width, 1)[0]

    def dot(self, name: str, x: Value) -> Value:
        """Each row's dot product with a weight, which is a vector or a matrix of one row."""
        weight = self._tensor(name, (1, x.width)[-len(self.shape(name)) :])
        row = replace(weight, shape=(1, x.width), data=weight.data.reshape(1, -1))
        return self.record(Linear((x,), flat(1), row, None), name)

    def repeat(self, x: Value, width: int) -> Value:
        """Repeats each of a row's numbers, to `width` in all: a matmul, so its gradient sums."""
        ones = np.eye(x.width, dtype=np.float32).repeat(width // x.width, axis=0)
        weight = Tensor("ones", TENSOR_TYPES[0], ones.shape, ones.view(np.uint8))
        return self.record(Linear((x,), flat(width), weight, None), "repeat")

    def stacked_linear(self, name: str, x: Value, width: int, count: int) -> list[Value]:
        """Several projections of one width that are stored as one matrix."""
        total = count * width
        starts = range(0, total, width)
        return [self.record(self._rows_of(name, x, total, at, width), name) for at in starts]

    def fused_linear(self, name: str, x: Value, widths: Mapping[str, int], part: str) -> Value:
        """One of the projections that the matrix `name` holds. `widths` has them all, in order."""
        start = sum(list(widths.values())[: list(widths).index(part)])
        op = self._rows_of(name, x, sum(widths.values()), start, widths[part])
        return self.record(op.but(part=part), name)

    def _rows_of(self, name: str, x: Value, total: int, start: int, width: int) -> Linear:
        weight, bias = self._tensor(name, (total, x.width)), self._bias(name, total)
        own_bias = None if bias is None else bias[start : start + width]
        return Linear((x,), flat(width), self._part(weight, start, start + width), own_bias)

    def rms_norm(self, name: str | None, x: Value, eps: float, group: int | None = None) -> Value:
        """RMS norm of the row, or of each `group` values. With no name there is no weight."""
        group = group or x.width
        weight = None if name is None else self.vector(name, group)
        bias = None if name is None else self._bias(name, group)
        norm = Norm((x,), like(x), group, eps, centered=False, weight=weight, bias=bias)
        return self.record(norm, name)

    def gain(self, name: str, x: Value, suffix: str = "weight") -> Value:
        """x times a vector of weights, value by value."""
        return self.record(Gain((x,), like(x), self.vector(name, x.width, suffix)), name)

    def layer_norm(self, name: str, x: Value, eps: float) -> Value:
        weight, bias = self.vector(name, x.width), self.vector(name, x.width, "bias")
        norm = Norm((x,), like(x), x.width, eps, centered=True, weight=weight, bias=bias)
        return self.record(norm, name)

    def angles(
        self, base: float, divisors: list[float], lengths: Sequence[float] = (1,), period: int = 1
    ) -> Value:
        """RoPE's angles: pair i of n turns by position * base^(-i / n) / divisors[i].

        It is also stretched by lengths[position // period], or by the last of them.
        """
        width = 2 * len(divisors)
        # Decimal, because the last bit of a float power differs between C libraries.
        with localcontext(Context(prec=30)):
            ratio = Decimal(base) ** (Decimal(-2) / width)
            turns = [float(ratio**i / Decimal(r) / _HALF_PI) for i, r in enumerate(divisors)]
        if not all(turn < 2**20 for turn in turns):  # Times a position, it must fit an int64.
            raise self.error(f"RoPE's base {base:g} and its factors give angles that are too large")
        if not all(length < 2**20 for length in lengths):
            raise self.error(f"RoPE's attention factor {max(lengths):g} is too large")
        stretched = None if list(lengths) == [1] else np.array(lengths, np.float32)
        return self.record(Angles((), flat(width), np.array(turns), stretched, period))

    def rope(self, x: Value, angles: Value, pairing: Pairing, head_dim: int = 0) -> Value:
        """Give `head_dim` if the angles may turn only the first part of each head."""
        return self.record(Rope((x, angles), like(x), pairing, head_dim or angles.width))

    def apply(self, formula: elementwise.Formula, *inputs: Value, constant: float = 0) -> Value:
        assert len(inputs) == formula.n_inputs
        assert all(x.width == inputs[0].width for x in inputs), "a model definition mixed widths"
        return self.record(elementwise.Elementwise(inputs, like(inputs[0]), formula, constant))

    def add(self, x: Value, y: Value) -> Value:
        return self.apply(elementwise.ADD, x, y)

    def multiply(self, x: Value, y: Value) -> Value:
        return self.apply(elementwise.MULTIPLY, x, y)

    def scale(self, x: Value, factor: float) -> Value:
        return self.apply(elementwise.SCALE, x, constant=factor)

    def silu(self, x: Value) -> Value:
        return self.apply(elementwise.SILU, x)

    def sigmoid(self, x: Value) -> Value:
        return self.apply(elementwise.SIGMOID, x)

    def gated(self, x: Value, gate: Value) -> Value:
        """x times a sigmoid's result."""
        return self.record(elementwise.Gated((x, gate), like(x), elementwise.MULTIPLY))

    def gelu(self, x: Value) -> Value:
        """GELU in its tanh form."""
        return self.apply(elementwise.GELU, x)

    def exact_gelu(self, x: Value) -> Value:
        """GELU in its erf form."""
        return self.apply(elementwise.EXACT_GELU, x)

    def softcap(self, x: Value, cap: float) -> Value:
        """cap * tanh(x / cap)."""
        return self.apply(elementwise.SOFTCAP, x, constant=cap)

    def columns(self, x: Value, start: int, width: int) -> Value:
        assert start + width <= x.width, "a model definition read past a row"
        return self.record(Columns((x,), flat(width), start))

    def join(self, first: Value, second: Value) -> Value:
        return self.record(Join((first, second), flat(first.width + second.width)))

    def pick_heads(self, x: Value, heads: Iterable[int], head_dim: int) -> Value:
        picked = np.fromiter(heads, np.int32)
        return self.record(PickHeads((x,), flat(len(picked) * head_dim), picked))

    def store(self, k: Value, v: Value, head_dim: int) -> Value:
        """A new cache that holds these keys and values, after the sites `key` and `value`."""
        cache = Cache(k.width // head_dim, head_dim)
        k, v = self.site("key", k, head_dim), self.site("value", v, head_dim)
        return self.record(Store((k, v, contents_of(cache)), contents_of(cache)))

    def choose_blocks(self, q: Value, k: Value, count: int, size: int) -> tuple[Value, Blocks]:
        """Each row's `count` best blocks, for `attend`. The one head's keys get a new cache."""
        from ember.plan.ops.attention_blocks import ChooseBlocks
        from ember.plan.ops.key_blocks import Blocks

        cache, blocks = Cache(1, k.width), Blocks.of(count, size)
        stored = self.record(Store((k, k, contents_of(cache)), contents_of(cache)))
        return self.record(ChooseBlocks((q, stored), flat(count), 0, blocks=blocks)), blocks

    def attend(
        self,
        q: Value,
        stored: Value,
        scale: float,
        window: int = 0,
        causal: bool = True,
        cap: float = 0,
        sinks: Floats | None = None,
        gate: Value | None = None,
        relative: tuple[Value, Distances] | None = None,
        chosen: tuple[Value, Blocks] | None = None,
    ) -> Value:
        """Attention over what `store` returned, with the sites `scores`, `pattern` and `heads`."""
        cache = stored.state
        assert cache is not None, "a model definition attended to something that is no cache"
        n_heads = q.width // cache.head_dim
        if n_heads % cache.n_kv_heads:
            raise self.error(f"{n_heads} heads cannot share {cache.n_kv_heads} key-value heads")
        by_key = Value((Axis("head", n_heads), KEYS))
        more, distances = ((relative[0], stored), relative[1]) if relative else ((stored,), None)
        scores = Scores((q, *more), by_key, window, scale, causal=causal, cap=cap)
        if chosen:
            from ember.plan.ops.attention_blocks import ScoresOfBlocks

            assert causal and not (window or cap or relative) and sinks is None
            scores = ScoresOfBlocks((q, chosen[0], stored), by_key, 0, scale, blocks=chosen[1])
        x = self.site("scores", self.record(scores.but(distances=distances)))
        softmax = Softmax((x, *more), like(x), window, causal=causal, sinks=sinks)
        x = self.site("pattern", self.record(softmax.but(distances=distances)))
        x = self.record(Mix((x, stored), flat(q.width), window, causal=causal))
        return self.site("heads", x if gate is None else self.gated(x, gate), cache.head_dim)
