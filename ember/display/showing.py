"""The methods by which a result is seen. What they need is imported when they are first called."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ember.display.presenter import Presenter


class Shown(ABC):
    """A result that can be drawn as a figure, written as a page, and displayed in a notebook."""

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
        """Draw the result, and return the matplotlib figure.

        Args:
            path: A .png, .svg or .pdf file, to which the whole figure is saved.
            ax: The Axes to draw on, in a figure of yours. A result with several maps, such as
                the patterns of several heads, takes a list with one for each.
            limits: The ends of the colour scale, or of the bars' axis, such as (-1, 1). Or a
                list of results, for a scale that holds the values of them all.
            skip_first: Leave out position 0, whose values often dwarf the others.
            title: Replaces the title.
            caption: Replaces the caption, which names the model and counts the prompts. False
                leaves it out.
            colorbar: Whether a heat map gets its colour bar.
        """
        shared = _shared(limits)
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
        `limits`, `skip_first` and `title` are as in `plot`.
        """
        self._presenter().write_page(path, _shared(limits), skip_first, title)

    def _repr_html_(self) -> str:
        return self._presenter().notebook_output()


def _shared(limits: object) -> object:
    """A list of results becomes a list of their presenters."""
    if isinstance(limits, list | tuple):
        return [each._presenter() if isinstance(each, Shown) else each for each in limits]
    return limits
