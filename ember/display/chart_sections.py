"""The HTML of the views that are charts: bars, curves, scatter plots and circuits."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ember.display import colours
from ember.display.fitting import LEAST_ITEM_BYTES, Section, TooLarge, size_of, thinned
from ember.display.labels import Axis, spaced
from ember.display.markup import exact, exact_interval, macros
from ember.display.network import EDGE_KINDS, Network
from ember.display.tables import largest
from ember.display.views import Bars, CellValues, Curve, Curves, Histogram, Limits, Scatter, runs_of

_MOST_POINTS = 5000
_PLOT_SIDE = 440  # A scatter plot's side, in pixels.
# The pixels of a curve's plot on a phone and on a desk, and of a letter and a line of its labels.
_NARROW, _WIDE, _LETTER, _LINE = 270, 560, 7, 18
_LONGEST_LEVEL_LABEL = 6
_MOST_EDGES_IN_TIP = 16
_MOST_LATENT_EDGES = 2000


def _charts(is_page: bool) -> Any:
    return macros(is_page, "charts.html")


def _percent(values: Any, limits: Limits) -> Any:
    """Each value's place between the limits, in percent. One beyond a limit is at that limit."""
    return np.round(100 * (np.clip(values, *limits) - limits[0]) / (limits[1] - limits[0]), 2)


def _round_values(low: float, high: float) -> list[float]:
    """Three to eight round values between these two, at equal steps."""
    power = 10 ** np.floor(np.log10((high - low) / 3))
    step = next(power * each for each in (5, 2, 1) if (high - low) / (power * each) >= 2.99)
    return [float(step * each) + 0.0 for each in np.arange(np.ceil(low / step), high / step)]


class _Bar(NamedTuple):
    """`bar` and `whisker` each have a start and an end, in percent of the axis."""

    label: str
    value: float
    tip: str
    fill: str
    bar: list[float]
    interval: str = ""
    whisker: list[float] | None = None
    #: Whether the interval goes on past the axis's lower end, and past its upper.
    is_open: tuple[bool, bool] = (False, False)


def _bar(view: Bars, index: int, limits: Limits) -> _Bar:
    label, value = view.axis.labels[index], float(view.values[index])
    fill = colours.NEGATIVE if value < 0 else colours.POSITIVE
    ends = sorted(_percent([0, np.nan_to_num(value)], limits))
    bar = _Bar(label, value, f"{label}\n{exact(value)}", fill, ends)
    if view.bounds is None:
        return bar
    low, high = view.bounds.low[index], view.bounds.high[index]
    bar = bar._replace(tip=f"{bar.tip}\n{exact_interval(low, high)}")
    if np.isnan([low, high]).any():
        return bar
    whisker, is_open = list(_percent([low, high], limits)), (low < limits[0], high > limits[1])
    return bar._replace(interval=f"{low:.3g} to {high:.3g}", whisker=whisker, is_open=is_open)


def bars(view: Bars, limits: Limits, is_page: bool) -> Section:
    rows = [_bar(view, index, limits) for index in range(len(view.axis))]
    return Section(str(_charts(is_page).bars(view, rows, _percent(0, limits))))


def as_bars(view: Histogram) -> Bars:
    counts, edges = view.bins()
    names = [f"{100 * edges[i]:.3g}% to {100 * edges[i + 1]:.3g}%" for i in np.flatnonzero(counts)]
    return Bars(
        view.title, view.legend, Axis(view.axis_name, names), counts[counts > 0].astype(float)
    )


def _path(x: CellValues, y: CellValues) -> str:
    """An SVG path through the points. A single point is a line of no length, shown by its caps."""
    return "M" + "L".join(f"{a:g} {100 - b:.2f}" for a, b in zip(x, y, strict=True)) + "h0"


def _paths(curve: Curve, x: CellValues, limits: Limits) -> tuple[str, str, str]:
    """The paths of a curve's line, dots and band. The plot cuts off a line that leaves it."""
    y = 100 * (curve.values - limits[0]) / (limits[1] - limits[0])
    runs = runs_of(np.isfinite(y))
    line = "".join(_path(x[run], y[run]) for run in runs)
    dots = "".join(_path(x[[at]], y[[at]]) for at in np.flatnonzero(curve.dotted()))
    if curve.bounds is None:
        return line, dots, ""
    low, high = (_percent(end, limits) for end in curve.bounds)
    outlines = (
        _path(np.r_[x[run], x[run][::-1]], np.r_[low[run], high[run][::-1]]) + "Z"
        for run in runs_of(~np.isnan(low + high))
    )
    return line, dots, "".join(outlines)


def _curve_tip(view: Curves, index: int) -> Iterator[str]:
    yield view.axis.place(index)
    for curve in view.curves:
        yield f"{curve.name or view.legend}: {exact(curve.values[index])}"
        if curve.bounds:
            ends = curve.bounds.low[index], curve.bounds.high[index]
            yield f"  {exact_interval(*ends, curve.band or 'band')}"


