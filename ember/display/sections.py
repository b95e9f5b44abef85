"""The HTML of each kind of view, thinned until it fits the bytes that are left for it."""

import base64
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ember.display import colours
from ember.display.labels import Axis, printable, quoted, visible
from ember.display.markup import Cell, colour_scale, exact, macros, size_of
from ember.display.network import EDGE_KINDS, Network
from ember.display.tables import Table, cell_text, largest
from ember.display.views import Bars, Histogram, Limits, Line, Maps, Scatter, Texts, View, limits_of

_LEAST_ITEM_BYTES = 50  # of a cell, a token or a row
_LONGEST_WORD = 12
_MOST_ATTENTION_TOKENS = 4096  # A browser holds a pixel for each pair of them.
_MOST_POINTS, _MOST_NOTEBOOK_ROWS = 5000, 50
_PLOT_SIDE = 440  # pixels


class TooLarge(Exception):
    """No thinning makes the view fit."""


class Section(NamedTuple):
    """`kept` says what a thinned view still shows, such as "the first 20 of 300 rows"."""

    html: str
    kept: str = ""


def _fitted(render: Callable[[int], str], most: int, room: int) -> tuple[str, int]:
    """The HTML of as many items as fit, which is `most` or fewer, and their number."""
    count = most
    while (size := size_of(html := render(count))) > room:
        if (count := min(count - 1, int(0.97 * count * room / size))) < 1:
            raise TooLarge
    return html, count


def _map_rows(view: Maps, name: str, limits: Limits, is_page: bool) -> Iterator[list[Cell]]:
    """A page's script puts a cell's row and column before its tip. A notebook has no script."""
    hidden, columns = view.hidden(), view.columns.all_labels()
    for row, values in enumerate(view.panels[name]):
        cells, row_name = [], f"{view.rows.name} {view.rows.label(row)}"
        for column, style in enumerate(colours.styles(values, limits)):
            text, tip = "", exact(values[column])
            if view.guesses:
                guesses = view.guesses[row][column]
                text = visible(guesses[0][0], _LONGEST_WORD)
                tip = "\n".join(f"{quoted(word)} {exact(share)}" for word, share in guesses)
            if not is_page:
                tip = f"{row_name}, {view.columns.name} {columns[column]}\n{tip}"
            cells.append(Cell("") if hidden[row, column] else Cell(text, style, tip))
        yield cells


def _map_tables(view: Maps, limits: Limits, is_page: bool) -> str:
    panels = {name: _map_rows(view, name, limits, is_page) for name in view.panels}
    return colour_scale(view.legend, limits) + str(macros(is_page).maps(view, panels))


