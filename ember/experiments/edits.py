"""Which values of a site an edit is for, and the edits that need no array. `Edits` runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, finite_number, one_of, whole_numbers
from ember.experiments.protocol import Event, Phase
from ember.formats.json_files import Json
from ember.plan.sites import Site, tidy

Floats = NDArray[np.float32]
Indices = int | Iterable[int] | None

WITH_HEADS = ("query", "key", "value", "pattern", "heads")


class Where(TypedDict, total=False):
    """Which part of a site an edit is for. By default, all of it."""

    heads: Indices
    neurons: Indices
    positions: Indices
    phase: Phase | None


class Edit(ABC):
    """`positions` are absolute. `neurons` index the last axis of any site."""

    kind: ClassVar[str]

    def __init__(
        self,
        site: str,
        *,
        heads: Indices = None,
        neurons: Indices = None,
        positions: Indices = None,
        phase: Phase | None = None,
    ) -> None:
        if not isinstance(site, str):
            raise EmberError(f"a site is a string such as '4:after_mlp', not {site!r}")
        self.site = tidy(site)
        self.heads, self.neurons, self.positions = (
            None if given is None else whole_numbers(name, given)
            for name, given in (("heads", heads), ("neurons", neurons), ("positions", positions))
        )
        if phase is not None:
            one_of("phase", phase, ("prefill", "decode"))
        self.phase = phase
        if heads is not None and self.site.stage not in WITH_HEADS:
            raise EmberError(f"{site} has no heads: only {', '.join(WITH_HEADS)} do")
        if neurons is not None and self.site.stage == "pattern":
            raise EmberError(f"{site} has no neurons")

    def _where(self) -> Json:
        where = {name: getattr(self, name) for name in Where.__annotations__}
        return {name: value for name, value in where.items() if value is not None}

    def __repr__(self) -> str:
        where = "".join(f", {name}={value!r}" for name, value in self._where().items())
        return f"{type(self).__name__}({str(self.site)!r}{where})"

    def _operand(self) -> Json:
        return {}

    def _describe(self) -> Json:
        return {"kind": self.kind, "site": str(self.site), **self._where(), **self._operand()}

    def _is_at(self, site: Site) -> bool:
        return self.site in (site, site.in_every_layer)

    def _rows(self, event: Event) -> NDArray[np.intp]:
        chosen = np.full(len(event.positions), self.phase in (None, event.phase))
        if self.positions is not None:
            chosen &= np.isin(event.positions, self.positions)
        return np.flatnonzero(chosen)

    def _axes(self, row_shape: tuple[int, ...]) -> list[list[int] | None]:
        """The chosen indices on each axis of a row, or None for all."""
        axes = [self.heads, self.neurons][-len(row_shape) :]
        for name, chosen, size in zip(
            ("head", "neuron")[-len(axes) :], axes, row_shape, strict=True
        ):
            if chosen is not None and max(chosen) >= size:
                raise EmberError(
                    f"{self!r}: there is no {name} {max(chosen)}, only 0 to {size - 1}"
                )
        return axes

    def _index(self, rows: NDArray[np.intp], row_shape: tuple[int, ...]) -> Any:
        if not any(axes := self._axes(row_shape)):
            return rows
        pairs = zip(axes, row_shape, strict=True)
        return np.ix_(rows, *(np.array(chosen or range(n)) for chosen, n in pairs))

    def _check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Before a call's prompts are read."""

    def _let_through(self, event: Event, values: NDArray[Any]) -> None:
        """Applies the edit's part that is linear in the old values, and is its own transpose."""
        self._apply(event, values)

    @abstractmethod
    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        """Returns the rows that were edited."""


class UniformEdit(Edit):
    """One that treats every prompt alike."""

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        index = self._index(rows := self._rows(event), values.shape[1:])
        if len(rows):
            with np.errstate(over="ignore", invalid="ignore"):
                values[index] = self._changed(
                    values[index], event.positions[rows], values.shape[1:]
                )
        return rows

    @abstractmethod
    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        """What the chosen values become."""


class Zero(UniformEdit):
    kind = "zero"

    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        return 0


class Scale(UniformEdit):
    kind = "scale"

    def __init__(self, site: str, factor: float, **where: Unpack[Where]) -> None:
        super().__init__(site, **where)
        self.factor = finite_number("a factor", factor)

    def _operand(self) -> Json:
        return {"factor": self.factor}

    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        return chosen * np.float32(self.factor)
