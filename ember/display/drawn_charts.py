"""Draws the views that are not heat maps on matplotlib's axes."""

from typing import Any

import numpy as np
from matplotlib.bezier import BezierSegment
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from ember.display.canvas import PLAIN, drawable
from ember.display.colours import MARKED, NEGATIVE, POSITIVE
from ember.display.network import EDGE_KINDS, Network
from ember.display.ticks import inches_for, name_axis, points_along
from ember.display.views import Bars, Bounds, Curves, Histogram, Limits, Line, Scatter, Texts

_ZERO_LINE = {"color": "0.3", "linewidth": 0.8}
_MOST_VECTOR_POINTS = 5000  # A PDF holds more points than this as a picture.
_MOST_TOKEN_BARS = 200  # With more tokens, each is a line, since a bar might get no pixel.
_MOST_NARROW_STEPS = 30
_NAME_SIZE = 7.5
_WHISKER = {"color": "0.1", "linewidth": 1}
_LEADER = {"arrowstyle": "-", "color": "0.4", "linewidth": 0.6}


def size_of(view: Bars | Curves | Texts | Histogram | Network | Scatter) -> tuple[float, float]:
    """The figure's width and height, in inches."""
    if isinstance(view, Network):
        last, bottom, top = view.extent
        return min(max(8.5, (last + 1) * 0.58), 13), (top - bottom + 1) * 0.36 + 1.1
    if isinstance(view, Bars):
        return 4.2 + inches_for(view.axis), max(2.0, 0.17 * len(view.axis) + 0.9)
    if isinstance(view, Curves):
        is_long = view.sizes is None and len(view.axis) > _MOST_NARROW_STEPS
        return 7.0 if is_long else 5.2, 3.3 + inches_for(view.axis)
    if isinstance(view, Texts):
        width = min(max(0.2 * max(len(line.tokens) for line in view.lines) + 1, 4.5), 7.5)
        each = 2.5 if len(view.lines) == 1 else 1.7
        return width, sum(each + inches_for(line.tokens) for line in view.lines)
    return (4.6, 4.6) if isinstance(view, Scatter) else (5.5, 3.3)


def _finite(values: Any) -> Any:
    """The values with NaN for each infinity, since a bar cannot be infinitely long."""
    return np.where(np.isfinite(values), values, np.nan)


def _draw_whiskers(axes: Any, bounds: Bounds, limits: Limits) -> None:
    """An interval that goes on past an end of the axis has an arrow there."""
    rows = np.flatnonzero(~np.isnan(bounds.low) & ~np.isnan(bounds.high))
    low, high = bounds.low[rows], bounds.high[rows]
    axes.hlines(rows, low.clip(*limits), high.clip(*limits), **_WHISKER)
    for ends in (low, high):
        places = np.digitize(ends, limits)
        for place, marker in enumerate("<|>"):
            own = places == place
            style = {"marker": marker, "markersize": 4, "linestyle": "", "clip_on": False}
            axes.plot(ends[own].clip(*limits), rows[own], in_layout=False, **style, **_WHISKER)


def draw_bars(axes: Any, view: Bars, limits: Limits | None) -> None:
    count = len(view.axis)
    axes.barh(
        range(count), _finite(view.values), color=np.where(view.values < 0, NEGATIVE, POSITIVE)
    )
    axes.axvline(0, **_ZERO_LINE)
    if view.bounds:
        _draw_whiskers(axes, view.bounds, limits := limits or view.span())
    axes.set(xlim=limits, ylim=(count - 0.4, -0.6))
    name_axis(axes.xaxis, view.legend)


def draw_line(axes: Any, line: Line, legend: str, limits: Limits | None) -> None:
    """Tokens run from left to right, as text does."""
    count = len(line.tokens)
    fills = np.where(line.values < 0, NEGATIVE, POSITIVE)
    if count <= _MOST_TOKEN_BARS:
        axes.bar(range(count), _finite(line.values), color=fills)
    else:
        axes.vlines(range(count), 0, _finite(line.values), colors=fills, linewidth=1)
    axes.axhline(0, **_ZERO_LINE)
    axes.set(ylim=limits, xlim=(-0.6, count - 0.4))
    name_axis(axes.yaxis, legend)


def draw_histogram(axes: Any, view: Histogram) -> None:
    axes.stairs(*view.bins(), fill=True, color=POSITIVE)
    axes.set(xscale="log")
    name_axis(axes.xaxis, view.axis_name)
    name_axis(axes.yaxis, view.legend)
    # The default labels are math text, which is switched off.
    axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.tick_params(axis="x", which="minor", labelbottom=False)


def draw_scatter(axes: Any, view: Scatter) -> None:
    span, changed = view.span(), view.changed_sign()
    guide = {"color": "0.75", "linewidth": 0.8, "zorder": 0}
    axes.plot(span, span, **guide)
    axes.axhline(0, **guide)
    axes.axvline(0, **guide)
    style = {"s": 14, "linewidths": 0, "alpha": 0.75}
    style["rasterized"] = len(view.x) > _MOST_VECTOR_POINTS
    axes.scatter(view.x[~changed], view.y[~changed], color=POSITIVE, **style)
    if changed.any():
        name = f"changed sign ({changed.sum():,})"
        axes.scatter(view.x[changed], view.y[changed], color=MARKED, label=name, **style)
        axes.legend(loc="lower right", framealpha=1, handletextpad=0)
    for index in view.named():
        place, name = (view.x[index], view.y[index]), drawable(view.label(index))
        offset, side = ((-22, 0), "right") if place[0] > sum(span) / 2 else ((22, 0), "left")
        where = {"textcoords": "offset points", "ha": side, "va": "center", "arrowprops": _LEADER}
        axes.annotate(name, place, offset, size=_NAME_SIZE, in_layout=False, **where, **PLAIN)
    axes.set(xlim=span, ylim=span, aspect="equal")
    name_axis(axes.xaxis, view.x_name)
    name_axis(axes.yaxis, view.y_name)


def draw_network(axes: Any, view: Network) -> None:
    for edge in reversed(view.edges):
        axes.plot(
            *BezierSegment(view.curve(edge))(np.linspace(0, 1, 60)).T,
            color=EDGE_KINDS[edge.letter][1],
            linewidth=edge.width,
            alpha=edge.opacity,
            linestyle=(0, (2.5, 1.2)) if edge.opposes else "-",
        )
    last, bottom, top = view.extent
    # The size lets "MLP 10" fit a column.
    size = min(9.0, points_along(axes, across=True) / (last + 1) / 4.4)
    style = {"ha": "center", "va": "center", "size": size, "color": "black"}
    box = {"boxstyle": "round,pad=0.3", "edgecolor": "0.25", "linewidth": 0.8}
    for text, fill, column, row in view.nodes.values():
        axes.text(column, row, text, bbox=box | {"facecolor": fill}, **style)
    axes.set(xlim=(-0.5, last + 0.5), ylim=(bottom - 0.6, top + 0.6))
    axes.set_axis_off()
    keys = [Line2D([], [], color=c, linewidth=2.5, label=name) for name, c in EDGE_KINDS.values()]
    keys.append(Line2D([], [], color="0.2", linestyle="--", label="works against the task"))
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
    axes.legend(handles=keys, ncols=5 if points_along(axes, across=True) > 460 else 2, **below)
