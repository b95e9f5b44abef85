"""Draws curves, with their bands and guides, on matplotlib's axes."""

from typing import Any

import numpy as np
from matplotlib.patches import Patch

from ember.display import colours
from ember.display.canvas import PLAIN, drawable
from ember.display.ticks import label_axis, label_places, name_axis
from ember.display.views import CellValues, Curve, Curves, Limits, alone

_BAND_OPACITY = 0.2
_GUIDE: Any = {"color": "0.35", "linewidth": 0.8, "linestyle": ":", "zorder": 1}
_BREAK: Any = {"ha": "center", "va": "center", "size": 8, "in_layout": False, **PLAIN}


def _draw_curve(axes: Any, x: CellValues, curve: Curve, colour: str, limits: Limits) -> Any:
    """Returns the curve's handle for the legend. A control lies below the other curves."""
    style = {"color": colour, "linewidth": 1.5, "zorder": 2 if curve.is_control else 3}
    style |= {"linestyle": "--" if curve.is_control else "-", "markevery": curve.dotted().tolist()}
    values = np.where(np.isfinite(curve.values), curve.values, np.nan)
    marker = "o" if curve.dotted().any() else ""
    [line] = axes.plot(x, values, marker=marker, markersize=3.5, **style)
    if curve.bounds is None:
        return line
    low, high = (np.clip(end, *limits) for end in curve.bounds)
    shade: Any = {"color": colour, "alpha": _BAND_OPACITY}
    axes.fill_between(x, low, high, linewidth=0, **shade)
    if (own := alone(~np.isnan(low + high))).any():  # A band of one point has no width.
        axes.vlines(x[own], low[own], high[own], linewidth=6, **shade)
    return Patch(linewidth=0, **shade), line


def _scale_by_size(axes: Any, view: Curves, x: CellValues) -> None:
    least, gap = view.logarithmic()
    axes.set_xscale("symlog", linthresh=least, linscale=0.9 * gap)  # linscale 0.9 is one decade.
    places, scale = view.places(), axes.xaxis.get_transform()
    first, last = scale.transform(x[[0, -1]])
    margin = (last - first) * places[0] / (places[-1] - places[0]) if last > first else least / 2
    axes.set_xlim(scale.inverted().transform([first - margin, last + margin]))
    if view.has_gap:
        axes.text(places[:2].mean(), 0, "//", transform=axes.transAxes, **_BREAK)


def draw(axes: Any, view: Curves, limits: Limits) -> None:
    x = np.array(range(len(view.axis)) if view.sizes is None else view.sizes, np.float64)
    if view.sizes is not None and len(x):
        _scale_by_size(axes, view, x)
    keys = []
    for curve, colour in zip(view.curves, colours.of_curves(view.curves), strict=True):
        keys.append((_draw_curve(axes, x, curve, colour, limits), curve.key))
    for name, value in view.guides_within(limits).items():
        axes.axhline(value, **_GUIDE)
        place = {"xycoords": ("axes fraction", "data"), "textcoords": "offset points"}
        style = {"va": "center", "size": 7.5, "color": _GUIDE["color"], **PLAIN}
        axes.annotate(drawable(name), (1, value), (3, 0), **place, **style)
    axes.set_ylim(limits)
    name_axis(axes.yaxis, view.legend)
    if named := [(handle, drawable(key)) for handle, key in keys if key]:
        legend = axes.legend(*zip(*named, strict=True), fontsize=8, edgecolor="none")
        for text in legend.get_texts():
            text.set(**PLAIN)


def label(axes: Any, view: Curves) -> None:
    if view.sizes is None:
        label_axis(axes.xaxis, view.axis)
    else:
        label_places(axes.xaxis, view.axis, view.sizes, view.places().tolist())
        name_axis(axes.xaxis, view.axis_name)
