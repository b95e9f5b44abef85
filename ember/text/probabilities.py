"""Probabilities from rows of logits, in float64, with the same bits on every CPU.

The exp and log of NumPy and of the C library vary with the CPU in their last bits. Sums and
products do not, and nor does the decimal module, so only those decide a result here.
"""

import decimal
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import accumulate, repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember._copies import address
from ember.formats.tensors import Doubles, Floats
from ember.levels import Team, choose_level, compiled

Ids = NDArray[np.int64]


def _decimals() -> decimal.Context:
    return decimal.Context(24, decimal.ROUND_HALF_EVEN, -999_999, 999_999, traps=[])


@cache
def _doubt() -> np.longdouble:
    """How far a long double's exp or log may be from the one with 24 digits, as a share of it.

    It is measured, since some C libraries and emulators compute them as doubles.
    """
    one, context = np.longdouble(1), _decimals()
    pairs = (np.exp(one), context.exp(1)), (np.log(3 * one), context.ln(3))
    errors = [abs(near / np.longdouble(str(exact)) - 1) for near, exact in pairs]
    is_wider = one + 2.0**-63 > one and max(errors) < 2.0**-61
    return np.longdouble(2.0**-60 if is_wider else 1)


def _as_in_decimal(
    exact: Callable[[decimal.Context, decimal.Decimal], decimal.Decimal], near: Any, x: ArrayLike
) -> Doubles:
    """The function's 24 digits, rounded to float64.

    Those take 50 µs each. Where a long double is wider, it settles all but one in a hundred.
    """
    given = np.array(x, np.float64, ndmin=1)
    with np.errstate(all="ignore"):
        wide = near(given.astype(np.longdouble))
        found, other = ((wide * (1 + side * _doubt())).astype(np.float64) for side in (-1, 1))
    for at in zip(*np.nonzero((found != other) | (found == 0)), strict=True):
        found[at] = float(exact(_decimals(), decimal.Decimal.from_float(given[at])))
    return np.asarray(found).reshape(np.shape(x))


def exp(x: ArrayLike) -> Doubles:
    return _as_in_decimal(decimal.Context.exp, np.exp, x)


@cache
def _kernels(name: str) -> Any:
    return compiled(name, choose_level())


@cache
def _table() -> Doubles:
    """The table of simd/doubles.h's exp."""

    def powers(exponent: float, count: int) -> list[float]:
        context = _decimals()
        factors = repeat(context.exp(decimal.Decimal.from_float(exponent)), count - 1)
        return list(map(float, accumulate(factors, context.multiply, initial=decimal.Decimal(1))))

    steps, lowest = _kernels("probabilities").STEPS, _kernels("probabilities").LOWEST
    with np.errstate(under="ignore"):
        return np.outer(powers(-1, 1 - lowest), powers(-1 / steps, steps)).ravel()


def _addresses(rows: Sequence[Floats]) -> NDArray[np.uintp]:
    return np.fromiter(map(address, rows), np.uintp, len(rows))


class Softmax:
    """The softmax of each of some rows of logits, which must not change while it is used.

    A `team` shares out the rows. With `tokens`, one for each row, it has their `logs` and `ranks`.
    """

    def __init__(
        self, rows: Iterable[Floats], team: Team | None = None, tokens: Iterable[int] | None = None
    ) -> None:
        self._rows = [np.ascontiguousarray(row, np.float32) for row in rows]
        [width] = {row.size for row in self._rows} or [1]
        self._width, self._team, self._shifts = width, team, np.empty((len(self._rows), 2))
        self._given = _addresses(self._rows), self._shifts, width, _table(), team
        self._tokens = None if tokens is None else np.fromiter(tokens, np.int64)
        #: Each token's rank, from 1. Of equal logits, the lower id goes first.
        self.ranks = np.zeros(len(self._rows), np.int64)
        if self._tokens is not None:
            assert self._tokens.shape == self.ranks.shape
            assert ((self._tokens >= 0) & (self._tokens < width)).all()
        _kernels("probabilities").sums(*self._given, self._tokens, self.ranks)
        self._shifts[:, 1] = _as_in_decimal(decimal.Context.ln, np.log, self._shifts[:, 1])
        #: Each row's largest logit, or NaN if any is.
        self.tops: Doubles = self._shifts[:, 0]

    def logs_of(self, ids: Ids) -> Doubles:
        """The log-probabilities of [rows, any number] ids."""
        logits = np.array([row[own] for row, own in zip(self._rows, ids, strict=True)], np.float64)
        with np.errstate(all="ignore"):
            return logits.reshape(ids.shape) - self._shifts[:, :1] - self._shifts[:, 1:]

    @property
    def logs(self) -> Doubles:
        assert self._tokens is not None
        return self.logs_of(self._tokens[:, None])[:, 0]

    def best(self, count: int) -> tuple[Ids, Doubles]:
        """The likeliest ids and their log-probabilities, each [rows, count], the best first."""
        ids = np.empty((len(self._rows), min(count, self._width)), np.int32)
        if count:
            _kernels("sampler").select(self._given[0], self._width, ids, self._team)
        logs = self.logs_of(ids.astype(np.int64))
        order = np.argsort(-logs, kind="stable")
        return np.take_along_axis(ids, order, 1).astype(np.int64), np.take_along_axis(
            logs, order, 1
        )

    def probabilities(self) -> Doubles:
        out = np.empty((len(self._rows), self._width))
        _kernels("probabilities").softmax(*self._given, out)
        return out

    def write_slopes(self, divisors: ArrayLike, out: Sequence[Floats]) -> None:
        """Each row of `out` gets the gradient of its token's log-probability, over its divisor.

        `out` may be the rows of logits themselves.
        """
        assert self._tokens is not None and len(out) == len(self._rows)
        assert all(x.dtype == np.float32 and x.strides == (4,) for x in out)
        assert all(len(x) == self._width for x in out)
        each = np.full(len(out), divisors, np.float64)
        _kernels("probabilities").slopes(*self._given, self._tokens, each, _addresses(out))


def softmax(logits: Floats) -> Doubles:
    """The probability of every token, from one row of logits."""
    [row] = Softmax([logits]).probabilities()
    return np.asarray(row)


def divergences(
    expected: Iterable[Floats], actual: Iterable[Floats], team: Team | None = None
) -> Doubles:
    """KL(expected || actual) in nats, for each pair of rows. A row that recurs is summed once."""
    pairs = list(zip(expected, actual, strict=True))
    rows = [np.ascontiguousarray(row, np.float32) for pair in pairs for row in pair]
    addresses, firsts, places = np.unique(_addresses(rows), return_index=True, return_inverse=True)
    both, out = Softmax([rows[at] for at in firsts], team), np.empty(len(pairs))
    p, q = ((addresses[own], both._shifts[own]) for own in (places[::2], places[1::2]))
    _kernels("probabilities").divergences(*p, *both._given[2:], *q, out)
    return np.where(out <= 0, 0.0, out)
