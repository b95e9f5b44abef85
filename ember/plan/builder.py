"""What a model definition is written against. It checks every weight's shape as it records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal, localcontext

import numpy as np

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.tensors import Tensor
from ember.plan import ops
from ember.plan.ops import Cache, EncoderPlan, ModelInfo, Plan, Value, Vector
from ember.plan.sites import Site

_HALF_PI = Decimal("1.570796326794896619231321691639751")


@dataclass(frozen=True)
class Builder:
    """Records ops. Weights go by their GGUF names, less `.weight` and a layer's `blk.N.`.

    In an encoder they also lack the `v.` or `a.` that all but the projector's `mm.` names have.
    """

    file: GGUFFile
    info: ModelInfo
    layer: int | None = None
    tower: str | None = None
    _ops: list[ops.Op] = field(default_factory=list)
    _used: set[str] = field(default_factory=set)
    # Where each of an encoder's plans starts, how its rows are made, and from what.
    _cuts: list[tuple[int, Callable[[Vector], Vector], Value | None]] = field(default_factory=list)

    def in_layer(self, layer: int) -> Builder:
        """A builder of the same plan whose weights and sites are those of one layer."""
        return replace(self, layer=layer)

    def finish(self, logits: Value) -> Plan:
        if unused := sorted(self.file.tensors.keys() - self._used):
            raise self.error(
                f"tensor {unused[0]!r} belongs to a feature that ember's "
                f"{self.info.architecture} does not implement"
            )
        return Plan(self.info, tuple(self._ops), logits, file=self.file)

    def finish_encoder(self, result: Value, n_rows: int) -> EncoderPlan:
        whole, ends = self.finish(result), [(at, x) for at, _, x in self._cuts[1:]]
        parts = [
            (rearrange, replace(whole, ops=whole.ops[start:end], logits=x or result))
            for (start, rearrange, _), (end, x) in zip(
                self._cuts, [*ends, (None, None)], strict=True
            )
        ]
        return EncoderPlan(str(self.tower), parts, n_rows)

    def error(self, problem: str) -> EmberError:
        return EmberError(f"{self.file.path}: {problem}")

    # Weights

    def _full_name(self, name: str, suffix: str = "weight") -> str:
        tower = f"{self.tower[0]}." if self.tower and not name.startswith("mm.") else ""
        return tower + ("" if self.layer is None else f"blk.{self.layer}.") + f"{name}.{suffix}"

    def has(self, name: str, suffix: str = "weight") -> bool:
        return self._full_name(name, suffix) in self.file.tensors

    def ignore(self, *names: str) -> None:
        """Accept weights that some files carry and nothing reads."""
        self._used.update(self._full_name(name) for name in names)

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

    def vector(self, name: str, width: int, suffix: str = "weight") -> Vector:
        return self._tensor(name, (width,), suffix).vector()

    def _bias(self, name: str, width: int) -> Vector | None:
        return self.vector(name, width, "bias") if self.has(name, "bias") else None

    # Ops

    def _record(self, op: ops.Compute, name: str | None = None) -> Value:
        self._ops.append(replace(op, layer=self.layer, name=name or ""))
        return op.out

    def site(self, stage: str, x: Value, head_dim: int | None = None) -> Value:
        """Name `x`. With `head_dim`, hooks see it as [rows, heads, head_dim]."""
        shape = (x.width,) if head_dim is None else (x.width // head_dim, head_dim)
        name = stage if self.layer is None else f"{self.layer}:{stage}"
        site = Site(f"{self.tower}.{name}" if self.tower else name)
        self._ops.append(ops.Hook((x,), site, (x.width, -1) if x.layout == "pattern" else shape))
        return x

    def embed_tokens(self, name: str, width: int) -> Value:
        table = self._tensor(name, (self.info.vocab_size, width))
        return self._record(ops.Embed((), Value(width), table, "token"), name)

    def or_given_rows(self, x: Value) -> Value:
        """Where a prompt's embedding rows, such as an image's, take the place of `x`."""
        self._ops.append(ops.Hook((x,), ops.EMBEDDING, (x.width,)))
        return x

    def rearranged(
        self, x: Value | None, function: Callable[[Vector], Vector], width: int
    ) -> Value:
        """Other rows, which NumPy makes of all of `x`, or of the encoder's input."""
        self._cuts.append((len(self._ops), function, x))
        return self._record(ops.Given((), Value(width), ops.INPUT))

    def convolution(self, name: str, windows: Value, shape: tuple[int, ...]) -> Value:
        """A matmul, since each row already holds the values under the kernel."""
        kernel, width = self._tensor(name, shape), shape[0]
        weight = replace(kernel, shape=(width, windows.width), data=kernel.data.reshape(width, -1))
        padding = (1,) * (len(self.shape(name, "bias")) - 1)
        bias = self._tensor(name, (width, *padding), "bias").vector()
        return self._record(ops.Linear((windows,), Value(width), weight, bias), name)

    def embed_positions(self, name: str, width: int) -> Value:
        table = self._tensor(name, (self.info.context_length, width))
        return self._record(ops.Embed((), Value(width), table, "position"), name)

    def linear(self, name: str, x: Value, width: int) -> Value:
        """Includes the bias, if the file has one."""
        return self.stacked_linear(name, x, width, 1)[0]

    def stacked_linear(self, name: str, x: Value, width: int, count: int) -> list[Value]:
        """Several projections of one width that are stored as one matrix."""
        weight = self._tensor(name, (count * width, x.width))
        bias = self._bias(name, count * width)
        outputs = []
        for start in range(0, count * width, width):
            own_bias = None if bias is None else bias[start : start + width]
            op = ops.Linear((x,), Value(width), weight.rows(start, start + width), own_bias)
            outputs.append(self._record(op, name))
        return outputs

    def rms_norm(self, name: str | None, x: Value, eps: float, group: int | None = None) -> Value:
        """Over the row, or over each `group` values of it. With no name there is no weight."""
        group = group or x.width
        weight = None if name is None else self.vector(name, group)
        bias = None if name is None else self._bias(name, group)
        return self._record(ops.Norm((x,), Value(x.width), group, eps, False, weight, bias), name)

    def layer_norm(self, name: str, x: Value, eps: float) -> Value:
        weight, bias = self.vector(name, x.width), self.vector(name, x.width, "bias")
        return self._record(ops.Norm((x,), Value(x.width), x.width, eps, True, weight, bias), name)

    def angles(self, head_dim: int, base: float, divisors: list[float]) -> Value:
        """RoPE's angles: pair i turns by position * base^(-2i / head_dim) / divisors[i]."""
        # Decimal, because the last bit of a float power differs between C libraries.
        with localcontext(Context(prec=30)):
            ratio = Decimal(base) ** (Decimal(-2) / head_dim)
            turns = [float(ratio**i / Decimal(r) / _HALF_PI) for i, r in enumerate(divisors)]
        if not all(turn < 2**20 for turn in turns):  # Times a position, it must fit an int64.
            raise self.error(f"RoPE's base {base:g} and its factors give angles that are too large")
        return self._record(ops.Angles((), Value(head_dim), np.array(turns)))

    def rope(self, x: Value, angles: Value, pairing: ops.Pairing) -> Value:
        return self._record(ops.Rope((x, angles), Value(x.width), pairing))

    def _elementwise(self, formula: ops.Formula, *inputs: Value, constant: float = 0) -> Value:
        assert all(x.width == inputs[0].width for x in inputs), "a model definition mixed widths"
        return self._record(ops.Elementwise(inputs, Value(inputs[0].width), formula, constant))

    def add(self, x: Value, y: Value) -> Value:
        return self._elementwise("add", x, y)

    def multiply(self, x: Value, y: Value) -> Value:
        return self._elementwise("multiply", x, y)

    def scale(self, x: Value, factor: float) -> Value:
        return self._elementwise("scale", x, constant=factor)

    def silu(self, x: Value) -> Value:
        return self._elementwise("silu", x)

    def gelu(self, x: Value) -> Value:
        """The tanh form."""
        return self._elementwise("gelu", x)

    def exact_gelu(self, x: Value) -> Value:
        """The erf form."""
        return self._elementwise("exact_gelu", x)

    def softcap(self, x: Value, cap: float) -> Value:
        """cap * tanh(x / cap)."""
        return self._elementwise("softcap", x, constant=cap)

    def columns(self, x: Value, start: int, width: int) -> Value:
        assert start + width <= x.width, "a model definition read past a row"
        return self._record(ops.Columns((x,), Value(width), start))

    def store(self, k: Value, v: Value, head_dim: int) -> Cache:
        """Cache keys and values, after the sites `key` and `value`."""
        cache = Cache(k.width // head_dim, head_dim)
        inputs = self.site("key", k, head_dim), self.site("value", v, head_dim)
        self._ops.append(ops.Store(inputs, cache, layer=self.layer))
        return cache

    def attend(
        self, q: Value, cache: Cache, scale: float, window: int = 0, causal: bool = True
    ) -> Value:
        """Attention over a cache, with the sites `pattern` and `heads`."""
        n_heads = q.width // cache.head_dim
        if n_heads % cache.n_kv_heads:
            raise self.error(f"{n_heads} heads cannot share {cache.n_kv_heads} key-value heads")
        pattern = self._record(
            ops.Pattern((q,), Value(n_heads, "pattern"), cache, window, scale, causal=causal)
        )
        mix = ops.Mix(
            (self.site("pattern", pattern),), Value(q.width), cache, window, causal=causal
        )
        return self.site("heads", self._record(mix), cache.head_dim)
