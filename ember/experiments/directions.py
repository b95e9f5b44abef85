"""Edits along a direction: adding it, removing it, and capping it."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, finite_number
from ember.experiments.array_edits import ArrayEdit, AxesReading
from ember.experiments.arrays import Use, as_basis, dot
from ember.experiments.edits import BY_KEY
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event
from ember.experiments.where import Matched, Old, Where
from ember.formats.json_files import Json
from ember.plan.products import repeatable_product as product
from ember.plan.values import Doubles, Floats


class _Directed(ArrayEdit):
    """An edit in float64, whose array may be a direction over one or both of a row's axes."""

    def _require_direction(self, array: Floats) -> None:
        if not (array.ndim and np.isfinite(array).all() and array.any()):
            raise EmberError(f"{self!r} needs a direction: a finite vector that is not zero")

    def _require_one_width(self) -> None:
        if self.site.stage in BY_KEY:
            self._refuse("needs rows of one width, but each position sees other keys: use a hook")

    def _direction(self, at: Matched, row_shape: tuple[int, ...]) -> tuple[Doubles, int]:
        """The direction with the axes that it spans made into one, and how many those are."""
        direction = self._fitted(at, row_shape).astype(np.float64)
        n_axes = min(direction.ndim, len(row_shape))
        return _flat(direction, n_axes), n_axes

    def _unit(self, at: Matched, row_shape: tuple[int, ...]) -> tuple[Doubles, int]:
        direction, n_axes = self._direction(at, row_shape)
        return direction / np.sqrt(_square(direction)), n_axes

    def _let_through(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        if not self._is_nonlinear:
            return super()._let_through(event, values, old)
        assert old is not None
        if len(rows := self._rows(event)):
            index = self._index(rows, values.shape[1:])
            unit, n_axes = self._unit(self._matched(event, rows), values.shape[1:])
            gradient, x = (_flat(each[index], n_axes) for each in (values, old.values))
            slope = self._slope(x, unit, old.holds_norms)
            values[index] = (gradient + dot(gradient, unit) * slope).reshape(values[index].shape)

    def _slope(self, x: Doubles, unit: Doubles, holds_norms: bool) -> Doubles:
        """A nonlinear edit adds some amount of `unit` to `x`. This is that amount's gradient."""
        raise NotImplementedError

    def _amount(self, x: Doubles, unit: Doubles) -> tuple[Doubles, Doubles | float]:
        """How much of `unit` the edit adds to `x`, and that amount's gradient by `unit`."""
        raise NotImplementedError

    def _uses(self) -> dict[str, Use]:
        return {"array": "direction"}

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        direction, n_axes = self._direction(at, row_shape)
        unit = direction / (length := np.sqrt(_square(direction)))
        g, (amount, slope) = _flat(gradient, n_axes), self._amount(_flat(old, n_axes), unit)
        by_unit = amount * g + dot(g, unit) * slope
        terms = (by_unit - dot(by_unit, unit) * unit) / length
        return super()._slopes(at, terms.reshape(gradient.shape), old, row_shape)


class Add(_Directed):
    """Adds an array to the chosen values, as in steering.

    An axis of positions, heads or neurons can hold either all of them, as a capture does, or only
    those that the edit lists. For example, with `positions=[4, 2]`, an array of two rows has
    position 4 first, and a longer one has position 0 first. In the longer one, a negative position
    counts from the array's own end.

    Args:
        site: A site such as "4:after_layer", or a pattern such as "2-5:after_layer".
        array: One row, which is added at every chosen position: [width], or [heads, head_dim] at a
            site with heads. Or a row for each position: [positions, ...]. Among several streams,
            [width] is added to each, or to the current one where the others are shelved.
            [streams, width] needs `streams`.
        axes: "all" if each axis holds all the positions, heads or neurons, or "chosen" if it holds
            the listed ones, in the order listed. By default, an axis that is as long as the edit's
            list is taken as "chosen", and refused if "all" fits too and gives other values.
        relative: Take the array as a direction, and add it at this many times each row's own
            length. With u the direction at length 1, a row h becomes h + relative |h| u.
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "add"
    _keeps_old = "all"
    _learns_from_old = False

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: AxesReading | None = None,
        relative: float | PerPrompt[float] | None = None,
        **where: Unpack[Where],
    ) -> None:
        self.relative = None if relative is None else finite_number("relative", relative)
        super().__init__(site, array, axes=axes, **where)
        if relative is not None:
            self._is_nonlinear = True
            self._require_direction(self.array)
            self._require_one_width()

    def _shown_operands(self) -> list[str]:
        shown = super()._shown_operands()
        return shown if self.relative is None else [*shown, f"relative={self.relative!r}"]

    def _operand(self) -> Json:
        return super()._operand() | ({} if self.relative is None else {"relative": self.relative})

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        if self.relative is None:
            return chosen + self._fitted(at, row_shape)
        unit, n_axes = self._unit(at, row_shape)
        x = _flat(chosen, n_axes)
        return (x + self._amount(x, unit)[0] * unit).reshape(chosen.shape)

    def _amount(self, x: Doubles, unit: Doubles) -> tuple[Doubles, Doubles | float]:
        return (self.relative or 0.0) * np.sqrt(dot(x, x)), 0.0

    def _uses(self) -> dict[str, Use]:
        return {"array": "vector" if self.relative is None else "direction"}

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        kind = ArrayEdit if self.relative is None else _Directed
        return kind._slopes(self, at, gradient, old, row_shape)

    def _slope(self, x: Doubles, unit: Doubles, holds_norms: bool) -> Doubles:
        slope: Doubles = (self.relative or 0.0) * x / np.sqrt(_square(x))
        return np.zeros_like(x) if holds_norms else slope


class ProjectOut(_Directed):
    """Removes the chosen values' component along a direction.

    Args:
        site: A site such as "4:after_layer", or a pattern such as "*:after_layer".
        array: The direction, [width], of any length but 0. At a site with heads, a direction of
            [head_dim] is removed from each head. For several directions, see `subspace`.
        axes: "all" or "chosen", as for `Add`.
        subspace: What the first axis of a [n, width] array means. With True, it lists directions,
            and their whole span is removed at every chosen position. With False, it has one
            direction for each position. Such an array is refused without it.
        fraction: How much of the component is removed. 0.5 halves it, and 2 turns it round.
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "project-out"

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: AxesReading | None = None,
        subspace: bool | None = None,
        fraction: float | PerPrompt[float] = 1.0,
        **where: Unpack[Where],
    ) -> None:
        if not isinstance(subspace, bool | None):
            raise EmberError(f"subspace must be True or False, not {subspace!r}")
        self.subspace, self.fraction = subspace, finite_number("fraction", fraction)
        super().__init__(site, array, axes=axes, **where)
        if subspace is None and self._by_position:
            self._refuse(
                f"has {len(self.array)} directions. Pass subspace=True to remove their span at "
                "every position, or subspace=False to remove each at its own position"
                + self._or_streams
            )
        self._require_one_width()

    def _check_values(self, array: Floats) -> None:
        self._require_direction(array)

    def _shown_operands(self) -> list[str]:
        shown = super()._shown_operands()
        return shown if self.fraction == 1 else [*shown, f"fraction={self.fraction!r}"]

    @property
    def _has_a_first_axis(self) -> bool:
        return not self.subspace and super()._has_a_first_axis

    def _has_positions(self) -> bool:
        return not self.subspace and super()._has_positions()

    def _operand(self) -> Json:
        given: Json = {} if self.subspace is None else {"subspace": self.subspace}
        return (
            super()._operand() | given | ({} if self.fraction == 1 else {"fraction": self.fraction})
        )

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        if not self.subspace:
            direction, n_axes = self._direction(at, row_shape)
            directions = [direction]
        else:
            listed = [self._cut(each, row_shape) for each in np.atleast_2d(self.array)]
            n_axes, directions = listed[0].ndim, _at_right_angles(listed)
        x = _flat(chosen, n_axes)
        for direction in directions:
            x = _without(x, direction, self.fraction)
        return x.reshape(chosen.shape)

    def _amount(self, x: Doubles, unit: Doubles) -> tuple[Doubles, Doubles | float]:
        return -self.fraction * dot(x, unit), -self.fraction * x

    @property
    def _is_a_span(self) -> bool:
        return bool(self.subspace) and self.array.ndim > 1

    def _uses(self) -> dict[str, Use]:
        return {"array": "basis" if self._is_a_span else "direction"}

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        """The array's gradient. For a span, that is of its orthonormal rows, which are learned."""
        if not self._is_a_span:
            return super()._slopes(at, gradient, old, row_shape)
        if self.array.ndim > 2 or self.neurons:
            raise EmberError(f"{self!r} can be learned only as [rank, width], without neurons=")
        basis = as_basis(self.array)
        g, x = (each.reshape(-1, basis.shape[1]) for each in (gradient, old))
        slope = product(product(x, basis.T).T, g) + product(product(g, basis.T).T, x)
        return {"array": -self.fraction * (slope - product(product(slope, basis.T), basis))}


