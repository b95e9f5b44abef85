"""What edits do with arrays of their own: read them, lay masks over a row, and sum gradients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.where import Matched
from ember.plan.values import Doubles, Floats

#: What an array is to an edit, which decides how it is learned. A "vector" has the units of its
#: site, a "direction" may have any length, and a "basis" has orthonormal rows.
Use = Literal["vector", "direction", "basis", "mask", "weight"]

_ROUNDING = 1e-5  # Orthonormal rows in float32 have less slant than this.


def is_tracked(given: object) -> bool:
    """Whether this is a torch tensor whose gradient is wanted."""
    return getattr(given, "requires_grad", False) is True


def frozen_copy(given: Any, kinds: str = "fiu") -> Floats:
    """A read-only float32 copy. Raises TypeError or ValueError unless it is of NumPy's `kinds`."""
    values = np.asarray(given.detach().cpu().float() if hasattr(given, "detach") else given)
    if values.dtype.kind not in kinds:
        raise TypeError(f"this {type(given).__name__} does not hold real numbers")
    with np.errstate(over="ignore"):
        array = np.array(values, np.float32, order="C")
    array.flags.writeable = False
    return array


def dot(x: Doubles, y: Doubles) -> Doubles:
    # NumPy's own sum along the last axis: BLAS's order would depend on the CPU and the batch.
    products: Doubles = (x * y).sum(-1, keepdims=True)
    return products


def slant(basis: NDArray[Any]) -> float:
    """How far some rows are from orthonormal. Beyond rounding, no CPU has another opinion."""
    rows = basis.astype(np.float64)
    error = float(np.abs(rows @ rows.T - np.eye(len(rows))).max())
    return 0.0 if error < _ROUNDING else error


def orthonormal(basis: NDArray[Any]) -> Doubles:
    """Rows with the same span, by modified Gram-Schmidt. LAPACK's bits vary between CPUs."""
    rows = basis.astype(np.float64)
    for number, (row, [before]) in enumerate(zip(rows, dot(rows, rows), strict=True)):
        if not (left := dot(row, row)) > 1e-12 * before:
            raise EmberError(f"row {number} of its basis is 0, or a sum of multiples of the others")
        row /= np.sqrt(left)
        rows[number + 1 :] -= dot(rows[number + 1 :], row) * row
    return rows


def as_basis(rows: NDArray[Any]) -> Doubles:
    """`orthonormal`, but rows that are so already keep their bits."""
    return orthonormal(rows) if slant(rows) else rows.astype(np.float64)


def over_a_row(
    mask: NDArray[Any], chosen: list[list[int] | None], row_shape: tuple[int, ...]
) -> NDArray[Any]:
    """A mask that can be broadcast to the chosen part of a row. Its first axis is the row's first.

    An axis has all the heads or neurons, or the chosen ones as they are listed, or one for all.
    Otherwise this raises a ValueError, whose message follows the edit's name.
    """
    mismatch = f"has an array of the shape {mask.shape}, but a row has {row_shape}"
    if mask.ndim > len(row_shape):
        raise ValueError(mismatch)
    for axis, (size, own, n) in enumerate(zip(mask.shape, chosen, row_shape, strict=False)):
        if own and size == n == len(own) and own != sorted(own):
            raise ValueError("has an array with two readings: list all in rising order, or none")
        if own and size == n:
            mask = mask.take(own, axis)
        elif size not in (1, len(own) if own else n):
            raise ValueError(
                f"{mismatch}. At a site with heads, the first axis is of heads. Each layer's mask "
                "needs an edit of its own"
            )
    return mask.reshape(mask.shape + (1,) * (len(row_shape) - mask.ndim))


def summed_back(
    terms: Doubles, shape: tuple[int, ...], spread: Callable[[NDArray[Any]], NDArray[Any]]
) -> Doubles:
    """The gradient of an array, from that of each value that was taken from it.

    `spread` takes those values from any array of that `shape`, as the edit does. They are broadcast
    to `terms`, and any zeros that it pads them with belong to no element.
    """
    size = math.prod(shape)
    places = spread(numbered := np.arange(1, size + 1).reshape(shape))
    if places.ndim < terms.ndim:
        terms = terms.sum(axis=0)
    if places is numbered and terms.shape == shape:
        return terms
    sums = np.bincount(np.broadcast_to(places, terms.shape).ravel(), terms.ravel(), size + 1)
    return np.asarray(sums[1:], np.float64).reshape(shape)


class Shared(NamedTuple):
    """An array that one prompt's edit has checked, which the other prompts' take as it is."""

    array: Floats
    tensor: object = None


class HasArrays(ABC):
    """The part of an edit by which its arrays are learned, or follow torch's tensors."""

    #: Whether the gradient of its arrays depends on the old values.
    _learns_from_old = True
    #: If set, it gets each prompt's number and the gradients of the arrays, in a backward pass.
    _sink: Callable[[int, dict[str, Doubles]], None] | None = None
    #: The torch tensors that its arrays were given as, by name. The dict is never changed.
    _tensors: Mapping[str, Any] = {}

    def _uses(self) -> dict[str, Use]:
        """The attributes that can be learned, and what each is."""
        return {}

    def _array_of(self, name: str, given: object) -> Floats:
        """The checked array for an attribute."""
        try:
            array = frozen_copy(given, "fiub" if name in ("factor", "keep") else "fiu")
        except (TypeError, ValueError) as error:
            raise EmberError(f"{self!r} needs an array: {error}") from error
        self._check_values(array)
        return array

    def _own_array(self, name: str, given: object) -> Floats:
        if is_tracked(tensor := given.tensor if isinstance(given, Shared) else given):
            self._tensors = {**self._tensors, name: tensor}
        return given.array if isinstance(given, Shared) else self._array_of(name, given)

    def _to_share(self) -> dict[str, Shared]:
        arrays = {name: getattr(self, name) for name in self._uses()}
        each = ((name, x) for name, x in arrays.items() if isinstance(x, np.ndarray))
        return {name: Shared(x, self._tensors.get(name)) for name, x in each}

    def _with(self, **attributes: object) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **attributes)
        return twin

    def _current(self) -> Self:
        """The edit with its tensors' present values, since an optimiser changes them in place."""
        arrays = {name: self._array_of(name, each) for name, each in self._tensors.items()}
        return self._with(**arrays, _tensors={}) if arrays else self

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        """The gradient of each of `_uses`, from the chosen values' gradient and old values."""
        raise NotImplementedError

    @abstractmethod
    def _check_values(self, array: Floats) -> None: ...
