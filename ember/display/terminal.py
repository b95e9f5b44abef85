"""Writes views as plain text, for a terminal."""

from ember.display.tables import Table, cell_text
from ember.display.views import View


def heading(view: View) -> str:
    """The view's title and note, on one line."""
    title = view.title.replace("\n", " ")
    return ". ".join(filter(None, [title, view.note]))


def table_text(table: Table) -> str:
    """The table's columns, without its title. Text keeps to the left, and numbers to the right."""
    columns = []
    for name, column in table.columns.items():
        values = column.tolist()
        cells = [name, *(cell_text(name, value) for value in values)]
        align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
