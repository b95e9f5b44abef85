"""The methods by which a result is seen. What they need is imported when they are first called."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ember.display.presenter import Presenter


class Shown(ABC):
    """A result that can be drawn, written as a page or a table, and displayed in a notebook."""

    @abstractmethod
    def _presenter(self) -> Presenter[Any]: ...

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
    ) -> Any:
        """Draw the result with matplotlib, which is the extra `plot`.

        Args:
            path: A .png, .svg or .pdf file, to which the whole figure is saved.
            ax: The Axes to draw on, in a figure of yours. A result with several panels, such as
                the patterns of several heads, takes a list with one Axes for each.
            limits: The ends of the colour scale, or of the bars' axis, such as (-1, 1). Or a
                list of results, for a scale that holds the values of them all.
            skip_first: Leave out position 0, whose values often dwarf the others.
            title: Replaces the title.
            caption: Replaces the caption, which names the model and counts the prompts. False
                leaves it out.
            colorbar: Whether a heat map gets its colour bar.

        Returns:
            The new matplotlib figure, or `ax` if you gave one.
        """
        shared = _presenters_in(limits)
        return self._presenter().plot(path, ax, shared, skip_first, title, caption, colorbar)

    def to_html(
        self,
        path: str | os.PathLike[str],
        *,
        limits: tuple[float, float] | Sequence[Shown] | None = None,
        skip_first: bool = False,
        title: str | None = None,
    ) -> None:
        """Write one page that needs no other file and no network. Hovering shows exact values.

        The page is under 5 MB. A larger result is thinned, with a warning, or else refused.

        Args:
            path: The file to write.
            limits: The ends of the colour scale, as in `plot`.
            skip_first: Leave out position 0.
            title: Replaces the title.
        """
        self._presenter().write_page(path, _presenters_in(limits), skip_first, title)

    def to_frame(self, *, mean: bool = False) -> Any:
        """The result's values as a table. This needs the extra `pandas`.

        Args:
            mean: For a result over several prompts, give the means that `plot` draws, in place
                of each prompt's own values.

        Returns:
            A pandas DataFrame with one row for each value. Its first columns say which value
            that is, such as `prompt`, `layer` and `head`.
        """
        return self._presenter().frame(mean)

    def to_csv(self, path: str | os.PathLike[str], *, mean: bool = False) -> None:
        """Write the table of `to_frame` as CSV, without pandas.

        Text that a spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: The file to write.
            mean: Write the means over the prompts, as in `to_frame`.
        """
        self._presenter().write_csv(path, mean)

    def top(self, k: int = 10) -> list[Any]:
        """The result's largest effects, of either sign, from the largest down.

        Args:
            k: How many to list.

        Returns:
            A list of named tuples, such as `(layer, head, recovered)`, that prints as a table.
            Their fields are the columns of `to_frame(mean=True)`.
        """
        return self._presenter().top_rows(k)

    def _repr_html_(self) -> str:
        return self._presenter().notebook_output()


def presenter_of(result: Shown) -> Presenter[Any]:
    return result._presenter()


def _presenters_in(limits: Any) -> object:
    """A list of results becomes a list of their presenters."""
    if isinstance(limits, list | tuple) and all(isinstance(each, Shown) for each in limits):
        return list(map(presenter_of, limits))
    return limits
