"""What the two backends have in common: the rows of a pass, and how one is run."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from ember.backends.lowering import Request
from ember.plan.ops import Op, Plan
from ember.plan.sites import Site
from ember.row_tokens import RowToken

Precision = Literal["high", "fast"]
PRECISIONS = ("high", "fast")
Floats = NDArray[np.float32]
# One layer's cache: [keys or values, position, KV head, head_dim], as the backend computed it.
CacheValues = NDArray[Any]


@dataclass(frozen=True)
class PassRows:
    """The rows of one forward pass, already checked. Each sequence's rows are consecutive."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    sequences: NDArray[np.int32]
    wants_logits: NDArray[np.bool_]
    #: The rows whose embedding is not their token's.
    row_tokens: dict[int, RowToken] = field(default_factory=dict)
    #: Every row's values at an encoder's input, or at the sites that a run from a `start` reads.
    given: dict[Site, Floats] = field(default_factory=dict)


class Listener(Protocol):
    """Hears what a `Request` asked for. Values are in the order of the rows."""

    def on_site(self, site: Site, values: Floats) -> bool:
        """`values` is a new array. Return whether it may have been changed."""

    def on_taps(self, values: dict[Site, Floats]) -> None:
        """The arrays are only lent: they must be neither changed nor kept."""

    def on_op(self, op: Op, n_rows: int, start_ns: int, end_ns: int, output: Floats | None) -> None:
        """An op of a traced pass has run. `output` is lent, and None if it is not floats."""


class Session(Protocol):
    """The caches and working memory of one caller.

    A cache is written by position and has no length of its own. So a pass that fails leaves
    nothing to undo: what it wrote is overwritten before anything reads it.
    """

    position_bytes: int  # of cache, in the host's memory

    def require_room(self, n_positions: int, what: str) -> None:
        """Raise if a cache of that many positions cannot fit."""

    def forward(self, rows: PassRows, request: Request, listener: Listener) -> Floats:
        """Return a new array: the logits of the rows that want them."""

    def truncate(self, sequence: int, length: int) -> None:
        """Free what a sequence's first `length` positions do not need."""

    def fork(self, source: int, target: int) -> None:
        """Give `target` the cache of `source`. Neither sees what the other then writes."""

    def read(self, sequence: int, length: int) -> list[CacheValues]:
        """One array for each of the plan's caches."""

    def write(self, sequence: int, caches: list[CacheValues]) -> None:
        """The inverse of `read`."""


class Backend(Protocol):
    name: str
    precision: Precision
    plan: Plan

    def session(self) -> Session: ...

    def describe_placement(self) -> dict[str, str]:
        """For people: what runs where."""
