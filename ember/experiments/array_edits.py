"""Edits that take an array, whose axes must be matched to the site's."""

from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, one_of, warn
from ember.experiments.edits import BY_KEY, WITH_HEADS, Floats, Matched, UniformEdit, Where
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event
from ember.formats.json_files import Json, array_to_json

Axes = Literal["chosen", "all"]
Doubles = NDArray[np.float64]


class _ArrayEdit(UniformEdit):
    """The array is one row for every position, or has a first axis of positions.

    With `axes="all"`, each axis has all the site's positions, heads or neurons, as a capture does.
    With "chosen", it has those that the edit lists, in that order. Without `axes`, an axis that is
    as long as the edit's list is taken as chosen, with a warning if the other reading fits too.
    In an array that has all positions, a negative position counts from the array's own end.
    """

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: Axes | None = None,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, **where)
        if axes is not None:
            one_of("axes", axes, ("chosen", "all"))
        self.axes, self._doubts = axes, set[str]()
        self.array = self._checked(array)
        self._row_ndim = 2 if self.site.stage in WITH_HEADS else 1
        if not self.array.size or self.array.ndim > self._row_ndim + 1:
            raise EmberError(f"{self!r} cannot use an array of shape {self.array.shape}")
        self._by_position = self._has_positions()
        #: The array's row for each position, if the array has only those that are listed.
        self._row_of: dict[int, int] | None = None
        if self._by_position:
            listed = self.positions is not None and len(self.positions) == len(self.array)
            if axes == "chosen" and self.positions is not None and not listed:
                raise EmberError(f"{self!r} has an array with {len(self.array)} positions")
            if listed and axes != "all":
                self._row_of = {at: row for row, at in enumerate(self.positions or ())}
                self._doubt_order("positions", self.positions, len(self.array))
            else:
                for position in self.positions or ():
                    self._require_row_for(position)

    def _has_positions(self) -> bool:
        return self.array.ndim > self._row_ndim and len(self.array) > 1

    def _checked(self, given: object) -> Floats:
        try:
            if np.asarray(given).dtype.kind not in "fiu":
                raise TypeError(f"this {type(given).__name__} does not hold real numbers")
            with np.errstate(over="ignore"):
                array = np.array(given, np.float32, order="C")
        except (TypeError, ValueError) as error:
            raise EmberError(f"{self!r} needs an array: {error}") from error
        array.flags.writeable = False
        self._check_values(array)
        return array

    def _check_values(self, array: Floats) -> None:
        # Minus infinity is how a token, a key or an expert is banned.
        bans = np.isneginf(array) & (self.site.stage in ("after_logits", "scores", "router"))
        if not (np.isfinite(array) | bans).all():
            self._doubt("values that are not finite, which will spoil everything after them")

    def _doubt(self, problem: str) -> None:
        if problem not in self._doubts:
            self._doubts.add(problem)
            warn(f"{self!r} has {problem}")

    def _doubt_order(self, name: str, chosen: list[int] | None, size: int) -> None:
        """For an axis that is as long as `chosen`."""
        if self.axes is not None or not chosen or not -size <= min(chosen) <= max(chosen) < size:
            return
        if [index % size for index in chosen] != list(range(size)):
            self._doubt(
                f"an array whose {name} are taken in the order listed, which permutes them if it "
                'is a capture. Use Patch or axes="all" for a capture, or axes="chosen" to keep this'
            )

    def _doubt_heads(self, n_positions: int, row_shape: tuple[int, ...]) -> None:
        is_one_head = self.heads is not None and len(self.heads) == 1 and self.array.ndim == 2
        if self.axes is None and is_one_head and 1 < len(self.array) == row_shape[0] == n_positions:
            self._doubt(
                "an array whose first axis is taken as the heads, but is as long as the positions "
                'too. For positions, use Patch or write capture[:, [head]]; axes="all" keeps this'
            )

    def _require_row_for(self, position: int) -> None:
        if not -len(self.array) <= position < len(self.array):
            raise EmberError(
                f"{self!r} has values for positions 0 to {len(self.array) - 1}, but not {position}"
            )

    def _operand(self) -> Json:
        return {"array": array_to_json(self.array)} | ({"axes": self.axes} if self.axes else {})

    def _rows(self, event: Event) -> NDArray[np.intp]:
        rows = super()._rows(event)
        if not self._by_position or self.positions is not None or not len(rows):
            return rows
        if event.phase == "prefill":
            self._require_row_for(int(event.positions.max()))
        return rows[event.positions[rows] < len(self.array)]  # Generation may go on past them.

    def _fitted(self, at: Matched, row_shape: tuple[int, ...]) -> Floats:
        """The array, cut to what is chosen."""
        array = self.array
        self._doubt_heads(at.n_positions, row_shape)
        if self._row_of is not None:
            array = array[[self._row_of[position] for position in at.as_listed.tolist()]]
        elif self._by_position:
            array = array[at.as_listed]
        return self._cut(array, row_shape)

    def _cut(self, array: Floats, row_shape: tuple[int, ...]) -> Floats:
        """To the chosen heads and neurons."""
        if self.site.stage in BY_KEY and array.ndim:  # A pass has its own number of keys.
            missing = max(0, row_shape[-1] - array.shape[-1])
            array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)])[
                ..., : row_shape[-1]
            ]
        axes = self._axes(row_shape)
        for axis in range(-1, -1 - min(array.ndim, len(row_shape)), -1):
            chosen, size = axes[axis], array.shape[axis]
            if chosen and size == len(chosen) and self.axes != "all":
                name = "heads" if axis == -2 else "neurons"
                self._doubt_order(name, chosen, size)
                continue
            if not chosen and size == row_shape[axis]:
                continue
            if size != row_shape[axis] or self.axes == "chosen":
                raise EmberError(
                    f"{self!r} has an array of shape {self.array.shape}, "
                    f"but a row of the site has shape {row_shape}"
                )
            array = array.take(chosen or [], axis)
        return array


