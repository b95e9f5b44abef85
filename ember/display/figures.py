"""Makes a figure of a view: its axes, title, caption and file. pyplot's state is never touched."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ember.display import drawn_charts, drawn_curves, drawn_maps, drawn_nodes
from ember.display.canvas import PLAIN, PaperFigure, drawable, embedded_fonts, own_settings
from ember.display.labels import counted
from ember.display.node_graph import NodeGraph
from ember.display.ticks import label_axis, points_along, wrapped
from ember.display.views import (
    About,
    Bars,
    Curves,
    Drawable,
    Histogram,
    Limits,
    Maps,
    Scatter,
    Texts,
    limits_of,
    note_on_intervals,
    range_of,
)
from ember.errors import EmberError
from ember.formats.output import whole_file

_CAPTION: Any = {"size": 7.5, "color": "0.3", **PLAIN}
_CAPTION_LINE_INCHES = 0.13
# The width of a title or caption, in widths of the axes before layout. It may cover their labels.
_TEXT_WIDTH = 1.4
_MOST_MAPS, _MOST_TEXTS = 64, 12
_SCREEN_DPI, _FILE_DPI = 110, 200


def _panel_names(view: Drawable) -> list[str]:
    """A name for each Axes that the view needs."""
    if isinstance(view, Maps):
        if len(view.panels) > _MOST_MAPS:
            raise EmberError(f"cannot draw {len(view.panels)} heads: choose {_MOST_MAPS} at most")
        return list(view.panels)
    if isinstance(view, Texts):
        if len(view.lines) > _MOST_TEXTS:
            raise EmberError(
                f"cannot draw {len(view.lines)} texts: choose {_MOST_TEXTS} at most, or use to_html"
            )
        return [line.name for line in view.lines]
    return [""]


def _from_first_value(view: Texts) -> Texts:
    """Drop the tokens before the first that has a value, such as an answer's prompt."""
    starts = [int(np.argmax(~np.isnan(line.values))) for line in view.lines]
    pairs = zip(view.lines, starts, strict=True)
    return replace(view, lines=[line.only(range(at, len(line.tokens))) for line, at in pairs])


def _given_axes(ax: object, names: list[str]) -> list[Any]:
    grid = list(np.ravel(np.array(ax, object)))
    if not all(isinstance(each, Axes) for each in grid):
        raise EmberError(f"ax must be matplotlib's Axes, or a list of them, not {ax!r:.100}")
    if len(grid) != len(names):
        which = f": one each for {', '.join(names):.200}" if len(names) > 1 else ""
        raise EmberError(f"ax has {len(grid)} Axes, but this result needs {len(names)}{which}")
    return grid


