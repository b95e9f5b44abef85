"""The methods by which a result is seen. What they need is imported when they are first called."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from ember import display
from ember.errors import EmberError, as_path, flag, whole_number
from ember.extras import require

_LISTED = 10  # The rows in the table of largest values that goes with a page.


class Shown(ABC):
    """A result that can be drawn, written as a page or a table, and displayed in a notebook."""

    @abstractmethod
    def _about(self) -> display.About: ...

    @abstractmethod
    def _views(self) -> list[display.View]:
        """A figure shows the first view, and a page shows all."""

    @abstractmethod
    def _tables(self, mean: bool) -> Iterable[display.Table]:
        """A row for each value, or for each mean over the prompts. Many rows come in parts."""

    def _top(self, k: int) -> display.Table:
        """By default, the rows whose last column is furthest from zero."""
        table = display.Table.joined(self._tables(mean=True))
        return table.largest(list(table.columns)[-1], k)

    def _views_with_edges(self, n_edges: int) -> list[display.View]:
        """`_views`, with so many of a circuit's edges drawn."""
        raise EmberError(
            f"only a circuit or a graph has edges, and this is a {type(self).__name__}"
        )

    def _chosen_views(self, edges: int | None) -> list[display.View]:
        if edges is None:
            return self._views()
        return self._views_with_edges(whole_number("edges", edges, 1))

    def _largest(self, title: str = "The largest") -> display.Table:
        return self._top(_LISTED).titled(title)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        ax: Any = None,
        limits: tuple[float, float] | Sequence[Shown] | None = None,
        skip_first: bool = False,
        title: str | None = None,
        caption: str | bool = True,
        colorbar: bool = True,
        edges: int | None = None,
    ) -> Any:
        """Draw the result with matplotlib, which is the extra `plot`.

        Args:
            path: A .png, .svg or .pdf file, to which the whole figure is saved.
            ax: The Axes to draw on, in a figure of yours. A result with several panels, such as
                the patterns of several heads, takes a list with one Axes for each.
            limits: The ends of the colour scale, or of the values' axis, such as (-1, 1). Or a
                list of results, for a scale that holds the values of them all.
            skip_first: Leave out position 0, whose values often dwarf the others.
            title: Replaces the title.
            caption: Replaces the caption, which names the model and counts the prompts. False
                leaves it out.
            colorbar: Whether a heat map gets its colour bar.
            edges: How many of a circuit's or a graph's largest edges to draw, in place of 100.
                In a circuit, the edges that join them to the input and the logits are drawn too.

        Returns:
            The new matplotlib figure, or `ax` if you gave one.
        """
        require("matplotlib", "plot", "a plot")
        from ember.display.figures import caption_of, draw_view
        from ember.display.options import adjusted, check_figure_path, checked_limits

        view, *_ = adjusted(self._chosen_views(edges), skip_first, title)
        if path is not None:
            check_figure_path(path := as_path(path))
        if isinstance(view, display.Table):
            why = view.note or "This result is a table, which to_html shows."
            raise EmberError(f"there is nothing to plot. {why}")
        if not isinstance(caption, str):
            caption = caption_of(view, self._about()) if flag("caption", caption) else ""
        scale = checked_limits(view, _views_in(limits, skip_first))
        return draw_view(view, path, ax, scale, caption, flag("colorbar", colorbar))

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        limits: tuple[float, float] | Sequence[Shown] | None = None,
        skip_first: bool = False,
        title: str | None = None,
        edges: int | None = None,
    ) -> None:
        """Write one page that needs no other file and no network. Hovering shows exact values.

        The page is under 5 MB. A larger result is thinned, with a warning, or else refused.

        Args:
            path: The file to write.
            limits: The ends of the colour scale, as in `plot`.
            skip_first: Leave out position 0.
            title: Replaces the title.
            edges: How many edges to draw, as in `plot`. The page lists them all.
        """
        from ember.display.options import adjusted
        from ember.display.pages import write_page

        views = adjusted(self._chosen_views(edges), skip_first, title)
        write_page(views, self._about(), as_path(path), _views_in(limits, skip_first))

    def to_frame(self, *, mean: bool = False) -> Any:
        """The result's values as a table. This needs the extra `pandas`.

        Args:
            mean: For a result over several prompts, give the means that `plot` draws, in place
                of each prompt's own values. The columns `low` and `high` are their 95% interval.

        Returns:
            A pandas DataFrame with one row for each value. Its first columns say which value
            that is, such as `prompt`, `layer` and `head`.
        """
        pandas = require("pandas", "pandas", "to_frame")
        return pandas.DataFrame(display.Table.joined(self._tables(flag("mean", mean))).columns)

    def to_csv(self, path: str | os.PathLike[str], *, mean: bool = False) -> None:
        """Write the table of `to_frame` as CSV, without pandas.

        Text that a spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: The file to write.
            mean: Write the means over the prompts, as in `to_frame`.
        """
        from ember.formats.tables import write_csv

        parts = iter(self._tables(flag("mean", mean)))
        first = next(parts, display.Table({}))
        rows = chain.from_iterable(part.rows() for part in chain([first], parts))
        write_csv(as_path(path), list(first.columns), rows)

    def top(self, k: int = 10) -> list[Any]:
        """The result's largest effects, of either sign, from the largest down.

        Args:
            k: How many to list.

        Returns:
            A list of named tuples, such as `(layer, head, recovered)`, that prints as a table.
            Their fields are the columns of `to_frame(mean=True)`. An interval's `low` and `high`
            are attributes of a tuple, and no items of it. So is a feature's `neuronpedia`.
        """
        from ember.display.rows import TableRows

        return TableRows(self._top(whole_number("k", k, 1)))

    def _repr_html_(self) -> str:
        from ember.display.pages import notebook_output

        try:
            views = self._views()
        except EmberError as error:  # A notebook would print a traceback for looking at it.
            views = [display.Table({}, type(self).__name__, f"This cannot be shown: {error}.")]
        return notebook_output(views, self._about())


def views_of(result: Shown) -> list[display.View]:
    return result._views()


def top_of(result: Shown, k: int) -> display.Table:
    return result._top(k)


def _views_in(limits: Any, skip_first: bool) -> object:
    """A list of results that share a scale becomes a list of their figures' views."""
    from ember.display.options import adjusted

    if isinstance(limits, list | tuple) and all(isinstance(each, Shown) for each in limits):
        return [adjusted(each._views(), skip_first, None)[0] for each in limits]
    return limits
