"""What the two backends have in common: the rows of a pass, and how one is run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ember.plan.lowering import Request
from ember.plan.ops import Plan
from ember.plan.sites import Site

Floats = NDArray[np.float32]

# Gets a new array of a site's values, in the order of the rows. Says whether it changed them.
OnSite = Callable[[Site, Floats], bool]


@dataclass(frozen=True)
class PassRows:
    """The rows of one forward pass, already checked. Each sequence's rows are consecutive."""

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    sequences: NDArray[np.int32]
    wants_logits: NDArray[np.bool_]


class Session(Protocol):
    """The caches and working memory of one caller.

    A cache is written by position and has no length of its own. So a pass that fails leaves
    nothing to undo: what it wrote is overwritten before anything reads it.
    """

    def forward(self, rows: PassRows, request: Request, on_site: OnSite) -> Floats:
        """Return a new array: the logits of the rows that want them."""

    def release(self, sequence: int) -> None:
        """Free a sequence's cache."""


class Backend(Protocol):
    plan: Plan

    def session(self) -> Session: ...
