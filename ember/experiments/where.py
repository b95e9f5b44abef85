"""Which part of a site an edit is for, and the rows that it is shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event, Phase
from ember.plan.values import Floats
from ember.text.roles import Region

Selection = int | Iterable[int] | PerPrompt[int | Iterable[int]] | None
Streams = Selection | Literal["all"]
Positions = int | Iterable[int] | Region | PerPrompt[int | Iterable[int] | Region] | None


class Where(TypedDict, total=False):
    """The keyword arguments that say which part of a site an edit is for. By default, all of it.

    Every edit takes them. `heads`, `streams`, `neurons` and `positions` are each a number, a list
    of numbers, or a `PerPrompt` of those.

    Attributes:
        heads: Selection of the heads, at a site whose rows are [heads, ...], such as "9:heads".
        streams: Selection of the residual streams, in a model that has several. -1 is the last.
            With any selection, or "all", an array of two axes is [streams, width]. Where
            streams are shelved, an edit with a vector of [width] is by default for the last.
        neurons: Selection along a row's last axis: neurons, features, or columns of the residual
            stream. "scores" and "pattern" take none.
        positions: Token positions, counted from 0. A negative one counts from the end of each
            prompt, so -1 is the prompt's last token, and never a generated one. They may also be
            a slice or an `ember.Role`.
        phase: "prefill" to edit only the prompt, or "decode" to edit only generated tokens.
    """

    heads: Selection
    streams: Streams
    neurons: Selection
    positions: Positions
    phase: Phase | None


_Step = TypeVar("_Step")


class Old(NamedTuple):
    """A site's values before an edit, for the rows of a gradient."""

    values: Floats
    #: Whether a norm counts as a constant, as it does in direct attribution.
    holds_norms: bool = False

    def of(self, rows: Any) -> Old:
        return self._replace(values=self.values[rows])


class Matched(NamedTuple):
    """The rows of an event that an edit applies to."""

    event: Event
    rows: NDArray[np.intp]
    positions: NDArray[np.int32]
    #: The same positions as the edit lists them, which may be from the prompt's end.
    as_listed: NDArray[np.int32]

    def of(self, some: slice) -> Matched:
        return Matched(self.event, self.rows[some], self.positions[some], self.as_listed[some])


def last_to_first(
    steps: list[_Step], old: Old | None, apply: Callable[[_Step, Floats], object]
) -> Iterable[tuple[_Step, Old | None]]:
    """Steps that change one site, in a gradient's order, each with the values that it was given."""
    olds = [old]
    for step in steps[:-1]:
        olds.append(old := old and old._replace(values=old.values.copy()))
        if old:
            apply(step, old.values)
    return reversed(list(zip(steps, olds, strict=False)))
