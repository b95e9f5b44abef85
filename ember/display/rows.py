"""The list that a result's `top` returns."""

from collections import namedtuple
from typing import Any

from ember.display.tables import LINK, Table
from ember.display.terminal import table_text
from ember.display.views import About

_NO_ITEMS = ("low", "high", "beyond_interval", LINK)


class TableRows(list[Any]):
    """A list of named tuples that prints as a table.

    An interval's `low` and `high` are attributes of a row but no items of it, so that a row
    unpacks alike for one prompt and for many. So is a feature's link.
    """

    def __init__(self, table: Table) -> None:
        self._names = list(table.columns)
        items = [name for name in self._names if name not in _NO_ITEMS]
        row: Any = type("Row", (namedtuple("Row", items),), {})
        for cells in table.rows():
            own = dict(zip(self._names, cells, strict=True))
            self.append(row(*map(own.pop, items)))
            vars(self[-1]).update(own)

    def _table(self) -> Table:
        rows = ([getattr(row, name) for name in self._names] for row in self)
        return Table.of_rows(self._names, rows)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle could not find the tuples' class, which has no name in any module.
        return TableRows, (self._table(),)

    def __repr__(self) -> str:
        return table_text(self._table())

    def _repr_html_(self) -> str:
        from ember.display.pages import notebook_output

        return notebook_output([self._table()], About())