class Add(_ArrayEdit):
    kind = "add"
    _keeps_old = "all"

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        return chosen + self._fitted(at, row_shape)


class Replace(_ArrayEdit):
    """`at_first` is a row for position 0 alone, in the form of `array`'s own rows."""

    kind = "replace"
    _keeps_old = "none"

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: Axes | None = None,
        at_first: ArrayLike | None = None,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, array, axes=axes, **where)
        self.at_first = None if at_first is None else self._checked(at_first)
        if self.at_first is not None and (
            self._by_position or self.at_first.shape != self.array.shape
        ):
            raise EmberError(f"{self!r} needs at_first and its array to be one row each, alike")

    def _operand(self) -> Json:
        first = {} if self.at_first is None else {"at_first": array_to_json(self.at_first)}
        return super()._operand() | first

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        if self.at_first is None:
            return self._fitted(at, row_shape)
        is_first = (at.positions == 0).reshape(-1, *[1] * len(row_shape))
        first = self._cut(self.at_first, row_shape)
        return np.where(is_first, first, self._fitted(at, row_shape))


class ProjectOut(_ArrayEdit):
    """Removes the component along a direction. One of a head's size is removed from each head.

    With `subspace=True`, the array's first axis lists directions, and their whole span is removed
    at every chosen position. With False, that axis is the positions, as in other edits.
    """

    kind = "project-out"

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: Axes | None = None,
        subspace: bool | None = None,
        **where: Unpack[Where],
    ) -> None:
        if not isinstance(subspace, bool | None):
            raise EmberError(f"subspace must be True or False, not {subspace!r}")
        self.subspace = subspace
        super().__init__(site, array, axes=axes, **where)
        if subspace is None and self._by_position:
            self._doubt(
                f"{len(self.array)} directions, and removes each at one position only. "
                "subspace=True removes their span at every position, and False keeps this"
            )

    def _check_values(self, array: Floats) -> None:
        if not (array.ndim and np.isfinite(array).all() and array.any()):
            raise EmberError(f"{self!r} needs a direction: a finite vector that is not zero")

    def _has_positions(self) -> bool:
        return not self.subspace and super()._has_positions()

    def _operand(self) -> Json:
        return super()._operand() | ({} if self.subspace is None else {"subspace": self.subspace})

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        if not self.subspace:
            direction = self._fitted(at, row_shape).astype(np.float64)
            n_axes = min(direction.ndim, len(row_shape))
            directions = [direction.reshape(*direction.shape[:-n_axes], -1)]
        else:
            listed = [self._cut(each, row_shape) for each in np.atleast_2d(self.array)]
            n_axes, directions = listed[0].ndim, _at_right_angles(listed)
        x = np.ascontiguousarray(chosen, np.float64).reshape(*chosen.shape[:-n_axes], -1)
        for direction in directions:
            x = _without(x, direction)
        return x.reshape(chosen.shape)


def _without(x: Doubles, direction: Doubles) -> Doubles:
    # NumPy's own sum along the last axis: BLAS's order would depend on the CPU and the batch.
    square = np.maximum((direction * direction).sum(-1, keepdims=True), np.finfo(float).tiny)
    rest: Doubles = x - (x * direction).sum(-1, keepdims=True) / square * direction
    return rest


def _at_right_angles(directions: list[Floats]) -> list[Doubles]:
    """Gram and Schmidt's. One that the others span, up to float32's rounding, adds nothing."""
    basis: list[Doubles] = []
    for direction in directions:
        rest = whole = direction.astype(np.float64).reshape(-1)
        for earlier in basis * 2:  # A second round removes the first one's rounding.
            rest = _without(rest, earlier)
        if (rest * rest).sum() > 1e-12 * (whole * whole).sum():
            basis.append(rest)
    return basis