class Cap(_Directed):
    """Lowers the chosen values along a direction to a ceiling, as in activation capping.

    With u the direction at length 1, a row h becomes h - max(h . u - ceiling, 0) u. Rows under the
    ceiling keep their bits. For a floor, give minus the direction and minus the floor.

    Args:
        site: A site such as "8:after_layer", or a pattern such as "8-11:after_layer".
        array: The direction, [width], of any length but 0. At a site with heads, a direction of
            [head_dim] caps each head by itself.
        ceiling: The most that h . u may be.
        axes: "all" or "chosen", as for `Add`.
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "cap"
    _is_nonlinear = True

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        ceiling: float | PerPrompt[float],
        *,
        axes: AxesReading | None = None,
        **where: Unpack[Where],
    ) -> None:
        self.ceiling = finite_number("a ceiling", ceiling)
        super().__init__(site, array, axes=axes, **where)
        self._require_one_width()
        if self._by_position:
            raise EmberError(
                f"{self!r} takes one direction: for several, list several edits{self._or_streams}"
            )

    def _check_values(self, array: Floats) -> None:
        self._require_direction(array)

    def _shown_operands(self) -> list[str]:
        return [*super()._shown_operands(), repr(self.ceiling)]

    def _operand(self) -> Json:
        return super()._operand() | {"ceiling": self.ceiling}

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        unit, n_axes = self._unit(at, row_shape)
        excess = dot(x := _flat(chosen, n_axes), unit) - self.ceiling
        return np.where(excess > 0, x - excess * unit, x).reshape(chosen.shape)

    def _slope(self, x: Doubles, unit: Doubles, holds_norms: bool) -> Doubles:
        return np.where(dot(x, unit) - self.ceiling > 0, -unit, 0.0)

    def _amount(self, x: Doubles, unit: Doubles) -> tuple[Doubles, Doubles | float]:
        excess = dot(x, unit) - self.ceiling
        return -np.maximum(excess, 0), np.where(excess > 0, -x, 0.0)


def _flat(values: NDArray[Any], n_axes: int) -> Doubles:
    return np.ascontiguousarray(values, np.float64).reshape(*values.shape[:-n_axes], -1)


def _square(x: Doubles) -> Doubles:
    """The square of each row's length, but never 0."""
    return np.maximum(dot(x, x), np.finfo(float).tiny)


def _without(x: Doubles, direction: Doubles, share: float = 1.0) -> Doubles:
    """`x` less a `share` of its component along `direction`, on the last axis."""
    return x - share * dot(x, direction) / _square(direction) * direction


def _at_right_angles(directions: list[Floats]) -> list[Doubles]:
    """An orthogonal basis of the directions' span, by Gram-Schmidt.

    A direction that the earlier ones span, up to float32's rounding, is left out.
    """
    basis: list[Doubles] = []
    for direction in directions:
        rest = whole = direction.astype(np.float64).reshape(-1)
        for earlier in (*basis, *basis):  # The second round removes the first one's rounding.
            rest = _without(rest, earlier)
        if (rest * rest).sum() > 1e-12 * (whole * whole).sum():
            basis.append(rest)
    return basis
