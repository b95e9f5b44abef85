"""A presenter knows what one kind of result shows, and makes its figures, pages and tables."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ember.display.options import (
    check_figure_path,
    checked_limits,
    notes_on,
    without_first_position,
)
from ember.display.views import About, Limits, Table, View
from ember.errors import EmberError, as_path, flag
from ember.extras import require
from ember.formats.output import whole_file

Result = TypeVar("Result")


class Presenter(ABC, Generic[Result]):
    def __init__(self, result: Result) -> None:
        self.result = result

    @abstractmethod
    def views(self) -> list[View]:
        """A figure shows the first, and a page shows all."""

    def about(self) -> About:
        return About()

    def _shown(self, skip_first: bool, title: str | None) -> list[View]:
        first, *others = self.views()
        if flag("skip_first", skip_first):
            first = without_first_position(first)
        return [first if title is None else replace(first, title=str(title)), *others]

    def _captioned(self, skip_first: bool) -> About:
        about = self.about()
        if skip_first:
            return replace(about, caption=f"{about.caption} Position 0 is left out.".strip())
        return about

    def _limits(self, view: View, limits: object, skip_first: bool) -> Limits | None:
        if isinstance(limits, list):
            limits = [
                each._shown(skip_first, None)[0] if isinstance(each, Presenter) else each
                for each in limits
            ]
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
        from ember.display.figures import figure_of

        if (target := None if path is None else as_path(path)) is not None:
            check_figure_path(target)
        view = self._shown(skip_first, title)[0]
        if isinstance(view, Table):
            raise EmberError("this result is a table, with nothing to plot: use to_html")
        if not isinstance(caption, str):
            sentences = [self._captioned(skip_first).caption, *notes_on(view)]
            caption = " ".join(sentences) if flag("caption", caption) else ""
        scale = self._limits(view, limits, skip_first)
        return figure_of(view, target, ax, scale, caption, flag("colorbar", colorbar))

    def write_page(
        self, path: str | os.PathLike[str], limits: object, skip_first: bool, title: str | None
    ) -> None:
        from ember.display.pages import whole_page

        with whole_file(as_path(path)) as draft:
            views = self._shown(skip_first, title)
            scale = self._limits(views[0], limits, skip_first)
            page = whole_page(views, self._captioned(skip_first), scale)
            draft.write_text(page, "utf-8", "backslashreplace")

    def notebook_output(self) -> str:
        from ember.display.pages import notebook_output

        return notebook_output(self.views(), self.about())
