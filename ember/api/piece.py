"""Runs a row-wise part of a model by itself: the ops between two sites, a matmul, or the head."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy

import numpy as np
from numpy.typing import ArrayLike

from ember.backends.capacity import claim_memory
from ember.backends.protocol import PASS_ROWS, Backend, Pass
from ember.backends.schedule import OUTPUT, Request
from ember.errors import EmberError, one_of, whole_number
from ember.formats.tensors import TENSOR_TYPES, Tensor, as_array
from ember.plan.ops.linear import Linear
from ember.plan.ops.norm import Norm
from ember.plan.ops.op import RULES, Rule
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import SEED, transposed
from ember.plan.transforms.outputs import can_select_head, only_own_head
from ember.plan.transforms.piece import between, fewest_heads, from_own_heads, up_to
from ember.plan.values import Floats, Indices, Rows, flat
from ember.runtime.variants import logits_of_residuals


def _floats(name: str, given: ArrayLike, row_shape: tuple[int, ...]) -> Floats:
    array = as_array(name, given)
    if array.dtype.kind != "f" or not array.ndim or array.shape[1:] != row_shape:
        sizes = ", ".join(map(str, row_shape))
        raise EmberError(f"{name} must be floats of the shape [rows, {sizes}], not {array.shape}")
    return array.astype(np.float32, copy=False)


class PieceRunner:
    """Runs a model's pieces one after another, in one working memory, and checks no argument.

    `parts` has a number for each row, and must not decrease. In a piece of one head it says which
    head, and in one `from_some_heads` which of those groups. What a call returns is overwritten by
    the next.
    """

    def __init__(self, backend: Backend) -> None:
        self._session = backend.on_host().session()
        self._last: tuple[Plan, bytes, Pass] | None = None

    def prepare(self, piece: Piece, backwards: bool) -> None:
        plan = piece._plan.derive(transposed, "exact") if backwards else piece._plan
        self._session.prepare(plan, Request())

    def forward(self, piece: Piece, x: Floats, positions: Indices, parts: Indices) -> Floats:
        out = self._run(piece._plan, {piece._start: [x]}, positions, parts)
        out = out.reshape(len(x), -1, *piece._end_shape)
        return out[:, 0] if out.shape[1] == 1 else out[np.arange(len(x)), parts]

    def backward(
        self,
        piece: Piece,
        x: Floats,
        positions: Indices,
        parts: Indices,
        seed: Floats,
        rule: Rule = "exact",
    ) -> Floats:
        """`x` is repeated, if there are more rows than it has."""
        if (n_heads := piece._plan.output.width // seed[0].size) > 1:
            own, seed = seed, np.zeros((len(seed), n_heads, seed[0].size), np.float32)
            seed[np.arange(len(own)), parts] = own
        given = {piece._start: [x] * (len(seed) // len(x)), SEED: [seed]}
        out = self._run(piece._plan.derive(transposed, rule), given, positions, parts)
        return out.reshape(len(seed), *x.shape[1:])

    def _run(
        self, plan: Plan, given: Mapping[Site, list[Floats]], positions: Indices, parts: Indices
    ) -> Floats:
        """Run a plan in which no row reads another, from the `given` values of its first sites."""
        key = plan, positions.tobytes() + parts.tobytes()
        if self._last is None or self._last[:2] != key:
            zeros, self._last = np.zeros(len(positions), np.int32), None
            rows = Rows(parts, positions.astype(np.int32), zeros, chosen=np.ones(len(zeros), bool))
            self._last = *key, self._session.begin(plan, Request(), rows)
        current = self._last[2]
        for look in current.schedule.given:
            current.write(look, *given[look.site])
        current.run(0, len(current.schedule.waves))
        plan.require_unchanged_file()
        return current.read((current.schedule.output,))[OUTPUT].reshape(len(positions), -1)


def _by_passes(n_rows: int, shape: tuple[int, ...], run: Callable[[slice], Floats]) -> Floats:
    out = np.empty((n_rows, *shape), np.float32)
    for first in range(0, n_rows, PASS_ROWS):
        out[first : first + PASS_ROWS] = run(slice(first, first + PASS_ROWS))
    return out


class Piece:
    """The part of a model between two sites, as a function. `Model.piece` makes it.

    Given the values that a run had at the start, it returns the bits that the run had at the end.
    """

    def __init__(self, backend: Backend, start: Site, end: Site, head: int | None) -> None:
        self._backend, self._start = backend.on_host(), start
        plan = self._backend.plan
        self._plan = plan.derive(between, start, end)
        self._start_shape, self._end_shape = (plan.at[site].out.shape(0) for site in (start, end))
        self._end_name = end if head is None else f"head {head} of {end}"
        self._head = 0
        if head is not None:
            has_streams = plan.at[end].out.n_streams
            if len(self._end_shape) < 2 or len(self._start_shape) > 1 or has_streams:
                raise EmberError(
                    f"head needs a piece that ends at a query, key or value, not {end}"
                )
            if (head := whole_number("head", head, 0)) >= (count := self._end_shape[0]):
                raise EmberError(f"there is no head {head} at {end}, only 0 to {count - 1}")
            self._head, self._end_shape = head, self._end_shape[1:]
            if can_select_head(self._plan):  # Otherwise it computes all, and one is returned.
                self._plan = self._plan.derive(only_own_head)

    def __repr__(self) -> str:
        return f"<ember piece from {self._start} to {self._end_name}>"

    def _rows(self, positions: ArrayLike, n_rows: int) -> tuple[Indices, Indices]:
        """The positions, checked, and the rows' parts."""
        self._plan.require_unchanged_file()
        array, limit = as_array("positions", positions), self._plan.info.context_length
        if array.shape != (n_rows,) or (n_rows and array.dtype.kind not in "iu"):
            raise EmberError(f"positions must be {n_rows} whole numbers, one for each row")
        if ((array < 0) | (array >= limit)).any():
            raise EmberError(f"positions must be from 0 to {limit - 1}")
        return array.astype(np.int32), np.full(n_rows, self._head, np.int32)

    def __call__(self, values: ArrayLike, positions: ArrayLike) -> Floats:
        """Compute the end site from the start site.

        Args:
            values: Floats, [rows, ...], where a row has the start site's shape.
            positions: [rows], each row's position, which rotary embeddings need.

        Returns:
            float32 [rows, ...], where a row has the end site's shape, or is [head_dim] for one
            head.
        """
        x = _floats("values", values, self._start_shape)
        (at, parts), run = self._rows(positions, len(x)), PieceRunner(self._backend).forward
        return _by_passes(len(x), self._end_shape, lambda r: run(self, x[r], at[r], parts[r]))

    def gradient(
        self, values: ArrayLike, positions: ArrayLike, at_end: ArrayLike, rule: Rule = "exact"
    ) -> Floats:
        """Carry a gradient back from the end site to the start site.

        Args:
            values: The start site's values, [rows, ...].
            positions: [rows], each row's position.
            at_end: The gradient at the end site, in the shape that calling the piece returns.
            rule: "exact", or "relp" for relevance propagation.

        Returns:
            The gradient at the start site, float32 in the shape of `values`.
        """
        one_of("rule", rule, RULES)
        x = _floats("values", values, self._start_shape)
        seed = _floats("at_end", at_end, self._end_shape)
        if len(seed) != len(x):
            raise EmberError(f"there are {len(x)} rows of values, but {len(seed)} of the gradient")
        (at, parts), run = self._rows(positions, len(x)), PieceRunner(self._backend).backward
        return _by_passes(
            len(x), x.shape[1:], lambda r: run(self, x[r], at[r], parts[r], seed[r], rule)
        )


