"""A result's values as named columns, from which come its data frame, CSV and largest rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.display.labels import printable, quoted
from ember.intervals import Interval

Column = NDArray[Any]

ROWS_AT_ONCE = 10_000  # A large table is made and written in parts of this many rows.
LINK = "neuronpedia"  # The column with the addresses of features' pages.


def column_of(values: Iterable[Any]) -> Column:
    """Text is held as Python's strings, since NumPy's own drop the zero bytes at their ends."""
    if isinstance(values, np.ndarray):
        return values
    listed = list(values)
    if any(isinstance(each, str) for each in listed):
        return np.array([str(e) if isinstance(e, str) else e for e in listed], object)
    return np.array(listed)


def largest(values: ArrayLike, count: int) -> NDArray[np.intp]:
    """The flat indices of the values furthest from zero, in that order. NaN is never among them."""
    sizes = np.abs(np.ravel(values))
    least = 0 if count >= len(sizes) else -np.partition(-sizes, count - 1)[count - 1]
    among = np.flatnonzero(sizes >= np.fmax(least, 0))  # Sorting them all would take far longer.
    return np.take(among, np.argsort(-sizes[among], kind="stable")[:count])


@dataclass(frozen=True)
class Table:
    """Columns of one length. A column whose name ends in "token" is shown as tokens."""

    columns: dict[str, Column]
    title: str = ""
    note: str = ""

    @classmethod
    def of(cls, **columns: Iterable[Any]) -> Table:
        return cls({name: column_of(values) for name, values in columns.items()})

    @classmethod
    def of_rows(cls, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
        listed = list(rows)
        return cls.of(**{name: [row[i] for row in listed] for i, name in enumerate(names)})

    @classmethod
    def joined(cls, parts: Iterable[Table]) -> Table:
        """Tables with the same columns, one below the other."""
        tables = list(parts)
        names = tables[0].columns if tables else ()
        return cls({name: np.concatenate([t.columns[name] for t in tables]) for name in names})

    def under(self, name: str, key: object) -> Table:
        """This table after a first column, `name`, that has `key` in every row."""
        return replace(self, columns={name: np.repeat(column_of([key]), len(self))} | self.columns)

    def bounded(self, bounds: Interval[Any] | None) -> Table:
        """This table with the columns `low` and `high` added, the interval of its last one."""
        return replace(self, columns=self.columns | bounds._asdict()) if bounds else self

    def linked(self, addresses: Sequence[str]) -> Table:
        """This table with a last column of these addresses, if there are any."""
        added = {LINK: column_of(addresses)} if addresses else {}
        return replace(self, columns=self.columns | added)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def only(self, rows: Any) -> Table:
        return replace(self, columns={name: each[rows] for name, each in self.columns.items()})

    def largest(self, name: str, count: int) -> Table:
        return self.only(largest(self.columns[name], count))

    def titled(self, title: str) -> Table:
        return replace(self, title=title)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for first in range(0, len(self), ROWS_AT_ONCE):
            parts = (each[first : first + ROWS_AT_ONCE] for each in self.columns.values())
            yield from zip(*(part.tolist() for part in parts), strict=True)


def cell_text(name: str, value: object) -> str:
    """A cell of the column `name`, as a reader sees it."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.4g}"
    if isinstance(value, str) and name.endswith("token"):
        return quoted(value)
    return "" if value is None else printable(str(value))