def curves(view: Curves, limits: Limits, room: int, is_page: bool) -> Section:
    """All places are in percent, so that the plot takes any width and its text keeps its size."""
    x = np.round(100 * view.places(), 2)
    longest = max(map(len, view.axis.labels), default=0)
    is_turned = longest > _LONGEST_LEVEL_LABEL
    pitch = 100 * (_LINE if is_turned else _LETTER * (longest + 1))
    wide = spaced(x.tolist(), pitch / _WIDE)
    narrow = {wide[at] for at in spaced(x[wide].tolist(), pitch / _NARROW)}
    borders = np.r_[0, (x[1:] + x[:-1]) / 2, 100]
    parts = {
        "paths": [_paths(curve, x, limits) for curve in view.curves],
        "colours": colours.of_curves(view.curves),
        "labels": [(x[at], view.axis.labels[at], at in narrow) for at in wide],
        "ticks": [(_percent(value, limits), value) for value in _round_values(*limits)],
        "guides": [
            (_percent(y, limits), name, y) for name, y in view.guides_within(limits).items()
        ],
        "turned": 0.75 * _LETTER * min(longest, 24) if is_turned else 0,
        "gap": (x[0] + x[1]) / 2 if view.has_gap else None,
    }
    tips = ["\n".join(_curve_tip(view, index)) for index in range(len(x))]
    columns = list(zip(borders[:-1], np.diff(borders), tips, strict=False))

    def render(count: int) -> str:
        return str(_charts(is_page).curves(view, columns[:count], **parts))

    kept = "the exact values of the first {:,} of {:,} points"
    return thinned(render, len(x), len(x), room, kept)


def scatter(view: Scatter, room: int, is_page: bool) -> Section:
    (low, high), changed, named = view.span(), view.changed_sign(), view.named()
    sizes = np.maximum(np.abs(view.x), np.abs(view.y))
    order = largest(np.where(np.isfinite(sizes), sizes, np.nan), _MOST_POINTS).tolist()

    def pixel(value: float) -> float:
        return round(float((value - low) / (high - low) * _PLOT_SIDE), 1)

    def point(index: int) -> tuple[float, float, str, str, str]:
        x, y, name = view.x[index], view.y[index], view.label(index)
        tip = f"{name}\n{view.x_name}: {exact(x)}\n{view.y_name}: {exact(y)}"
        colour = colours.MARKED if changed[index] else colours.POSITIVE
        return pixel(x), _PLOT_SIDE - pixel(y), colour, tip, name if index in named else ""

    def render(count: int) -> str:
        points = map(point, reversed(order[:count]))  # The largest lie on top.
        ticks = [(pixel(value), value) for value in _round_values(low, high)]
        return str(_charts(is_page).scatter(view, points, _PLOT_SIDE, pixel(0), ticks))

    n_points = int(np.isfinite(sizes).sum())
    return thinned(render, n_points, _MOST_POINTS, room, "the {:,} largest of {:,} points")


class _ListedEdge(NamedTuple):
    """An edge of the circuit, drawn or not, with all the nodes that it touches."""

    name: str
    score: float
    nodes: list[str]


def _links(view: Network) -> list[_ListedEdge]:
    links: dict[str, _ListedEdge] = {}
    for edge in view.all_edges or view.edges:
        link = links.setdefault(edge.name, _ListedEdge(edge.name, edge.score, [edge.sender]))
        link.nodes.append(edge.receiver)
    return list(links.values())


def _node_tip(node: str, links: list[_ListedEdge]) -> str:
    lines = [f"{link.name} {exact(link.score)}" for link in links[:_MOST_EDGES_IN_TIP]]
    if n_more := len(links) - len(lines):
        lines.append(f"and {n_more:,} more, in the list of edges")
    return "\n".join([node, *lines])


def network(view: Network, room: int, is_page: bool) -> Section:
    """The drawn edges are never thinned, and the list of all edges has the room that is left."""
    links, by_node = _links(view), defaultdict(list)
    for link in links:
        for node in link.nodes:
            by_node[node].append(link)
    tips = {node: _node_tip(node, by_node[node]) for node in view.nodes}
    latent = view.latent_edges(_MOST_LATENT_EDGES) if is_page else []
    picture = str(_charts(is_page).network(view, latent, tips, EDGE_KINDS))

    def render(count: int) -> str:
        return str(_charts(is_page).edge_list(links[:count], len(links)))

    if (room := room - size_of(picture)) < LEAST_ITEM_BYTES:
        raise TooLarge
    kept = "the {:,} largest of {:,} edges in its list"
    listed = thinned(render, len(links), room // LEAST_ITEM_BYTES, room, kept)
    return Section(picture + listed.html, listed.kept)
