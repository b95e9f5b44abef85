"""Single edits: what to do to which values of a site. `Edits` runs them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, finite_number, one_of, whole_numbers
from ember.experiments.protocol import Event, Phase
from ember.formats.json_files import Json, array_from_json, array_to_json
from ember.plan.sites import Site, tidy

Floats = NDArray[np.float32]
Indices = int | Iterable[int] | None

_WITH_HEADS = ("query", "key", "value", "pattern", "heads")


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
        if heads is not None and self.site.stage not in _WITH_HEADS:
            raise EmberError(f"{site} has no heads: only {', '.join(_WITH_HEADS)} do")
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

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        """Returns the rows that were edited."""
        rows, axes = self._rows(event), self._axes(values.shape[1:])
        if len(rows):
            index: Any = rows
            if any(axes):
                pairs = zip(axes, values.shape[1:], strict=True)
                index = np.ix_(rows, *(np.array(chosen or range(n)) for chosen, n in pairs))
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


class Zero(Edit):
    kind = "zero"

    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        return 0


class Scale(Edit):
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


class _ArrayEdit(Edit):
    """The array is one row for every position, or has a first axis of positions.

    That axis follows `positions` if it is as long, and otherwise counts from position 0, as a
    capture does. Likewise an axis of heads or neurons has either the chosen ones or all.
    """

    def __init__(self, site: str, array: ArrayLike, **where: Unpack[Where]) -> None:
        super().__init__(site, **where)
        try:
            if np.asarray(array).dtype.kind not in "fiu":
                raise TypeError(f"this {type(array).__name__} does not hold real numbers")
            self.array = np.array(array, np.float32, order="C")
        except (TypeError, ValueError) as error:
            raise EmberError(f"{self!r} needs an array: {error}") from error
        self.array.flags.writeable = False
        self._row_ndim = 2 if self.site.stage in _WITH_HEADS else 1
        if not self.array.size or self.array.ndim > self._row_ndim + 1:
            raise EmberError(f"{self!r} cannot use an array of shape {self.array.shape}")
        #: The position of each of the array's rows, if they differ.
        self._covers: list[int] | None = None
        if self.array.ndim > self._row_ndim and len(self.array) > 1:
            listed = self.positions is not None and len(self.positions) == len(self.array)
            self._covers = self.positions if listed else list(range(len(self.array)))
            if not listed and self.positions is not None:
                self._require_row_for(max(self.positions))

    def _require_row_for(self, position: int) -> None:
        if position >= len(self.array):
            raise EmberError(
                f"{self!r} has values for positions 0 to {len(self.array) - 1}, but not {position}"
            )

    def _operand(self) -> Json:
        return {"array": array_to_json(self.array)}

    def _rows(self, event: Event) -> NDArray[np.intp]:
        rows = super()._rows(event)
        if self._covers is None or self.positions is not None or not len(rows):
            return rows
        if event.phase == "prefill":
            self._require_row_for(int(event.positions.max()))
        return rows[event.positions[rows] < len(self.array)]  # Generation may go on past them.

    def _fitted(self, positions: NDArray[np.int32], row_shape: tuple[int, ...]) -> Floats:
        """The array, cut to what is chosen."""
        array = self.array
        if self._covers is not None:
            row_of = {position: row for row, position in enumerate(self._covers)}
            array = array[[row_of[position] for position in positions.tolist()]]
        if self.site.stage == "pattern" and array.ndim:  # A pass has its own number of keys.
            missing = max(0, row_shape[-1] - array.shape[-1])
            array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)])[
                ..., : row_shape[-1]
            ]
        axes = self._axes(row_shape)
        for axis in range(-1, -1 - min(array.ndim, len(row_shape)), -1):
            chosen, size = axes[axis], array.shape[axis]
            if size == (len(chosen) if chosen else row_shape[axis]):
                continue
            if size != row_shape[axis]:
                raise EmberError(
                    f"{self!r} has an array of shape {self.array.shape}, "
                    f"but a row of the site has shape {row_shape}"
                )
            array = array.take(chosen or [], axis)
        return array


class Add(_ArrayEdit):
    kind = "add"

    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        return chosen + self._fitted(positions, row_shape)


class Replace(_ArrayEdit):
    kind = "replace"

    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        return self._fitted(positions, row_shape)


class ProjectOut(_ArrayEdit):
    """Removes the component along a direction. One of a head's size is removed from each head."""

    kind = "project-out"

    def __init__(self, site: str, array: ArrayLike, **where: Unpack[Where]) -> None:
        super().__init__(site, array, **where)
        if not (self.array.ndim and np.isfinite(self.array).all() and self.array.any()):
            raise EmberError(f"{self!r} needs a direction: a finite vector that is not zero")

    def _changed(
        self, chosen: Floats, positions: NDArray[np.int32], row_shape: tuple[int, ...]
    ) -> ArrayLike:
        # NumPy's own sum along the last axis: BLAS's order would depend on the CPU and the batch.
        direction = self._fitted(positions, row_shape).astype(np.float64)
        n_axes = min(direction.ndim, len(row_shape))
        direction = direction.reshape(*direction.shape[:-n_axes], -1)
        x = np.ascontiguousarray(chosen, np.float64).reshape(*chosen.shape[:-n_axes], -1)
        square = np.maximum((direction * direction).sum(-1, keepdims=True), np.finfo(float).tiny)
        rest: ArrayLike = x - (x * direction).sum(-1, keepdims=True) / square * direction
        return np.reshape(rest, chosen.shape)


KINDS: dict[str, type[Edit]] = {edit.kind: edit for edit in (Zero, Scale, Add, Replace, ProjectOut)}


def rebuild_edit(described: Json) -> Edit:
    """The inverse of `Edit._describe`."""
    try:
        fields = dict(described)
        one_of("an edit's kind", kind := fields.pop("kind"), tuple(KINDS))
        if stored := fields.get("array"):
            fields["array"] = array_from_json(stored)
        return KINDS[kind](**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise EmberError(f"an edit cannot be read: {error!r}") from error
