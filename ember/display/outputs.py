"""Makes figures, pages and listed rows of what a result shows."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ember.display.options import check_figure_path, checked_limits, without_first_position
from ember.display.tables import LINK, Table
from ember.display.terminal import table_text
from ember.display.views import About, View
from ember.errors import EmberError, flag, require_instance
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix

_NO_ITEMS = ("low", "high", "beyond_interval", LINK)


def adjusted(views: Sequence[View], skip_first: bool, title: str | None) -> list[View]:
    """The views, with the options that a figure and a page share applied to the first."""
    first, *others = views
    if flag("skip_first", skip_first):
        first = without_first_position(first)
    if title is not None:
        require_instance("title", title, str, "text")
        first = replace(first, title=title)
    return [first, *others]


def draw(
    view: View,
    about: About,
    path: Path | None,
    ax: object,
    limits: object,
    caption: str | bool,
    colorbar: bool,
) -> Any:
    from ember.display.figures import draw_view, notes_on

    if path is not None:
        check_figure_path(path)
    if isinstance(view, Table):
        why = view.note or "This result is a table, which to_html shows."
        raise EmberError(f"there is nothing to plot. {why}")
    if not isinstance(caption, str):
        sentences = filter(None, [about.caption, *notes_on(view)])
        caption = " ".join(sentences) if flag("caption", caption) else ""
    scale = checked_limits(view, limits)
    return draw_view(view, path, ax, scale, caption, flag("colorbar", colorbar))


def write_page(views: Sequence[View], about: About, path: Path, limits: object) -> None:
    from ember.display.pages import whole_page

    with whole_file(check_suffix(path, ".html")) as draft:
        page = whole_page(views, about, checked_limits(views[0], limits))
        draft.write_bytes(page.encode(errors="backslashreplace"))


class Rows(list[Any]):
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
        return Rows, (self._table(),)

    def __repr__(self) -> str:
        return table_text(self._table())

    def _repr_html_(self) -> str:
        from ember.display.pages import notebook_output

        return notebook_output([self._table()], About())