def _new_axes(view: Drawable, count: int, caption: str) -> list[Any]:
    if isinstance(view, Maps):
        (width, height), (down, across) = drawn_maps.size_of(view), drawn_maps.grid_of(view)
    elif isinstance(view, NodeGraph):
        (width, height), (down, across) = drawn_nodes.size_of(view), (1, 1)
    else:
        (width, height), (down, across) = drawn_charts.size_of(view), (count, 1)
    text = wrapped(caption, 72 * width, _CAPTION["size"])
    height += _CAPTION_LINE_INCHES * len(text.splitlines())
    figure = PaperFigure((width, height), dpi=_SCREEN_DPI, layout="constrained")
    if text:
        figure.supxlabel(text, **_CAPTION)
    return [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _caption_below(axes: Any, caption: str) -> None:
    """The rest of the figure is the user's, so the caption hangs from the axes' lowest text."""
    text = wrapped(caption, _TEXT_WIDTH * points_along(axes, across=True), _CAPTION["size"])
    anchor = axes.xaxis.label if axes.axison else axes.get_legend()
    place = {"xycoords": anchor, "textcoords": "offset points", "ha": "center", "va": "top"}
    axes.annotate(text, (0.5, 0), (0, -4), **place, **_CAPTION)


def _draw(grid: Sequence[Any], view: Drawable, limits: Limits | None, colorbar: bool) -> None:
    if isinstance(view, Maps):
        drawn_maps.draw(grid, view, limits or limits_of(view), colorbar)
    elif isinstance(view, Texts):
        low, high = range_of(view)
        if limits is None and len(grid) > 1 and low < high:
            limits = 1.05 * low, 1.05 * high
        for axes, line in zip(grid, view.lines, strict=True):
            drawn_charts.draw_line(axes, line, view.legend, limits)
    elif isinstance(view, Bars):
        drawn_charts.draw_bars(grid[0], view, limits)
    elif isinstance(view, Curves):
        drawn_curves.draw(grid[0], view, limits or view.span())
    elif isinstance(view, Histogram):
        drawn_charts.draw_histogram(grid[0], view)
    elif isinstance(view, Scatter):
        drawn_charts.draw_scatter(grid[0], view)
    elif isinstance(view, NodeGraph):
        drawn_nodes.draw(grid[0], view)
    else:
        drawn_charts.draw_network(grid[0], view)


def _label(grid: Sequence[Any], view: Drawable, is_own: bool) -> None:
    if isinstance(view, Maps):
        drawn_maps.label(grid, view, drawn_maps.grid_of(view)[1] if is_own else None)
    elif isinstance(view, Texts):
        for axes, line in zip(grid, view.lines, strict=True):
            label_axis(axes.xaxis, line.tokens)
    elif isinstance(view, Bars):
        label_axis(grid[0].yaxis, view.axis)
    elif isinstance(view, Curves):
        drawn_curves.label(grid[0], view)


def _add_titles(grid: Sequence[Any], title: str, names: list[str], is_own: bool) -> None:
    if len(grid) == 1:
        [axes] = grid
        room = _TEXT_WIDTH * points_along(axes, across=True)
        lines = [wrapped(line, room, axes.title.get_fontsize()) for line in title.splitlines()]
        axes.set_title("\n".join(lines), **PLAIN)
        return
    for axes, name in zip(grid, names, strict=True):
        axes.set_title(drawable(name), **PLAIN)
    if is_own and title:
        grid[0].figure.suptitle(drawable(title), size=11)


def caption_of(view: Drawable, about: About) -> str:
    """The default caption: the model and the prompts, and then what the view marks or omits."""
    own = drawn_maps.notes_on(view) if isinstance(view, Maps) else [note_on_intervals(view)]
    sentences = [about.caption, view.note, *own]
    lines = view.lines if isinstance(view, Texts) else ()
    if n_infinite := sum(int(np.isinf(line.values).sum()) for line in lines):
        sentences.append(f"No bar is drawn for {counted(n_infinite, 'infinite value')}.")
    return " ".join(filter(None, sentences))


def _save(figure: Any, path: Path, is_own: bool) -> None:
    """Draws into memory first, since matplotlib's PDF writer hides the cause of a failed write."""
    box = None if is_own else "tight"  # A figure of the user's may have no room for the labels.
    with whole_file(path) as draft, embedded_fonts(), BytesIO() as drawn:
        figure.savefig(drawn, format=path.suffix[1:].lower(), dpi=_FILE_DPI, bbox_inches=box)
        draft.write_bytes(drawn.getvalue())


def draw_view(
    view: Drawable, path: Path | None, ax: Any, limits: Limits | None, caption: str, colorbar: bool
) -> Any:
    """Draws on `ax` and returns it, or else returns a new figure. Saves the figure to `path`."""
    names, is_own = _panel_names(view), ax is None
    if isinstance(view, Texts):
        view = _from_first_value(view)
    with own_settings() if is_own else nullcontext():
        grid = _new_axes(view, len(names), caption) if is_own else _given_axes(ax, names)
        figure = grid[0].figure.figure  # The first may be a subfigure.
        _draw(grid, view, limits, colorbar)
        _add_titles(grid, view.title, names, is_own)
        _label(grid, view, is_own)
        if is_own:
            # How many labels fit is known only once the layout has made room for them.
            figure.get_layout_engine().execute(figure)
            _label(grid, view, is_own)
        elif caption:
            _caption_below(grid[len(grid) // 2], caption)
        if path is not None:
            _save(figure, path, is_own)
    if not is_own:
        # A notebook would show pyplot's figure twice if it were also the cell's value.
        return ax
    figure.show_after_cell()
    return figure
