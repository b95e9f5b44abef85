"""Makes a figure of a view: its axes, title, caption and file. pyplot's state is never touched."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ember.display import drawing
from ember.display.canvas import PaperFigure, drawable, settings
from ember.display.views import Bars, Drawable, Histogram, Limits, Maps, limits_of
from ember.errors import EmberError
from ember.formats.output import whole_file

_CAPTION = {"size": 7.5, "color": "0.3"}
_CAPTION_LETTERS_PER_INCH = 17
_MOST_PANELS = 64


def _given_axes(ax: object, view: Drawable) -> list[Any]:
    grid = list(np.ravel(np.array(ax, object)))
    if not all(isinstance(each, Axes) for each in grid):
        raise EmberError(f"ax must be matplotlib's Axes, or a list of them, not {ax!r:.100}")
    names = list(view.panels) if isinstance(view, Maps) else [view.title]
    if len(grid) != len(names):
        raise EmberError(
            f"ax has {len(grid)} Axes, but this needs {len(names)}, for {', '.join(names):.200}"
        )
    return grid


def _new_axes(view: Drawable, caption: str) -> list[Any]:
    (width, height), (down, across) = drawing.size_of(view), drawing.grid_of(view)
    count = len(view.panels) if isinstance(view, Maps) else 1
    lines = _wrapped(caption, width)
    figure = PaperFigure((width, height + 0.14 * len(lines)), dpi=130, layout="constrained")
    if lines:
        figure.supxlabel("\n".join(lines), **_CAPTION)
    return [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _wrapped(caption: str, inches: float) -> list[str]:
    return textwrap.wrap(drawable(caption), max(20, int(inches * _CAPTION_LETTERS_PER_INCH)))


def _caption_below(axes: Any, caption: str) -> None:
    """The rest of the figure is the user's, so the caption hangs from the axes' lowest text."""
    text = "\n".join(_wrapped(caption, axes.bbox.width / axes.figure.dpi))
    place = {"xycoords": axes.get_legend() or axes.xaxis.label, "textcoords": "offset points"}
    axes.annotate(text, (0.5, 0), (0, -4), ha="center", va="top", **place, **_CAPTION)


def _draw(grid: Sequence[Any], view: Drawable, limits: Limits | None, colorbar: bool) -> None:
    if isinstance(view, Maps):
        drawing.draw_maps(grid, view, limits or limits_of(view), colorbar)
    elif isinstance(view, Bars):
        drawing.draw_bars(grid[0], view, limits)
    elif isinstance(view, Histogram):
        drawing.draw_histogram(grid[0], view)
    else:
        drawing.draw_network(grid[0], view)


def _label(grid: Sequence[Any], view: Drawable, across: int) -> None:
    if isinstance(view, Maps):
        drawing.label_maps(grid, view, across)
    elif isinstance(view, Bars):
        drawing.label_bars(grid[0], view)


def figure_of(
    view: Drawable,
    path: Path | None,
    ax: object,
    limits: Limits | None,
    caption: str,
    colorbar: bool,
) -> Any:
    """Draws on `ax`, or else on a new figure. Returns the whole figure, and saves it to `path`."""
    if isinstance(view, Maps) and len(view.panels) > _MOST_PANELS:
        raise EmberError(f"cannot draw {len(view.panels)} heads: choose {_MOST_PANELS} at most")
    with settings(own_figure=ax is None):
        grid = _new_axes(view, caption) if ax is None else _given_axes(ax, view)
        figure = grid[0].figure.figure  # The first may be a subfigure.
        _draw(grid, view, limits, colorbar)
        if len(grid) == 1:
            grid[0].set_title(", ".join(filter(None, [view.title, grid[0].get_title()])))
        elif ax is None:
            figure.suptitle(view.title, size=10)
        across = drawing.grid_of(view)[1] if ax is None else 1
        _label(grid, view, across)
        if ax is None and isinstance(view, Maps | Bars):
            # How many labels fit is known only once the layout has made room for them.
            figure.get_layout_engine().execute(figure)
            _label(grid, view, across)
        if ax is not None and caption:
            _caption_below(grid[len(grid) // 2], caption)
        if path is not None:
            with whole_file(path) as draft:
                figure.savefig(draft, format=path.suffix[1:].lower())
    return figure
