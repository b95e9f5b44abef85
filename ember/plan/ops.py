"""A plan: the flat list of ops that a model definition records.

Every value is float32 with one row for each (sequence, position). How many rows there are, and
their tokens and positions, is known only at run time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ember.formats.gguf_reader import GGUFFile
from ember.formats.tensors import Tensor
from ember.plan.sites import Site

Vector = NDArray[np.float32]
Pairing = Literal["adjacent", "halves"]
Formula = Literal["add", "multiply", "scale", "silu", "gelu", "exact_gelu", "softcap"]

# Two sites that are ember's own: where embedding rows replace tokens', and an encoder's input.
EMBEDDING, INPUT = Site("embedding"), Site("input")


@dataclass(frozen=True)
class ModelInfo:
    """What a model is, as its file says."""

    architecture: str
    name: str
    n_layers: int
    hidden_size: int
    n_heads: int
    vocab_size: int
    context_length: int


@dataclass(frozen=True, eq=False)
class Value:
    """`width` numbers a row. A pattern has `width` heads, each with a number for every key."""

    width: int
    layout: Literal["floats", "pattern", "blocks"] = "floats"


@dataclass(frozen=True, eq=False)
class Cache:
    """The keys and values that one layer stores. Several layers may read them."""

    n_kv_heads: int
    head_dim: int


@dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[Value, ...]
    # For traces: where the op stands, and the GGUF name of its weight if it has one.
    layer: int | None = field(default=None, kw_only=True)
    name: str = field(default="", kw_only=True)
    on_device: bool = field(default=False, kw_only=True)  # See placement.py.


AnyOp = TypeVar("AnyOp", bound=Op)


@dataclass(frozen=True, eq=False)
class Compute(Op):
    """An op that makes a new value."""

    out: Value


@dataclass(frozen=True, eq=False)
class Given(Compute):
    """A site's value, which the caller supplies."""

    site: Site


@dataclass(frozen=True, eq=False)
class Embed(Compute):
    """A row of `table`."""

    table: Tensor
    by: Literal["token", "position"]


@dataclass(frozen=True, eq=False)
class Linear(Compute):
    """x times the transpose of `weight`, plus `bias`."""

    weight: Tensor
    bias: Vector | None


@dataclass(frozen=True, eq=False)
class Norm(Compute):
    """RMS norm over each `group` values. Centered first, over the whole row, it is LayerNorm."""

    group: int
    eps: float
    centered: bool
    weight: Vector | None
    bias: Vector | None


@dataclass(frozen=True, eq=False)
class Angles(Compute):
    """The cosines, then the sines, of position times `quarter_turns` times pi / 2."""

    quarter_turns: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Rope(Compute):
    """Turns each head's pairs, (2i, 2i + 1) or (i, i + half), by its second input's angles."""

    pairing: Pairing


@dataclass(frozen=True, eq=False)
class Elementwise(Compute):
    """`add` and `multiply` take two inputs. `scale` and `softcap` use `constant`."""

    formula: Formula
    constant: float = 0.0


@dataclass(frozen=True, eq=False)
class Columns(Compute):
    """A copy of each row from column `start` on."""

    start: int


@dataclass(frozen=True, eq=False)
class Store(Op):
    """Writes keys and values to the cache at each row's position."""

    cache: Cache


@dataclass(frozen=True, eq=False)
class CacheRead(Compute):
    """A row sees its sequence's last `window` positions, its own included; with 0, all so far.

    Unless it is `causal`, it sees the whole pass, which must be one whole sequence.
    """

    cache: Cache
    window: int
    causal: bool = field(default=True, kw_only=True)


@dataclass(frozen=True, eq=False)
class Pattern(CacheRead):
    """softmax(scale * query . keys)."""

    scale: float


@dataclass(frozen=True, eq=False)
class Mix(CacheRead):
    """The cached values, weighted by a pattern."""


@dataclass(frozen=True, eq=False)
class Hook(Op):
    """A site. A change made here is seen by every later op that reads the value."""

    site: Site
    shape: tuple[int, ...]  # of a row; a pattern's last axis is -1


@dataclass(frozen=True, eq=False)
class Plan:
    info: ModelInfo
    ops: tuple[Op, ...]
    logits: Value  # or whatever else the plan yields
    encoder_sites: tuple[Site, ...] = ()  # Those that the same hooks may name.
    file: GGUFFile | None = None  # that the weights lie in

    def require_unchanged_file(self) -> None:
        if self.file is not None:
            self.file.require_unchanged()

    @cached_property
    def hooks(self) -> dict[Site, Hook]:
        """In execution order."""
        return {op.site: op for op in self.ops if isinstance(op, Hook) and op.site != EMBEDDING}

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return tuple(self.hooks)

    @cached_property
    def head(self) -> Linear:
        """The projection onto the vocabulary."""
        return next(op for op in reversed(self.ops) if isinstance(op, Linear))

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        return tuple(op.cache for op in self.ops if isinstance(op, Store))

    @cached_property
    def cached_values(self) -> int:
        """For one position."""
        return sum(2 * cache.n_kv_heads * cache.head_dim for cache in self.caches)


@dataclass(frozen=True)
class EncoderPlan:
    """Plans that run in turn. Each has its own rows, which a function makes of the last result."""

    tower: str
    parts: list[tuple[Callable[[Vector], Vector], Plan]]
    n_rows: int  # that the last one yields

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for _, plan in self.parts for site in plan.sites)
