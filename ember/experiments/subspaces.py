"""Edits that change a row only inside a subspace: distributed interchange, and LoReFT's."""

from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, brief, naming
from ember.experiments.arrays import Shared, Use, as_basis, frozen_copy, is_tracked, slant
from ember.experiments.edits import BY_KEY, Edit
from ember.experiments.patch import Captured, Patch, per_prompt
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event
from ember.experiments.uniform import UniformEdit
from ember.experiments.where import Matched, Old, Where
from ember.formats.json_files import Json, array_to_json
from ember.plan.products import repeatable_product as product
from ember.plan.values import Doubles, Floats

_HALF_PRECISION = 0.02  # The slant of orthonormal rows that were stored as bfloat16 is below this.


class _InSubspace(Edit):
    """An edit that adds a sum of its basis's rows to the chosen values, in float64."""

    basis: Floats

    def _array_of(self, name: str, given: object) -> Floats:
        array = super()._array_of(name, given)
        if name == "bias":
            return array.reshape(-1) if array.ndim < 2 else array
        if not 0 < array.ndim <= 2 or not 0 < len(np.atleast_2d(array)) <= array.shape[-1]:
            raise EmberError(
                f"{self!r} needs a {name} of [rank, width], whose rank is at most its width, "
                f"not {array.shape}"
            )
        if self.site.stage in BY_KEY:
            raise EmberError(f"{self!r} needs rows of one width, but each position sees other keys")
        array = np.atleast_2d(array)
        with naming(repr(self)):
            return frozen_copy(as_basis(array)) if name == "basis" else array

    def _shown_operands(self) -> list[str]:
        shown = [brief(self.basis)] if hasattr(self, "basis") else []
        return shown + super()._shown_operands()

    def _described_arrays(self) -> Json:
        arrays = {name: getattr(self, name) for name in self._uses()}
        return {name: array_to_json(x) for name, x in arrays.items() if x is not None}

    @property
    def _operand_width(self) -> int | None:
        return int(self.basis.shape[1])

    @property
    def _rows_of_basis(self) -> Doubles:
        return self.basis.astype(np.float64)

    def _flat(self, chosen: NDArray[Any]) -> Doubles:
        if (width := chosen[0].size) != self.basis.shape[1]:
            one = ", or choose one with streams" if self._has_streams(chosen.shape[1:]) else ""
            raise EmberError(
                f"{self!r} has a basis of the shape {self.basis.shape}, but it chooses {width} "
                f"values in a row: give [rank, {width}]{one}"
            )
        return chosen.reshape(len(chosen), width).astype(np.float64)

    def _moved(self, chosen: NDArray[Any], amounts: Doubles, rows: Doubles) -> Doubles:
        return (self._flat(chosen) + product(amounts, rows)).reshape(chosen.shape)

    def _along(self, x: Doubles) -> Doubles:
        """Each row's coordinates in the subspace."""
        return product(x, self._rows_of_basis.T)

    def _reading(self) -> Doubles:
        """The derivative of the amounts that are added, with respect to a row: [rank, width]."""
        raise NotImplementedError

    def _let_through(self, event: Event, values: NDArray[Any], old: Old | None) -> None:
        if len(rows := self._rows(event)):
            gradient = values[index := self._index(rows, values.shape[1:])]
            values[index] = self._moved(
                gradient, self._along(self._flat(gradient)), self._reading()
            )


class Interchange(_InSubspace, Patch):
    """Gives the chosen values another run's coordinates in a subspace, and keeps all others.

    With B the basis and s the run's row, a row h becomes h + BᵀB (s - h). This is the edit of
    distributed alignment search (DAS), and `research.fit` learns its basis.

    Args:
        site: A site such as "8:after_layer".
        basis: Rows that span the subspace, [rank, width], or one direction. They are made
            orthonormal. The width is that of a row's chosen values, with heads side by side.
        run: A result of `model.run` that captured the site, or a list with one for each prompt.
        **where: `heads`, `neurons`, `positions` and `phase`, as for `Patch`.
    """

    kind = "interchange"
    _hides_tokens = False

    def __new__(cls, site: Any = None, basis: Any = None, run: Any = None, **where: Any) -> Any:
        return Edit.__new__(cls, site, basis, per_prompt(run), **where)

    def __init__(
        self,
        site: str,
        basis: ArrayLike | PerPrompt[ArrayLike],
        run: Captured | Iterable[Captured] | PerPrompt[Captured],
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, run, keep=None, **where)
        self.basis = self._own_array("basis", basis)

    def _uses(self) -> dict[str, Use]:
        return {"basis": "basis"}

    def _operand(self) -> Json:
        return super()._operand() | self._described_arrays()

    def _merged(self, chosen: Floats, source: Floats, row_shape: tuple[int, ...]) -> ArrayLike:
        amounts = self._along(self._flat(source) - self._flat(chosen))
        return self._moved(chosen, amounts, self._rows_of_basis)

    def _reading(self) -> Doubles:
        return -self._rows_of_basis

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        source = self._source_of(at, row_shape)
        g, change = self._flat(gradient), self._flat(source) - self._flat(old)
        return {"basis": product(self._along(change).T, g) + product(self._along(g).T, change)}


class LowRank(_InSubspace, UniformEdit):
    """Sets the chosen values' coordinates in a subspace to a linear function of those values.

    With B the basis, a row h becomes h + Bᵀ (W h + b - B h). This is the edit of LoReFT, and
    `research.fit` learns all three arrays. Given only a basis, it changes nothing yet.

    Args:
        site: A site such as "8:after_layer".
        basis: Rows that span the subspace, [rank, width], as for `Interchange`. With a `weight`,
            they must be orthonormal already.
        weight: W, [rank, width]. By default, the basis.
        bias: b, [rank]. By default, zeros.
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "low-rank"

    def __init__(
        self,
        site: str,
        basis: ArrayLike | PerPrompt[ArrayLike],
        weight: ArrayLike | PerPrompt[ArrayLike] | None = None,
        bias: ArrayLike | PerPrompt[ArrayLike] | None = None,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, **where)
        self.basis = self._own_array("basis", basis)
        self.weight = self.basis if weight is None else self._own_array("weight", weight)
        self.bias = self._own_array("bias", np.zeros(len(self.basis)) if bias is None else bias)
        if (self.weight.shape, self.bias.shape) != (self.basis.shape, self.basis.shape[:1]):
            raise EmberError(
                f"{self!r} needs a weight of the shape {self.basis.shape} and a bias of "
                f"{self.basis.shape[:1]}, not {self.weight.shape} and {self.bias.shape}"
            )
        is_given = weight is not None and not (is_tracked(basis) or isinstance(basis, Shared))
        if is_given and slant(np.atleast_2d(frozen_copy(basis))) > _HALF_PRECISION:
            raise EmberError(f"{self!r} has a weight, so its basis must have orthonormal rows")

    def _uses(self) -> dict[str, Use]:
        return {"basis": "basis", "weight": "weight", "bias": "weight"}

    def _operand(self) -> Json:
        return self._described_arrays()

    def _reading(self) -> Doubles:
        return self.weight - self._rows_of_basis

    def _amounts(self, x: Doubles) -> Doubles:
        return product(x, self._reading().T) + self.bias

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        return self._moved(chosen, self._amounts(self._flat(chosen)), self._rows_of_basis)

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        g, x = self._flat(gradient), self._flat(old)
        of_weight = product((along := self._along(g)).T, x)
        of_basis = product(self._amounts(x).T, g) - of_weight
        return {"basis": of_basis, "weight": of_weight, "bias": along.sum(axis=0)}
