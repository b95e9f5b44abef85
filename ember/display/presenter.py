"""A presenter knows what one kind of result shows, and makes its figures, pages and tables."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ember.display.options import check_figure_path, checked_limits, without_first_position
from ember.display.tables import Rows, Table
from ember.display.views import About, Limits, View
from ember.errors import EmberError, as_path, flag, require_instance, whole_number
from ember.extras import require
from ember.formats.output import whole_file
from ember.formats.suffixes import check_suffix
from ember.formats.tables import write_csv

Result = TypeVar("Result")

_LISTED = 10  # rows in the table of largest values that goes with a page


class Presenter(ABC, Generic[Result]):
    """A subclass gives `about`, `views`, `table` and `top`. The other methods are `Shown`'s."""

    def __init__(self, result: Result) -> None:
        self.result = result

    @abstractmethod
    def about(self) -> About: ...

    @abstractmethod
    def views(self) -> list[View]:
        """A figure shows the first, and a page shows all."""

    @abstractmethod
    def table(self) -> Table:
        """A row for each of the result's values."""

    @abstractmethod
    def top(self, k: int) -> Table: ...

    def means(self) -> Table:
        """The means over the prompts, for a result that has a value for each prompt."""
        return self.table()

    def largest_listed(self, title: str = "The largest") -> Table:
        return self.top(_LISTED).titled(title)

    def _shown(self, skip_first: bool, title: str | None) -> list[View]:
        first, *others = self.views()
        if flag("skip_first", skip_first):
            first = without_first_position(first)
        if title is not None:
            require_instance("title", title, str, "text")
            first = replace(first, title=title)
        return [first, *others]

    def _limits(self, view: View, limits: object, skip_first: bool) -> Limits | None:
        if isinstance(limits, list) and all(isinstance(each, Presenter) for each in limits):
            limits = [each._shown(skip_first, None)[0] for each in limits]
        return checked_limits(view, limits)

    def plot(
        self,
        path: str | os.PathLike[str] | None,
        ax: object,
        limits: object,
        skip_first: bool,
        title: str | None,
        caption: str | bool,
        colorbar: bool,
    ) -> Any:
        require("matplotlib", "plot", "a plot")
        from ember.display.figures import draw_view, notes_on

        if (target := None if path is None else as_path(path)) is not None:
            check_figure_path(target)
        view = self._shown(skip_first, title)[0]
        if isinstance(view, Table):
            why = view.note or "This result is a table, which to_html shows."
            raise EmberError(f"there is nothing to plot. {why}")
        if not isinstance(caption, str):
            sentences = filter(None, [self.about().caption, *notes_on(view)])
            caption = " ".join(sentences) if flag("caption", caption) else ""
        scale = self._limits(view, limits, skip_first)
        return draw_view(view, target, ax, scale, caption, flag("colorbar", colorbar))

    def write_page(
        self, path: str | os.PathLike[str], limits: object, skip_first: bool, title: str | None
    ) -> None:
        from ember.display.pages import whole_page

        with whole_file(check_suffix(as_path(path), ".html")) as draft:
            views = self._shown(skip_first, title)
            page = whole_page(views, self.about(), self._limits(views[0], limits, skip_first))
            draft.write_bytes(page.encode(errors="backslashreplace"))

    def notebook_output(self) -> str:
        from ember.display.pages import notebook_output

        try:
            views = self.views()
        except EmberError as error:  # A notebook would print a traceback for looking at it.
            views = [Table({}, type(self.result).__name__, f"This cannot be shown: {error}.")]
        return notebook_output(views, self.about())

    def _table(self, mean: bool) -> Table:
        return self.means() if flag("mean", mean) else self.table()

    def frame(self, mean: bool) -> Any:
        pandas = require("pandas", "pandas", "to_frame")
        return pandas.DataFrame(self._table(mean).columns)

    def write_csv(self, path: str | os.PathLike[str], mean: bool) -> None:
        table = self._table(mean)
        write_csv(as_path(path), list(table.columns), table.rows())

    def top_rows(self, k: int) -> Rows:
        return Rows(self.top(whole_number("k", k, 1)))
