"""Draws an attribution graph on matplotlib's axes."""

from typing import Any

from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from ember.display.canvas import PLAIN, drawable
from ember.display.colours import SIGN_NAMES, SIGNS
from ember.display.labels import spaced
from ember.display.node_graph import SHAPES, NodeGraph
from ember.display.ticks import points_along

_MARKERS = {"circle": "o", "diamond": "D", "square": "s"}
_PIXELS_PER_INCH, _MOST_INCHES = 110, 16
_LEAST_LABEL_POINTS, _KEY_PIXELS = 8, 20


def size_of(view: NodeGraph) -> tuple[float, float]:
    """The figure's width and height, in inches."""
    width, height = (sizes[-1] / _PIXELS_PER_INCH for sizes in view.layout[-2:])
    return min(width, _MOST_INCHES) + 0.9, min(height, _MOST_INCHES) + 1.9


def draw(axes: Any, view: NodeGraph) -> None:
    (x, y, radii, columns, rows), strokes = view.layout, view.strokes()
    scale = points_along(axes, across=True) / columns[-1]
    segments = [
        [(x[each.source], y[each.source]), (x[each.target], y[each.target])] for each in strokes
    ]
    widths, colours = (
        [scale * each.width for each in strokes],
        [SIGNS[each.is_negative] for each in strokes],
    )
    axes.add_collection(LineCollection(segments, linewidths=widths, colors=colours, alpha=0.35))
    for shape, marker in _MARKERS.items():
        own = [at for at, dot in enumerate(view.dots) if dot.shape == shape]
        colours, is_hollow = [SIGNS[view.dots[at].is_negative] for at in own], shape == "diamond"
        sizes = (scale * radii[own] * (1.5 if is_hollow else 2)) ** 2
        style = {"edgecolors": colours, "facecolors": "white" if is_hollow else colours}
        axes.scatter(x[own], y[own], sizes, marker=marker, linewidths=0.7, zorder=3, **style)
    for at, dot in enumerate(view.dots):
        if dot.label:
            place = {"textcoords": "offset points", "ha": "center", "size": min(8, 12 * scale)}
            axes.annotate(drawable(dot.label), (x[at], y[at]), (0, 6), **place, **PLAIN)
    for low, high in zip(rows[::2], rows[1::2], strict=False):
        axes.axhspan(low, high, color="0.95", linewidth=0, zorder=0)
    axes.vlines(columns, 0, rows[-2], color="0.85", linewidth=0.5, zorder=1)
    middles = (columns[:-1] + columns[1:]) / 2
    shown = spaced((scale * middles).tolist(), _LEAST_LABEL_POINTS)
    labels = [drawable(view.columns.label(at, 12)) for at in shown]
    turned = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(middles[shown], labels, size=7.5, **turned, **PLAIN)
    axes.set_yticks((rows[:-1] + rows[1:]) / 2, view.rows.labels, size=7.5)
    axes.set(xlim=(0, columns[-1]), ylim=(0, rows[-1] + _KEY_PIXELS), ylabel=view.rows.name)
    axes.tick_params(length=0)
    keys = [Line2D([], [], color=colour, label=name) for colour, name in SIGN_NAMES.items()]
    for shape, name in SHAPES.items():
        fill = "white" if shape == "diamond" else "0.3"
        key: Any = {"markerfacecolor": fill, "markersize": 4, "linestyle": "", "color": "0.3"}
        keys.append(Line2D([], [], marker=_MARKERS[shape], label=name, **key))
    above = {"loc": "upper left", "frameon": False, "fontsize": 7.5, "borderaxespad": 0}
    axes.legend(handles=keys, ncols=len(keys), **above)
