"""A result's values as named columns, from which come its data frame, CSV and largest rows."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.display.labels import printable, quoted

Column = NDArray[Any]

_ROWS_AT_ONCE = 10_000  # that are turned into Python's own numbers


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
    def of_grid(cls, axes: Sequence[Mapping[str, Iterable[Any]]], **values: ArrayLike) -> Table:
        """A row for each cell of an array. `axes` has, for each axis, the columns that label it.

        Each of `values` is broadcast to the array's shape.
        """
        labels = [{name: column_of(each) for name, each in axis.items()} for axis in axes]
        shape = [len(next(iter(axis.values()))) for axis in labels]
        indices = np.indices(shape).reshape(len(shape), -1)
        columns = {
            name: column[index]
            for axis, index in zip(labels, indices, strict=True)
            for name, column in axis.items()
        }
        return cls(columns | {k: np.broadcast_to(v, shape).flatten() for k, v in values.items()})

    @classmethod
    def joined(cls, tables: Sequence[Table]) -> Table:
        """Tables with the same columns, one below the other."""
        names = tables[0].columns if tables else ()
        return cls({name: np.concatenate([t.columns[name] for t in tables]) for name in names})

    @classmethod
    def stacked(cls, name: str, tables: Mapping[Any, Table]) -> Table:
        """As `joined`, after a first column, `name`, that has each table's key."""
        keys = np.repeat(column_of(tables), [len(table) for table in tables.values()])
        return cls({name: keys} | cls.joined(list(tables.values())).columns)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def only(self, rows: Any) -> Table:
        return replace(self, columns={name: each[rows] for name, each in self.columns.items()})

    def largest(self, name: str, count: int) -> Table:
        return self.only(largest(self.columns[name], count))

    def titled(self, title: str) -> Table:
        return replace(self, title=title)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for first in range(0, len(self), _ROWS_AT_ONCE):
            parts = (each[first : first + _ROWS_AT_ONCE] for each in self.columns.values())
            yield from zip(*(part.tolist() for part in parts), strict=True)


def cell_text(name: str, value: object) -> str:
    """A cell of the column `name`, as a reader sees it."""
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.4g}"
    if isinstance(value, str) and name.endswith("token"):
        return quoted(value)
    return "" if value is None else printable(str(value))


class Rows(list[Any]):
    """A list of named tuples that prints as a table."""

    def __init__(self, table: Table) -> None:
        self._names = list(table.columns)
        row: Any = namedtuple("Row", self._names)  # type: ignore[misc]
        super().__init__(map(row._make, table.rows()))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle could not find the tuples' class, which has no name in any module.
        return Rows, (Table.of_rows(self._names, self),)

    def __repr__(self) -> str:
        lines = [self._names, *(list(map(cell_text, self._names, row)) for row in self)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def _repr_html_(self) -> str:
        from ember.display.pages import notebook_output
        from ember.display.views import About

        return notebook_output([Table.of_rows(self._names, self)], About())
