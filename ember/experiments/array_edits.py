"""Edits that take an array, whose axes must be matched to the site's."""

from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, brief, one_of
from ember.experiments.edits import BY_KEY, WITH_HEADS, Matched, UniformEdit, Where
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event
from ember.formats.json_files import Json, array_to_json
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading

Axes = Literal["chosen", "all"]


class _ArrayEdit(UniformEdit):
    """An edit that matches the axes of an array to those of its site. `Add` gives the rules."""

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
        self.axes = axes
        self.array = self._checked(array)
        self._row_ndim = 2 if self.site.stage in WITH_HEADS else 1
        if not self.array.size or self.array.ndim > self._row_ndim + 1:
            raise EmberError(f"{self!r} cannot use an array of shape {self.array.shape}")
        self._by_position, self._tells_keys_apart = self._has_positions(), self.array.ndim > 0
        #: If the array has rows for the listed positions only: each position's row.
        self._row_of: dict[int, int] | None = None
        if self._by_position:
            listed = self.positions is not None and len(self.positions) == len(self.array)
            if axes == "chosen" and self.positions is not None and not listed:
                raise EmberError(f"{self!r} has an array with {len(self.array)} positions")
            if listed and axes != "all":
                self._row_of = {at: row for row, at in enumerate(self.positions or ())}
                self._require_one_order("positions", self.positions, self.array, 0)
            else:
                for position in self.positions or ():
                    self._require_row_for(position)

    def _shown_operands(self) -> list[str]:
        return [brief(self.array)] if hasattr(self, "array") else []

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
            self._refuse("has values that are not finite, which would spoil everything after them")

    def _require_one_order(
        self, name: str, chosen: list[int] | None, array: Floats, axis: int
    ) -> None:
        """Raise if an axis as long as `chosen` would give other values if it held all indices."""
        size = array.shape[axis]
        if self.axes is not None or not chosen or not -size <= min(chosen) <= max(chosen) < size:
            return
        if not np.array_equal(array.take(chosen, axis), array):
            self._refuse(
                f"has an array whose {name} have two readings. If it has all of them in order, as "
                'a capture does, use Patch or axes="all". If it has them as listed, axes="chosen"'
            )

    def _require_one_first_axis(self, event: Event, row_shape: tuple[int, ...]) -> None:
        """Raise if an array of all heads or neurons could be the positions of a single one."""
        chosen, size = self._axes(row_shape)[0], row_shape[0]
        if self.axes or self.array.ndim != len(row_shape):
            return
        is_a_mask = self.site.stage in BY_KEY and self.array.shape == (size, size)
        if len(chosen or ()) != 1 and not (is_a_mask and self.positions is None):
            return
        lengths = event.prompt_lengths
        counts = [len(event.positions)] if lengths is None else lengths.tolist()
        if 1 < len(self.array) == size and size in (*counts, len(self.positions or ())):
            name = "head" if len(row_shape) == 2 else "neuron"
            if (self.array != self.array[0]).any():
                self._refuse(
                    f"has an array whose first axis could be the {size} {name}s or {size} "
                    f"positions. For positions, use Patch or write capture[:, [{name}]]. For "
                    f'{name}s, pass axes="all"'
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
        """The part of the array for the matched rows and the chosen heads and neurons."""
        array = self.array
        self._require_one_first_axis(at.event, row_shape)
        if self._row_of is not None:
            array = array[[self._row_of[position] for position in at.as_listed.tolist()]]
        elif self._by_position:
            array = array[at.as_listed]
        return self._cut(array, row_shape)

    def _cut(self, array: Floats, row_shape: tuple[int, ...]) -> Floats:
        """Cut the array's last axes down to the chosen heads and neurons."""
        if self.site.stage in BY_KEY and array.ndim:
            array = _with_n_keys(array, row_shape[-1])
        axes = self._axes(row_shape)
        for axis in range(-1, -1 - min(array.ndim, len(row_shape)), -1):
            chosen, size = axes[axis], array.shape[axis]
            if chosen and size == len(chosen) and self.axes != "all":
                if size == row_shape[axis]:
                    self._require_one_order(("heads", "neurons")[axis], chosen, array, axis)
                continue
            if not chosen and size == row_shape[axis]:
                continue
            if size != row_shape[axis] or self.axes == "chosen":
                row = tuple(len(own) if own else n for own, n in zip(axes, row_shape, strict=True))
                part = "" if row == row_shape else f", and its chosen part {row}"
                raise EmberError(
                    f"{self!r} has an array of shape {self.array.shape}, but a row of the site has "
                    f"shape {row_shape}{part}. An axis of positions comes before all of a row's"
                )
            array = array.take(chosen or [], axis)
        return array


def _with_n_keys(array: Floats, n_keys: int) -> Floats:
    """Cut the last axis, or pad it with zeros. Each pass has its own number of keys."""
    padding = [(0, 0)] * (array.ndim - 1) + [(0, max(0, n_keys - array.shape[-1]))]
    return np.pad(array, padding)[..., :n_keys]


class Add(_ArrayEdit):
    """Adds an array to the chosen values, as in steering.

    An axis of positions, heads or neurons can hold either all of them, as a capture does, or only
    those that the edit lists. For example, with `positions=[4, 2]`, an array of two rows has
    position 4 first, and a longer one has position 0 first. In the longer one, a negative position
    counts from the array's own end.

    Args:
        site: A site such as "4:after_layer", or a pattern such as "2-5:after_layer".
        array: One row, which is added at every chosen position: [width], or [heads, head_dim] at a
            site with heads. Or a row for each position: [positions, ...].
        axes: "all" if each axis holds all the positions, heads or neurons, or "chosen" if it holds
            the listed ones, in the order listed. By default, an axis that is as long as the edit's
            list is taken as "chosen", and refused if "all" fits too and gives other values.
        **where: `heads`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "add"
    _keeps_old = "all"

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        return chosen + self._fitted(at, row_shape)


class Replace(_ArrayEdit):
    """Sets the chosen values to those of an array, as in mean ablation.

    To copy values from another run, `Patch` is simpler. At "scores", keys past the end of the
    array's rows are left alone. At "pattern", a row must cover every key that its position sees.

    Args:
        site: A site such as "9:heads", or a pattern such as "2-5:after_mlp".
        array: One row for every chosen position, or [positions, ...]. The rules are those of `Add`.
        axes: "all" or "chosen", as for `Add`.
        at_first: A row to use at position 0, whose values are often far larger than any others.
            `array` must then be one row of the same shape.
        **where: `heads`, `neurons`, `positions` and `phase`. See `Where`.
    """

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

    def _with_keys(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of the values without any keys that the array has no scores for."""
        is_cut = self.site.stage == "scores" and self.array.ndim and not is_first_reading()
        return values[..., : self.array.shape[-1]] if is_cut else values

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        return super()._apply(event, self._with_keys(values))

    def _let_through(self, event: Event, values: NDArray[Any]) -> None:
        super()._let_through(event, self._with_keys(values))

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        if self.site.stage == "pattern" and self.array.ndim:
            n_given, n_seen = self.array.shape[-1], int(at.positions.max()) + 1
            if n_given < n_seen:
                self._refuse(
                    f"has weights for {n_given} key(s), but position {n_seen - 1} sees {n_seen}: "
                    'pad the array with zeros, or narrow the edit with positions or phase="prefill"'
                )
        if self.at_first is None:
            return self._fitted(at, row_shape)
        is_first = (at.positions == 0).reshape(-1, *[1] * len(row_shape))
        first = self._cut(self.at_first, row_shape)
        return np.where(is_first, first, self._fitted(at, row_shape))


class ProjectOut(_ArrayEdit):
    """Removes the chosen values' component along a direction.

    Args:
        site: A site such as "4:after_layer", or a pattern such as "*:after_layer".
        array: The direction, [width], of any length but 0. At a site with heads, a direction of
            [head_dim] is removed from each head. For several directions, see `subspace`.
        axes: "all" or "chosen", as for `Add`.
        subspace: What the first axis of a [n, width] array means. With True, it lists directions,
            and their whole span is removed at every chosen position. With False, it has one
            direction for each position. Such an array is refused without it.
        **where: `heads`, `neurons`, `positions` and `phase`. See `Where`.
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
            self._refuse(
                f"has {len(self.array)} directions. Pass subspace=True to remove their span at "
                "every position, or subspace=False to remove each at its own position"
            )
        if self.site.stage in BY_KEY:
            self._refuse("needs rows of one width, but each position sees other keys: use a hook")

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
    """`x` less its component along `direction`, on the last axis."""
    # NumPy's own sum along the last axis: BLAS's order would depend on the CPU and the batch.
    square = np.maximum((direction * direction).sum(-1, keepdims=True), np.finfo(float).tiny)
    rest: Doubles = x - (x * direction).sum(-1, keepdims=True) / square * direction
    return rest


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
