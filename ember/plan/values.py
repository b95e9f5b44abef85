"""What flows between ops: typed values, the state that outlives a pass, and a pass's rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from ember.formats.tensors import Doubles as Doubles
from ember.formats.tensors import Floats as Floats

Indices = NDArray[np.int32]


class Axis(NamedTuple):
    """A size of None means one entry for each key, a number that is known only at run time."""

    name: str
    size: int | None


KEYS = Axis("key", None)
#: The first axis of the residual stream's sites, in a model that has several streams.
STREAM = "stream"


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
class HasFields:
    """Makes each subclass a dataclass, which only the type checker holds frozen.

    Freezing at run time would add 3 ms to every start, and slow the building of plans.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        if cls.__annotations__:
            dataclass(eq=False, repr=False, kw_only=kw_only)(cls)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class Cache(HasFields):
    """The state of one attention layer: its keys and values. Several layers may read it."""

    n_kv_heads: int
    head_dim: int


class Recurrence(HasFields):
    """A state of fixed size, which one op carries from row to row. It starts as zeros."""

    n_matrices: int
    n_rows: int
    n_columns: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.n_matrices, self.n_rows, self.n_columns


class Value(HasFields):
    """An array with one row for each token of a pass. `axes` are those of one row.

    A value with a `state` has no rows: it stands for the contents of that cache at one point of the
    plan.

    Only lowering makes the other kinds. The dtype "blocks" is a matmul's quantized input, and a
    "table" says which rows use which experts. A value with `slots` has a row for each token and
    each of its experts. A token has `slots` experts, unless an edit gives it more.
    """

    axes: tuple[Axis, ...]
    dtype: Literal["float32", "blocks", "table"] = "float32"
    state: Cache | None = None
    slots: int = 0
    #: The numbers in a row, or in a row for each key if the value is `by_key`.
    width: int = field(init=False)
    by_key: bool = field(init=False)

    def __post_init__(self) -> None:
        sizes = [size for _, size in self.axes if size is not None]
        vars(self).update(width=math.prod(sizes), by_key=len(sizes) < len(self.axes))

    @property
    def n_streams(self) -> int:
        """The size of its axis of streams, or 0 if it has none."""
        return dict(self.axes).get(STREAM) or 0

    def shape(self, n_keys: int) -> tuple[int, ...]:
        """The shape of one row, in a pass with `n_keys` keys."""
        return tuple([n_keys if size is None else size for _, size in self.axes])


def flat(width: int, axis: str = "feature") -> Value:
    return Value((Axis(axis, width),))


def parted(x: Value, axis: str, size: int) -> Value:
    """A new value whose row is x's, in parts of `size` along `axis`."""
    assert x.width % size == 0, "a model definition cut a row into unequal parts"
    return Value((Axis(axis, x.width // size), Axis("feature", size)))


def like(x: Value) -> Value:
    """A new value of the same type."""
    return Value(x.axes, x.dtype, x.state, x.slots)


def contents_of(state: Cache) -> Value:
    return Value((), state=state)


class Kept(NamedTuple):
    """A tape's memory, and for some rows where each one's record starts: see ops/kept.py."""

    memory: Floats
    starts: NDArray[np.int64]

    def of(self, rows: slice | NDArray[np.bool_]) -> Kept:
        return Kept(self.memory, self.starts[rows])


class Rows(NamedTuple):
    """The rows of one forward pass, already checked. Each sequence's rows are consecutive."""

    tokens: Indices
    positions: Indices
    #: Whose state each row reads and writes.
    sequences: Indices
    #: The rows for which the plan's output is wanted. Ops that only feed it skip the others.
    chosen: NDArray[np.bool_]
    #: The sequences that a later pass may continue. Only their recurrent states are stored.
    continued: frozenset[int] = frozenset()
    #: The rows' records, for a plan that writes or reads a tape.
    kept: Kept | None = None

    def written(self) -> dict[int, tuple[int, int]]:
        """For each sequence, the first position that it writes, and the one after its last."""
        lasts = [*(self.sequences[1:] != self.sequences[:-1]).nonzero()[0].tolist(), -1]
        firsts = [0, *(last + 1 for last in lasts[:-1])]
        sequence, position = self.sequences.item, self.positions.item
        each = zip(firsts, lasts, strict=True)
        return {sequence(a): (position(a), position(b) + 1) for a, b in each}