def _maps(view: Maps, limits: Limits, room: int, is_page: bool) -> Section:
    """Where room is short, a lens keeps its last columns, and another map its strongest."""
    sizes, n_columns = np.abs(np.stack(list(view.panels.values()))), len(view.columns)
    best_first = np.argsort(-np.nan_to_num(sizes).max(axis=(0, 1)), kind="stable")
    if view.guesses:
        best_first = np.arange(n_columns)[::-1]

    def render(count: int) -> str:
        kept = view.only(range(len(view.rows)), sorted(best_first[:count].tolist()))
        return _map_tables(kept, limits, is_page)

    most = max(1, room // (sizes[..., 0].size * _LEAST_ITEM_BYTES))
    html, count = _fitted(render, min(n_columns, most), room)
    if count == n_columns:
        return Section(html)
    if view.guesses:
        return Section(html, f"the last {count:,} of {n_columns:,} positions")
    return Section(html, f"the {count:,} of {n_columns:,} columns with the largest values")


def _packed(array: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()


def _page_attention(view: Maps, limits: Limits, room: int) -> Section:
    """The page's script draws these, since 500 tokens make 125,000 cells for each head."""
    if (n_tokens := len(view.rows)) > _MOST_ATTENTION_TOKENS:
        raise TooLarge
    data: dict[str, Any] = {"labels": view.rows.all_labels(), "limits": limits, "kept": 0}
    data |= {"ramp": colours.ramp(limits, 256), "heads": []}

    def render() -> str:
        tokens = map(Cell, view.rows.labels)
        return colour_scale(view.legend, limits) + str(macros(is_page=True).attention(data, tokens))

    room -= size_of(render()) + _LEAST_ITEM_BYTES * len(view.panels)
    # Base64 takes 4 letters for 3 bytes. A weight has 4 bytes, and its key's index 2 more.
    bytes_for_each = room * 3 // 4 // len(view.panels)
    if 4 * n_tokens * (n_tokens + 1) // 2 > bytes_for_each:
        data["kept"] = bytes_for_each // (6 * n_tokens)
        if data["kept"] < 1:
            raise TooLarge
    for name, cells in view.panels.items():
        if data["kept"]:
            keys = np.argsort(-cells, axis=1, kind="stable")[:, : data["kept"]]
            weights = np.take_along_axis(cells, keys, axis=1)
        else:
            keys, weights = np.zeros(0, int), cells[np.tril_indices(n_tokens)]
        data["heads"].append([name, _packed(weights, "<f4"), _packed(keys, "<u2")])
    kept = f"each query's largest weights ({data['kept']} at most)" if data["kept"] else ""
    return Section(render(), kept)


def _notebook_attention(view: Maps, limits: Limits, room: int) -> Section:
    """Where the maps do not fit, each head's last row is shown as coloured text."""
    n_cells = len(view.panels) * len(view.rows) ** 2
    if n_cells * _LEAST_ITEM_BYTES < room:
        html = _map_tables(view, limits, is_page=False)
        if size_of(html) <= room:
            return Section(html)
    lines = [Line(name, view.columns, cells[-1]) for name, cells in view.panels.items()]
    html, kept = _texts(Texts(view.title, view.legend, lines), limits, room, is_page=False)
    return Section(html, ", in ".join(filter(None, ["what the last token attends to", kept])))


def _tokens(line: Line, limits: Limits) -> Iterator[Cell]:
    for index, style in enumerate(colours.styles(line.values, limits)):
        tip = f"{line.tokens.label(index)}\n{exact(line.values[index])}"
        yield Cell(line.tokens.labels[index], "" if np.isnan(line.values[index]) else style, tip)


def _texts(view: Texts, limits: Limits, room: int, is_page: bool) -> Section:
    def render(count: int) -> str:
        lines = []
        for line in view.lines:
            if count > 0:
                first = line.only(range(min(count, len(line.tokens))))
                lines.append((line.name, _tokens(first, limits)))
            count -= len(line.tokens)
        return colour_scale(view.legend, limits) + str(macros(is_page).texts(lines))

    n_tokens = sum(len(line.tokens) for line in view.lines)
    html, count = _fitted(render, min(n_tokens, room // _LEAST_ITEM_BYTES), room)
    return Section(html, f"the first {count:,} of {n_tokens:,} tokens" if count < n_tokens else "")


def _bars(view: Bars, limits: Limits, is_page: bool) -> Section:
    lengths = np.nan_to_num(np.abs(view.values) / max(map(abs, limits))).clip(max=1)
    fills = np.where(view.values < 0, colours.NEGATIVE, colours.POSITIVE)
    rows = zip(view.axis.labels, view.values.tolist(), lengths, fills, strict=True)
    return Section(str(macros(is_page).bars(view, rows)))


def _as_bars(view: Histogram) -> Bars:
    counts, edges = view.bins()
    names = [f"{100 * edges[i]:.3g}% to {100 * edges[i + 1]:.3g}%" for i in np.flatnonzero(counts)]
    return Bars(
        view.title, view.legend, Axis(view.axis_name, names), counts[counts > 0].astype(float)
    )


def _scatter(view: Scatter, room: int, is_page: bool) -> Section:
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
        return str(macros(is_page).scatter(view, points, _PLOT_SIDE, pixel(0), ticks))

    html, count = _fitted(render, len(order), room)
    n_points = int(np.isfinite(sizes).sum())
    return Section(
        html, f"the {count:,} largest of {n_points:,} points" if count < n_points else ""
    )


def _round_values(low: float, high: float) -> list[float]:
    """Three to eight of them, at equal steps."""
    power = 10 ** np.floor(np.log10((high - low) / 3))
    step = next(power * each for each in (5, 2, 1) if (high - low) / (power * each) >= 2.99)
    return [float(step * each) + 0.0 for each in np.arange(np.ceil(low / step), high / step)]


def _table_cell(name: str, value: object) -> Cell:
    """Its style is the name of a class."""
    if isinstance(value, str) and name == "text":
        return Cell("\n".join(map(printable, value.split("\n"))), "prose")
    tip = exact(value) if isinstance(value, float) else ""
    return Cell(cell_text(name, value), "words" if isinstance(value, str) else "number", tip)


def _table(view: Table, room: int, is_page: bool) -> Section:
    def render(count: int) -> str:
        rows = [list(map(_table_cell, view.columns, row)) for row in view.only(slice(count)).rows()]
        return str(macros(is_page).table(view.columns, rows)) if rows else ""

    most = room // _LEAST_ITEM_BYTES if is_page else _MOST_NOTEBOOK_ROWS
    html, count = _fitted(render, min(len(view), most), room)
    return Section(html, f"the first {count:,} of {len(view):,} rows" if count < len(view) else "")


def section_of(view: View, limits: Limits | None, room: int, is_page: bool) -> Section:
    """`room` is in bytes. Raises TooLarge."""
    if isinstance(view, Table):
        return _table(view, room, is_page)
    if isinstance(view, Network):
        return Section(str(macros(is_page).network(view, EDGE_KINDS)))
    if isinstance(view, Scatter):
        return _scatter(view, room, is_page)
    if isinstance(view, Histogram):
        view = _as_bars(view)
    limits = limits or limits_of(view)
    if isinstance(view, Bars):
        return _bars(view, limits, is_page)
    if isinstance(view, Texts):
        return _texts(view, limits, room, is_page)
    if not view.causal:
        return _maps(view, limits, room, is_page)
    return (_page_attention if is_page else _notebook_attention)(view, limits, room)
