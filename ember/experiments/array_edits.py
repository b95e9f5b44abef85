"""Edits that take an array, whose axes must be matched to the site's."""

from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, brief, one_of
from ember.experiments.arrays import Use, is_tracked, summed_back
from ember.experiments.edits import BY_KEY, WITH_HEADS, Edit
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event
from ember.experiments.uniform import UniformEdit
from ember.experiments.where import Matched, Old, Where
from ember.formats.json_files import Json, array_to_json
from ember.plan.sites import STREAM_STAGES
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.text.regions import Text
from ember.text.roles import Region, Role

AxesReading = Literal["chosen", "all"]


class ArrayEdit(UniformEdit):
    """An edit that matches the axes of an array to those of its site. `Add` gives the rules."""

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: AxesReading | None = None,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, **where)
        if axes is not None:
            one_of("axes", axes, ("chosen", "all"))
        self.axes = axes
        self.array = self._own_array("array", array)
        has_streams = self.streams or (self.site.stage in STREAM_STAGES and self.array.ndim == 3)
        self._row_ndim = 2 if has_streams or self.site.stage in WITH_HEADS else 1
        if not self.array.size or self.array.ndim > self._row_ndim + 1:
            raise EmberError(f"{self!r} cannot use an array of shape {self.array.shape}")
        self._by_position, self._tells_keys_apart = self._has_positions(), self.array.ndim > 0
        #: If the array has rows for the listed positions only: each position's row.
        self._row_of: dict[int, int] | None = None
        #: The same for a region: whether the array's row n is for the region's position n.
        self._is_by_rank = axes == "chosen"
        if self._by_position and not isinstance(self.positions, Region):
            listed = self.positions is not None and len(self.positions) == len(self.array)
            if axes == "chosen" and self.positions is not None and not listed:
                raise EmberError(f"{self!r} has an array with {len(self.array)} positions")
            if listed and axes != "all":
                self._row_of = {at: row for row, at in enumerate(self.positions or ())}
                self._require_one_order("positions", self.positions, self.array, 0)
            else:
                for position in self.positions or ():
                    self._require_row_for(position)

    def _bound(self, text: Text) -> Edit:
        own = super()._bound(text)
        if not (self._by_position and isinstance(self.positions, Region)):
            return own
        assert isinstance(own, ArrayEdit)
        n_rows, length, found = len(self.array), len(text.prompt), own._in_region
        counts = [len(found.listed), len(found.below(text.end))]
        if self._is_absolute and isinstance(self.positions, slice) and self.positions.stop:
            counts.append(len(range(self.positions.stop)[self.positions]))  # It may be cut short.
            if counts[0] < counts[-1] == n_rows >= length and not self.axes:
                raise EmberError('its array has two readings: pass axes="chosen" or axes="all"')
        is_chosen = n_rows in counts or bool(self.axes and found.later and n_rows > counts[0])
        own._is_by_rank = is_chosen and self.axes != "all"
        if self.axes == "all" or (own._is_by_rank and (self.axes or counts[0])):
            return own
        # Another chat has the role elsewhere, so only an array of this prompt's length will do.
        is_whole = n_rows == length if isinstance(self.positions, Role) else n_rows > counts[0]
        if self.axes or not (is_whole and counts[0]):
            raise EmberError(
                f"its array has {n_rows} positions, but it chooses {counts[0]} of the prompt's "
                f'{length}. Give one row, or a row for each chosen position with axes="chosen", '
                f'or for every position with axes="all"{self._or_streams}'
            )
        return own

    def _shown_operands(self) -> list[str]:
        return [brief(self.array)] if hasattr(self, "array") else []

    @property
    def _operand_width(self) -> int | None:
        is_flat = self.array.ndim == 1 or (self.array.ndim == 2 and not self._has_a_first_axis)
        return self.array.shape[-1] if is_flat else None

    def _has_positions(self) -> bool:
        return self.array.ndim > self._row_ndim and len(self.array) > 1

    def _check_values(self, array: Floats) -> None:
        # Minus infinity is how a token, a key or an expert is banned.
        may_ban = self.site.stage in ("after_logits", "scores", "router")
        super()._check_values(array[~np.isneginf(array)] if may_ban else array)

    def _uses(self) -> dict[str, Use]:
        return {"array": "vector"}

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        """The array's gradient, in an edit whose new values have the array as a term."""

        def spread(array: NDArray[Any]) -> Floats:
            return self._with(array=array)._fitted(at, row_shape)

        return {"array": summed_back(gradient, self.array.shape, spread)}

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

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        self._require_row_axes(values.shape[1:])
        return super()._apply(event, values)

    def _require_row_axes(self, row_shape: tuple[int, ...]) -> None:
        """Raise if the edit, made without a model, guessed wrongly whether a row has streams."""
        if self._row_ndim > len(row_shape) and not self.streams:
            raise EmberError(f"{self!r} cannot use an array of shape {self.array.shape}")
        if self._row_ndim < len(row_shape) and self._has_a_first_axis:
            raise EmberError(
                f"{self!r} has an array of two axes, and a row here has the shape {row_shape}. If "
                'it is [streams, width], pass streams="all" or a list. An array with positions '
                "is [positions, streams, width], and a vector of [width] needs neither"
            )

    @property
    def _or_streams(self) -> str:
        """The end of an error that took the array's first axis for positions."""
        may_be = self.site.stage in STREAM_STAGES and self._row_ndim == 1
        return '. If its rows are a model\'s residual streams, pass streams="all"' * may_be

    @property
    def _has_a_first_axis(self) -> bool:
        """Whether the array has two axes, of which the first is of positions or of a row."""
        return self.array.ndim == 2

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
        if 1 < len(self.array) == size and size in (*counts, len(self._listed or ())):
            name = self._axis_names(row_shape)[0]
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
                + self._or_streams
            )

    def _operand(self) -> Json:
        return {"array": array_to_json(self.array)} | ({"axes": self.axes} if self.axes else {})

    def _rows(self, event: Event) -> NDArray[np.intp]:
        rows = super()._rows(event)
        if not self._by_position or self._listed is not None or not len(rows):
            return rows
        own = self._array_rows(event)[rows]
        if event.phase == "prefill":
            self._require_row_for(int(own.max()))
            self._require_row_for(int(own.min()))
        return rows[own < len(self.array)]  # Generation may go on past them.

    def _array_rows(self, event: Event) -> NDArray[Any]:
        """For each row of the event, its row in an array that is not by listed position."""
        if self._is_by_rank and isinstance(self.positions, Region):
            return self._in_region.ranks(event.positions)
        return self._as_listed(event)

    def _fitted(self, at: Matched, row_shape: tuple[int, ...]) -> Floats:
        """The part of the array for the matched rows and the chosen heads and neurons."""
        array = self.array
        self._require_one_first_axis(at.event, row_shape)
        if self._row_of is not None:
            array = array[[self._row_of[position] for position in at.as_listed.tolist()]]
        elif self._by_position:
            array = array[self._array_rows(at.event)[at.rows]]
        return self._cut(array, row_shape)

    def _cut(self, array: Floats, row_shape: tuple[int, ...]) -> Floats:
        """Cut the array's last axes down to the chosen heads and neurons."""
        if self.site.stage in BY_KEY and array.ndim:
            array = _with_n_keys(array, row_shape[-1])
        if self._has_streams(row_shape) and not self.neurons and row_shape[0] > 1:
            is_side_by_side = array.shape == (row_shape[0] * row_shape[1],)  # As a probe's is.
            array = array.reshape(row_shape) if is_side_by_side else array
        axes = self._axes(row_shape)
        for axis in range(-1, -1 - min(array.ndim, len(row_shape)), -1):
            chosen, size = axes[axis], array.shape[axis]
            if chosen and size == len(chosen) and self.axes != "all":
                if size == row_shape[axis]:
                    name = self._axis_names(row_shape)[axis]
                    self._require_one_order(f"{name}s", chosen, array, axis)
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