def before_last_norm(piece: Piece) -> tuple[Piece, Norm | None]:
    """If the piece ends in a norm, the piece before that norm, and the norm."""
    if not isinstance(norm := piece._plan.ops[-2], Norm):
        return piece, None
    shorter = copy(piece)
    shorter._plan = piece._plan.derive(up_to, norm.inputs[0])
    return shorter, norm


def from_some_heads(piece: Piece) -> tuple[Piece, int]:
    """For a piece that starts at heads: one whose rows each have only a few, and how many."""
    narrow, count = copy(piece), fewest_heads(piece._plan)
    narrow._plan = piece._plan.derive(from_own_heads, count)
    return narrow, count


def products(backend: Backend, xs: Sequence[Floats], matrices: Sequence[Floats]) -> list[Floats]:
    """Each `x @ matrix.T`, by the kernel of float32 weights. The `xs` have equally many rows."""
    n_rows, ops = len(xs[0]), []
    claim_memory(4 * n_rows * sum(map(len, matrices)), f"the products of {n_rows} rows")
    for matrix in map(np.ascontiguousarray, matrices):
        tensor = Tensor("weights", TENSOR_TYPES[0], matrix.shape, matrix.view(np.uint8))
        ops.append(Linear((flat(matrix.shape[1]),), flat(len(matrix)), tensor, None))
    return backend.multiply(ops, xs)


def multiply(backend: Backend, x: ArrayLike, weights: ArrayLike) -> Floats:
    """`x @ weights.T`, as one of `products`, with the arguments checked."""
    matrix = as_array("weights", weights)
    if matrix.ndim != 2 or not matrix.size:
        raise EmberError(f"weights must be a matrix, not of the shape {matrix.shape}")
    matrix = _floats("weights", matrix, matrix.shape[1:])
    return products(backend, [_floats("x", x, matrix.shape[1:])], [matrix])[0]


def unembed(backend: Backend, residuals: ArrayLike) -> Floats:
    rows, info = as_array("residuals", residuals), backend.plan.info
    shape = backend.plan.at[Site(f"{info.n_layers - 1}:after_layer")].out.shape(0)
    if backend.plan.shelves_streams and rows.ndim > 1 and 0 < rows.shape[-2] < shape[0]:
        shape = rows.shape[-2], shape[1]
    if rows.shape[-len(shape) :] != shape or rows.dtype.kind != "f":
        sizes = ", ".join(map(str, shape))
        raise EmberError(f"expected floats of the shape [..., {sizes}], not {rows.shape}")
    logits = logits_of_residuals(backend, rows.reshape(-1, *shape).astype(np.float32))
    return logits.reshape(*rows.shape[: -len(shape)], info.vocab_size)
