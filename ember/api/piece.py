"""Runs a row-wise part of a model by itself: the ops between two sites, a matmul, or the head."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from ember.backends.capacity import claim_memory
from ember.backends.protocol import PASS_ROWS, Backend
from ember.backends.schedule import OUTPUT, Request
from ember.errors import EmberError, one_of, whole_number
from ember.formats.tensors import TENSOR_TYPES, Tensor, as_array
from ember.plan.ops.linear import Linear
from ember.plan.ops.op import RULES, Rule
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import SEED, transposed
from ember.plan.transforms.outputs import can_select_head, select_head
from ember.plan.transforms.piece import between
from ember.plan.values import Floats, Indices, Rows, flat
from ember.runtime.variants import logits_of_residuals


def _floats(name: str, given: ArrayLike, row_shape: tuple[int, ...]) -> Floats:
    array = as_array(name, given)
    if array.dtype.kind != "f" or not array.ndim or array.shape[1:] != row_shape:
        sizes = ", ".join(map(str, row_shape))
        raise EmberError(f"{name} must be floats of the shape [rows, {sizes}], not {array.shape}")
    return array.astype(np.float32, copy=False)


def _run(backend: Backend, plan: Plan, given: Mapping[Site, Floats], positions: Indices) -> Floats:
    """Run a plan in which no row reads another, from the `given` values of its first sites."""
    plan.require_unchanged_file()
    session, out = backend.session(), np.empty((len(positions), plan.output.width), np.float32)
    for first in range(0, len(positions), PASS_ROWS):
        own = slice(first, first + PASS_ROWS)
        zeros = np.zeros_like(positions[own])
        every_row = np.ones(len(zeros), bool)
        rows = Rows(tokens=zeros, positions=positions[own], sequences=zeros, chosen=every_row)
        current = session.begin(plan, Request(), rows)
        for look in current.schedule.given:
            current.write(look, given[look.site][own])
        current.run(0, len(current.schedule.waves))
        out[own] = current.read((current.schedule.output,))[OUTPUT].reshape(len(zeros), -1)
    plan.require_unchanged_file()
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
        self._kept = slice(None)  # The columns of the plan's output to return.
        if head is not None:
            if len(self._end_shape) < 2 or len(self._start_shape) > 1:
                raise EmberError(
                    f"head needs a piece that ends at a query, key or value, not {end}"
                )
            if (head := whole_number("head", head, 0)) >= (count := self._end_shape[0]):
                raise EmberError(f"there is no head {head} at {end}, only 0 to {count - 1}")
            [size] = self._end_shape = self._end_shape[1:]
            if can_select_head(self._plan):
                self._plan = self._plan.derive(select_head, head)
            else:
                self._kept = slice(head * size, (head + 1) * size)

    def __repr__(self) -> str:
        return f"<ember piece from {self._start} to {self._end_name}>"

    def _positions(self, positions: ArrayLike, n_rows: int) -> Indices:
        array, limit = as_array("positions", positions), self._plan.info.context_length
        if array.shape != (n_rows,) or (n_rows and array.dtype.kind not in "iu"):
            raise EmberError(f"positions must be {n_rows} whole numbers, one for each row")
        if ((array < 0) | (array >= limit)).any():
            raise EmberError(f"positions must be from 0 to {limit - 1}")
        return array.astype(np.int32)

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
        out = _run(self._backend, self._plan, {self._start: x}, self._positions(positions, len(x)))
        return out[:, self._kept].reshape(len(x), *self._end_shape)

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
        whole = np.zeros((len(x), self._plan.output.width), np.float32)
        whole[:, self._kept] = seed.reshape(whole[:, self._kept].shape)
        plan, given = self._plan.derive(transposed, rule), {self._start: x, SEED: whole}
        return _run(self._backend, plan, given, self._positions(positions, len(x))).reshape(x.shape)


def multiply(backend: Backend, x: ArrayLike, weights: ArrayLike) -> Floats:
    """`x @ weights.T`, by the kernel of the model's own float32 matrices."""
    matrix = as_array("weights", weights)
    if matrix.ndim != 2 or not matrix.size:
        raise EmberError(f"weights must be a matrix, not of the shape {matrix.shape}")
    matrix = np.ascontiguousarray(_floats("weights", matrix, matrix.shape[1:]))
    rows = _floats("x", x, matrix.shape[1:])
    claim_memory(4 * len(rows) * len(matrix), f"the products of {len(rows)} rows")
    tensor = Tensor("weights", TENSOR_TYPES[0], matrix.shape, matrix.view(np.uint8))
    return backend.multiply(Linear((flat(matrix.shape[1]),), flat(len(matrix)), tensor, None), rows)


def unembed(backend: Backend, residuals: ArrayLike) -> Floats:
    rows, info = as_array("residuals", residuals), backend.plan.info
    if rows.shape[-1:] != ((width := info.hidden_size),) or rows.dtype.kind != "f":
        raise EmberError(f"expected floats of the shape [..., {width}], not {rows.shape}")
    logits = logits_of_residuals(backend, rows.reshape(-1, width).astype(np.float32))
    return logits.reshape(*rows.shape[:-1], info.vocab_size)