class Replace(ArrayEdit):
    """Sets the chosen values to those of an array, as in mean ablation.

    To copy values from another run, `Patch` is simpler. At "scores", keys past the end of the
    array's rows are left alone. At "pattern", a row must cover every key that its position sees.

    Args:
        site: A site such as "9:heads", or a pattern such as "2-5:after_mlp".
        array: One row for every chosen position, or [positions, ...]. The rules are those of `Add`.
        axes: "all" or "chosen", as for `Add`.
        at_first: A row to use at position 0, whose values are often far larger than any others.
            `array` must then be one row of the same shape.
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "replace"
    _hides_tokens = True
    _keeps_old = "none"
    _learns_from_old = False

    def __init__(
        self,
        site: str,
        array: ArrayLike | PerPrompt[ArrayLike],
        *,
        axes: AxesReading | None = None,
        at_first: ArrayLike | None = None,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, array, axes=axes, **where)
        if is_tracked(at_first):
            raise EmberError(f"{self!r} has no gradient for at_first: give position 0 its own edit")
        self.at_first = None if at_first is None else self._array_of("at_first", at_first)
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

    def _let_through(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        super()._let_through(event, self._with_keys(values), old)

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        if self.at_first is not None:
            gradient[at.positions == 0] = 0
        return super()._slopes(at, gradient, old, row_shape)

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
