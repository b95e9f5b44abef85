"""Draws each kind of view on matplotlib's axes, and says what size of figure suits it."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from ember.display.canvas import drawable
from ember.display.views import (
    EDGE_KINDS,
    MOST_WORD_COLUMNS,
    NEGATIVE,
    POSITIVE,
    Axis,
    Bars,
    Drawable,
    Histogram,
    Limits,
    Maps,
    Network,
    eased,
    visible,
)

Axes = Any

_LONGEST_LABEL, _LONGEST_WORD = 16, 12
_CORRUPTED_COLOUR = "#c24e00"
_MOST_ACROSS = 4
_LINE_HEIGHT = 1.2  # of the font's size


def has_words(view: Maps) -> bool:
    return view.guesses is not None and len(view.columns) <= MOST_WORD_COLUMNS


def grid_of(view: Drawable) -> tuple[int, int]:
    """How many axes it needs, down and across."""
    count = len(view.panels) if isinstance(view, Maps) else 1
    across = count if count <= _MOST_ACROSS else max(_MOST_ACROSS, math.isqrt(count))
    return math.ceil(count / across), across


def _room_for(axis: Axis) -> float:
    """The inches that its longest label takes."""
    return 0.07 * max(len(axis.label(i, _LONGEST_LABEL)) for i in range(len(axis)))


def size_of(view: Drawable) -> tuple[float, float]:
    """In inches. Cells shrink as they grow in number, so that 30 layers fit half a page."""
    if isinstance(view, Network):
        last, bottom, top = view.extent()
        return max(8.5, (last + 1) * 0.58), (top - bottom + 1) * 0.36 + 1.3
    if isinstance(view, Histogram):
        return 5.5, 3.5
    if isinstance(view, Bars):
        if view.axis.positions is None:
            return 5.5, max(2.0, 0.18 * len(view.axis) + 0.9)
        return min(max(0.22 * len(view.axis) + 1, 4.5), 9), 2.6 + _room_for(view.axis)
    (down, across), n_rows, n_columns = grid_of(view), len(view.rows), len(view.columns)
    if has_words(view):
        width, height = max(0.8 * n_columns, 1.6), max(0.17 * n_rows, 1.6)
    elif view.causal:
        width = height = min(max(0.16 * n_columns, 1.8), 5, 12 / across)
    else:
        width = min(max(0.22 * n_columns, 2.2), 5.4 / across)
        height = min(max(0.22 * n_rows, 1.2), 3.3)
    below = 0 if view.columns.positions is None else _room_for(view.columns)
    beside = _room_for(view.rows) + 1.3
    return max(across * (width + 0.15) + beside, 4.4), down * (height + 0.3) + below + 0.6


def label_axis(ticks: Any, axis: Axis, with_labels: bool = True) -> None:
    """As many labels as the axes have room for. A corrupted position always has its own."""
    is_across, box = ticks.axis_name == "x", ticks.axes.bbox
    points = (box.width if is_across else box.height) * 72 / ticks.axes.figure.dpi
    font = ticks.get_major_ticks(1)[0].label1.get_fontsize()
    longest = max(map(len, axis.labels))
    turned = is_across and (axis.positions is not None or longest > 5)
    each = font * (0.66 * longest + 0.3 if is_across and not turned else _LINE_HEIGHT)
    step = math.ceil(len(axis) * each / max(points, each))
    marked = [i for i in range(len(axis)) if axis.is_corrupted(i)]
    if len(marked) * step > len(axis):
        marked = []
    regular = [i for i in range(0, len(axis), step) if all(abs(i - m) >= step for m in marked)]
    shown = sorted(marked + regular)
    if axis.labels[-1] == "MLP" and shown[-1] != len(axis) - 1:
        shown[-1] = len(axis) - 1
    labels = [drawable(axis.label(i, _LONGEST_LABEL)) if with_labels else "" for i in shown]
    ticks.set_ticks(shown, labels, rotation=90 if turned else 0, parse_math=False, usetex=False)
    for index, text in zip(shown, ticks.get_ticklabels(), strict=False):
        if axis.is_corrupted(index):
            text.set(color=_CORRUPTED_COLOUR, fontweight="bold")
    if with_labels:
        ticks.set_label_text(axis.name if axis.positions is None else f"{axis.name} [position]")


def _colours(view: Maps, limits: Limits) -> Colormap:
    """Blue above zero and red below. Zero is white, even if the limits are not symmetric."""
    if view.shares:
        return matplotlib.colormaps["Blues"].with_extremes(bad="0.75")
    steps = 0.5 + np.linspace(*limits, 255) / (2 * max(map(abs, limits)))
    return ListedColormap(matplotlib.colormaps["RdBu"](steps)).with_extremes(bad="0.75")


def _write_words(axes: Axes, view: Maps, limits: Limits) -> None:
    for row, cells in enumerate(view.guesses or ()):
        for column, ((token, probability), *_) in enumerate(cells):
            is_dark = probability - limits[0] > 0.6 * (limits[1] - limits[0])
            style = {"color": "white" if is_dark else "black", "size": 7.5, "clip_on": True}
            word = drawable(visible(token, _LONGEST_WORD))
            axes.text(column, row, word, ha="center", va="center", in_layout=False, **style)


def draw_maps(grid: Sequence[Axes], view: Maps, limits: Limits, colorbar: bool) -> None:
    colours, hidden = _colours(view, limits), view.hidden()
    is_below: Any = False
    is_above: Any = False
    for axes, (name, cells) in zip(grid, view.panels.items(), strict=True):
        shown = np.ma.masked_array(cells, hidden)
        is_below, is_above = (
            is_below or (shown < limits[0]).any(),
            is_above or (shown > limits[1]).any(),
        )
        # Without interpolation a PDF keeps sharp cells. Where cells are smaller than pixels, that
        # would drop some of them.
        smoothing = "none" if max(cells.shape) <= 200 else "antialiased"
        scale = {"cmap": colours, "vmin": limits[0], "vmax": limits[1]}
        image = axes.imshow(shown, aspect="auto", interpolation=smoothing, **scale)
        axes.set_title(name)
        if has_words(view):
            _write_words(axes, view, limits)
    if colorbar:
        # An arrow at an end of the bar says that some values lie beyond it.
        ends = ("both" if is_above else "min") if is_below else ("max" if is_above else "neither")
        where = grid[0] if len(grid) == 1 else list(grid)
        grid[0].figure.colorbar(image, ax=where, label=view.legend, extend=ends, aspect=25)


def label_maps(grid: Sequence[Axes], view: Maps, across: int) -> None:
    """Only the panels at the left and at the bottom get labels."""
    for index, axes in enumerate(grid):
        label_axis(axes.xaxis, view.columns, index + across >= len(grid))
        label_axis(axes.yaxis, view.rows, index % across == 0)


def draw_bars(axes: Axes, view: Bars, limits: Limits | None) -> None:
    """Tokens run from left to right, as text does. Other labels run down."""
    places, colours = range(len(view.axis)), np.where(view.values < 0, NEGATIVE, POSITIVE)
    if view.axis.positions is None:
        axes.barh(places, view.values, color=colours)
        axes.axvline(0, color="0.3", linewidth=0.8)
        axes.set(xlabel=view.legend, xlim=limits, ylim=(len(places) - 0.4, -0.6))
    else:
        axes.bar(places, view.values, color=colours)
        axes.axhline(0, color="0.3", linewidth=0.8)
        axes.set(ylabel=view.legend, ylim=limits, xlim=(-0.6, len(places) - 0.4))


def label_bars(axes: Axes, view: Bars) -> None:
    label_axis(axes.yaxis if view.axis.positions is None else axes.xaxis, view.axis)


def draw_histogram(axes: Axes, view: Histogram) -> None:
    axes.stairs(*view.bins(), fill=True, color=POSITIVE)
    axes.set(xscale="log", xlabel=view.axis_name, ylabel=view.legend)
    # The default labels are math text, which is switched off.
    axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.tick_params(axis="x", which="minor", labelbottom=False)


def draw_network(axes: Axes, view: Network) -> None:
    shares = np.linspace(0, 1, 60)
    for edge in reversed(view.edges):
        left, low, right, high = view.ends(edge)
        axes.plot(
            left + (right - left) * shares,
            low + (high - low) * eased(shares),
            color=EDGE_KINDS[edge.letter][1],
            linewidth=edge.width,
            alpha=edge.opacity,
            linestyle=(0, (2.5, 1.2)) if edge.opposes else "-",
        )
    box = {"boxstyle": "round,pad=0.3", "edgecolor": "0.25", "linewidth": 0.8}
    for text, fill, column, row in view.nodes.values():
        axes.text(column, row, text, ha="center", va="center", bbox=box | {"facecolor": fill})
    last, bottom, top = view.extent()
    axes.set(xlim=(-0.5, last + 0.5), ylim=(bottom - 0.6, top + 0.6))
    axes.set_axis_off()
    keys = [Line2D([], [], color=c, linewidth=2.5, label=name) for name, c in EDGE_KINDS.values()]
    keys.append(Line2D([], [], color="0.2", linestyle="--", label="works against the task"))
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
    axes.legend(handles=keys, ncols=5, frameon=False, title=view.legend, **below)
